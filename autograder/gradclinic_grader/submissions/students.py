"""The class: who handed something in, who is on the roster, and the id that each goes by."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from gradclinic_grader.sheets.pairing import pair
from gradclinic_grader.sheets.roster import Person, Roster
from gradclinic_grader.submissions.owners import Owner, Upload

# What Windows forbids in a folder's name, and what nbgrader would take for a pattern.
_UNSAFE = re.compile(r'[<>:"/\\|?*\[\]{}#%\x00-\x1f\x7f]')
_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)


class Known(Protocol):
    """A row of an earlier run into the same output folder."""

    @property
    def student(self) -> str: ...
    @property
    def lesson(self) -> str: ...
    @property
    def lms(self) -> str: ...
    @property
    def lms_id(self) -> str: ...


@dataclass(frozen=True)
class Student:
    student: str
    name: str = ""
    email: str = ""
    lms: str = ""
    lms_id: str = ""
    uploads: list[Upload] = field(default_factory=list)
    is_listed: bool = True


def enrol(owners: Sequence[Owner], roster: Roster | None, known: Iterable[Known]) -> list[Student]:
    """The class in order. A roster never renames a student, or their manual marks would be lost."""
    students = [
        Student(
            each.name,
            each.name if each.lms else "",
            each.email,
            each.lms,
            each.lms_id,
            each.uploads,
        )
        for each in owners
    ]
    if roster:
        students = _with_roster(students, roster)
    return sorted(_with_unique_ids(students, list(known)), key=lambda s: s.student.casefold())


def _with_roster(students: list[Student], roster: Roster) -> list[Student]:
    people = list({replace(person, row=0): person for person in roster.people}.values())
    paired = pair(students, people)
    lms = next((student.lms for student in students if student.lms), "")
    present = [
        _listed(student, person)
        if (person := paired.get(index))
        else replace(student, is_listed=False)
        for index, student in enumerate(students)
    ]
    taken = set(paired.values())
    return present + [_absent(person, lms) for person in people if person not in taken]


def _listed(student: Student, person: Person) -> Student:
    # Moodle's number is that of one assignment, so another assignment's worksheet marks nothing.
    uploads = [
        replace(upload, late=person.late)
        if person.lms == "moodle" and upload.lms_id == person.lms_id
        else upload
        for upload in student.uploads
    ]
    name, email = person.name or student.name, student.email or person.email
    return replace(student, name=name, email=email, uploads=uploads)


def _absent(person: Person, lms: str) -> Student:
    """Under the id that their upload will have, if it comes late."""
    if lms == "canvas" and person.lms == "canvas":
        id = re.sub(r"\W", "", person.name).lower() or person.lms_id
    elif lms and person.name:
        id = person.name
    elif person.lms == "moodle":
        id = person.name or "Participant"
    else:
        id = next(iter(person.ids), "") or person.name or person.email
    return Student(id, person.name, person.email, person.lms, person.lms_id)


def _with_unique_ids(students: list[Student], known: list[Known]) -> list[Student]:
    """A student goes by their name, with their LMS id after it only if they have a namesake."""
    names = Counter(_safe(student.student).casefold() for student in students)
    earlier = {(row.lms, row.lms_id): row.student for row in known if row.lms and row.lms_id}
    # Moodle's numbers change with each assignment, so another number there proves no namesake.
    held = {id.casefold() for (lms, _), id in earlier.items() if lms != "moodle"}
    held |= {earlier.get((s.lms, s.lms_id), "").casefold() for s in students}
    taken: set[str] = set()
    unique = []
    for student in sorted(
        students, key=lambda s: ((s.lms, s.lms_id) not in earlier, not s.uploads)
    ):
        id = _safe(student.student)
        has_namesake = names[id.casefold()] > 1 or id.casefold() in held
        # A folder's name is unique already, and must not change when a roster is added.
        mark = (student.lms_id or student.email) if student.lms or not student.uploads else ""
        if (student.lms, student.lms_id) in earlier:
            id = earlier[student.lms, student.lms_id]
        elif (has_namesake or id == "Participant") and mark:
            id = f"{id}_{_safe(mark)}"
        base, count = id, 1
        while id.casefold() in taken:
            count += 1
            id = f"{base}_{count}"
        taken.add(id.casefold())
        name = student.name or ("" if id == student.student else student.student)
        unique.append(replace(student, student=id, name=name))
    return unique


def _safe(name: str) -> str:
    id = _UNSAFE.sub("_", name).encode("utf-8", "replace")[:100].decode("utf-8", "ignore")
    id = id.strip(". ").strip() or "student"
    return f"_{id}" if _DEVICE.fullmatch(id) else id
