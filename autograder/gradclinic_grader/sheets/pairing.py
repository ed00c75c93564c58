"""Pair the students of a download with the people in a sheet, and never by a guess."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Protocol

from gradclinic_grader.sheets.roster import Person, letters


class Student(Protocol):
    @property
    def name(self) -> str: ...  # or the name of their folder
    @property
    def student(self) -> str: ...
    @property
    def email(self) -> str: ...
    @property
    def lms(self) -> str: ...
    @property
    def lms_id(self) -> str: ...


def pair(students: Sequence[Student], people: Sequence[Person]) -> dict[int, Person]:
    """Each student's person, by the student's index.

    The surest kind of key goes first, and a key counts only if it fits one on each side.
    """
    paired: dict[int, Person] = {}
    for of_student, of_person in _KEYS:
        taken = set(paired.values())
        holders: dict[Hashable, set[Person]] = {}
        for person in people:
            for key in () if person in taken else filter(None, of_person(person)):
                holders.setdefault(key, set()).add(person)
        claims: dict[Person, list[int]] = {}
        for index, student in enumerate(students):
            fitting = {p for key in of_student(student) for p in holders.get(key, ())}
            fitting = {person for person in fitting if not _are_different(student, person)}
            if index not in paired and len(fitting) == 1:
                claims.setdefault(fitting.pop(), []).append(index)
        paired |= {indices[0]: person for person, indices in claims.items() if len(indices) == 1}
    return paired


def _are_different(student: Student, person: Person) -> bool:
    # Only Canvas's ids are for life. Moodle numbers the participants anew for each assignment.
    both_canvas = student.lms == person.lms == "canvas" and student.lms_id.isdigit()
    return both_canvas and student.lms_id != person.lms_id


def _id(text: str) -> str:
    """Spreadsheets drop a number's leading zeros."""
    return text.lstrip("0") or text if text.isdigit() else text.casefold()


def _spellings(name: str) -> list[str]:
    """Jane van Doe, "van Doe, Jane" and Canvas's vandoejane have a spelling in common."""
    words = [word for word in map(letters, re.split(r"[\s,_.]+", name)) if word]
    return ["".join(words[n:] + words[:n]) for n in range(len(words))]


def _own_ids(student: Student) -> list[str]:
    if student.lms == "moodle":
        return []
    return [_id(student.lms_id or student.student)]


_KEYS: list[tuple[Callable[[Student], Iterable[Hashable]], Callable[[Person], Iterable[Hashable]]]]
_KEYS = [
    (lambda s: [(s.lms, s.lms_id)], lambda p: [(p.lms, p.lms_id)] if p.lms else []),
    (lambda s: [(s.email or s.student).casefold()], lambda p: [p.email.casefold()]),
    (lambda s: [] if s.lms else [s.name or s.student], lambda p: p.ids),  # Ann is not ann
    (_own_ids, lambda p: map(_id, p.ids)),
    (lambda s: [s.student.casefold()], lambda p: [*map(_id, p.ids), p.name.casefold()]),
    (lambda s: [s.student.casefold()], lambda p: [p.email.casefold().partition("@")[0]]),
    (lambda s: _spellings(s.name or s.student), lambda p: _spellings(p.name)),
]
