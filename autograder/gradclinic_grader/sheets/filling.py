"""Put grades into a sheet that an LMS will take back."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gradclinic.commands import WrongCall
from gradclinic_grader.reports import table
from gradclinic_grader.results import Result
from gradclinic_grader.sheets.pairing import pair
from gradclinic_grader.sheets.reading import Sheet, number, tidy
from gradclinic_grader.sheets.roster import Person, Roster, letters, moodle_grade_columns

_ASSIGNMENT = re.compile(r"(.*) \(\d+\)")  # Canvas ends an assignment's heading with its id
_POINTS_POSSIBLE = "    Points Possible"
_CANVAS_OWN_ROW = re.compile("points possible|manual posting.*|muted|student, test", re.IGNORECASE)
_CANVAS_FIRST = (  # it refuses these in any other order
    *("Student", "LastName", "FirstName", "ID", "SIS User ID", "SIS Login ID"),
    *("Integration ID", "Root Account", "Section"),
)


@dataclass
class Filled:
    rows: list[list[str]]
    count: int = 0
    problems: list[str] = field(default_factory=list)  # a grade that is not in the sheet
    notices: list[str] = field(default_factory=list)

    def csv(self) -> str:
        text = io.StringIO()
        csv.writer(text).writerows([[_as_text(cell) for cell in row] for row in self.rows])
        return text.getvalue()


@dataclass(frozen=True)
class _Column:
    index: int
    lessons: list[str]  # their points are added up
    out_of: float | None = None


def fill(
    roster: Roster, results: Sequence[Result], column: str | None = None, scale: bool = True
) -> Filled:
    """Every other cell stays as it is, and so does that of a student who has no grade."""
    if roster.header is None:
        raise WrongCall(f"{roster.sheet.path} needs a row of headings, such as `student`")
    filled = Filled([list(row) for row in roster.sheet.rows])
    maxima = {result.lesson: result.max_total for result in results}
    if roster.lms == "moodle":
        columns = [_moodle_column(roster, filled, sorted(maxima), column)]
    elif column:
        columns = [_named_column(roster, filled, sorted(maxima), column)]
    else:
        columns = [_lesson_column(roster, filled, lesson, maxima) for lesson in sorted(maxima)]
    people = _people(roster, results, filled)
    for each in columns:
        _fill_column(each, filled, people, results, scale)
    _finish(roster, filled, columns, maxima)
    return filled


def blank_canvas_sheet(results: Sequence[Result]) -> Sheet:
    """A Canvas download has each student's id, which is all that its import needs."""
    students = {r.lms_id: r.name for r in results if r.lms == "canvas" and r.lms_id.isdigit()}
    if not students:
        raise WrongCall("name the file from Canvas's Grades > Export with --template")
    rows = [["Student", "ID", "SIS User ID", "SIS Login ID", "Section"]]
    rows += [[name or id, id, "", "", ""] for id, name in students.items()]
    return Sheet(Path("the new sheet"), rows)


def _people(roster: Roster, results: Sequence[Result], filled: Filled) -> dict[str, Person]:
    # A student's row for a lesson that they handed in says the most about them.
    ranked = sorted(results, key=lambda result: result.total is not None)
    students = list({result.student: result for result in ranked}.values())
    people = {students[n].student: person for n, person in pair(students, roster.people).items()}
    for student in sorted({r.student for r in results if r.status != "missing"} - people.keys()):
        filled.problems.append(f"{student} was not matched to one row of the template")
    graded = {people.get(result.student) for result in results if result.status != "missing"}
    if left := [person.label for person in roster.people if person not in graded]:
        filled.notices.append(f"no submission was matched to: {'; '.join(left)}")
    return people


def _fill_column(
    column: _Column,
    filled: Filled,
    people: dict[str, Person],
    results: Sequence[Result],
    scale: bool,
) -> None:
    by_student: dict[str, list[Result]] = {}
    for result in results:
        if result.lesson in column.lessons:
            by_student.setdefault(result.student, []).append(result)
    maximum = sum({r.lesson: r.max_total for own in by_student.values() for r in own}.values())
    factor = 1.0
    if scale and column.out_of and maximum and column.out_of != maximum:
        factor = column.out_of / maximum
        filled.notices.append(
            f"{' + '.join(column.lessons)}: {maximum:g} points were scaled to the template's "
            f"{column.out_of:g} (--unscaled keeps them)"
        )
    for student, own in by_student.items():
        totals = [result.total for result in own if result.total is not None]
        if any(result.status == "unreadable" for result in own):
            filled.problems.append(f"{student} has an unreadable upload, and was given no grade")
        elif totals and student in people:
            points = round(sum(totals) * factor, 2 if factor != 1 else 6)
            filled.rows[people[student].row][column.index] = table.number(points)
            filled.count += 1


def _moodle_column(
    roster: Roster, filled: Filled, lessons: list[str], named: str | None
) -> _Column:
    rows = [filled.rows[person.row] for person in roster.people]
    index, out_of = moodle_grade_columns(filled.rows[roster.header or 0], rows) or (None, None)
    index = _index_of(roster, filled, named) if named else index
    if index is None:
        raise WrongCall(
            f"{roster.sheet.path} has no maximum grade, as when the assignment uses a scale. "
            "Set its grade type to Point and download the worksheet again, or use --column"
        )
    return _Column(index, lessons, out_of)


def _named_column(roster: Roster, filled: Filled, lessons: list[str], named: str) -> _Column:
    index = _index_of(roster, filled, named)
    return _Column(index, lessons, _points_possible(filled, index))


def _index_of(roster: Roster, filled: Filled, named: str) -> int:
    headings = [tidy(cell) for cell in filled.rows[roster.header or 0]]
    exact = [n for n, text in enumerate(headings) if text == tidy(named)]
    found = exact or [n for n, text in enumerate(headings) if _title(text) == letters(named)]
    if len(found) != 1:
        raise WrongCall(f"--column {named!r} must name one of: {', '.join(headings)}")
    return found[0]


def _title(heading: str) -> str:
    found = _ASSIGNMENT.fullmatch(tidy(heading))
    return letters(found[1] if found else heading)


def _lesson_column(
    roster: Roster, filled: Filled, lesson: str, maxima: dict[str, float]
) -> _Column:
    headings = filled.rows[roster.header or 0]
    # Canvas also has read-only totals for each group of assignments, which may share their name.
    open_ = [n for n in range(len(headings)) if "read only" not in _under(filled, n).lower()]
    assignments = [n for n in open_ if _ASSIGNMENT.fullmatch(tidy(headings[n]))]
    topic = letters(lesson.lstrip("0123456789"))
    found = [n for n in open_ if _title(headings[n]) == letters(lesson)]
    found = found or [n for n in open_ if topic and topic in _title(headings[n])]
    if not found and len(assignments) == len(maxima) == 1:
        is_empty = not any(tidy(filled.rows[p.row][assignments[0]]) for p in roster.people)
        found = assignments if is_empty else []
    if len(found) > 1:
        choices = ", ".join(headings[n] for n in found)
        raise WrongCall(
            f"{lesson} fits several columns; choose with --lesson and --column: {choices}"
        )
    if found:
        filled.notices.append(f"{lesson} went into the column {tidy(headings[found[0]])!r}")
        return _Column(found[0], [lesson], _points_possible(filled, found[0]))
    for row in filled.rows:
        row.append("")
    headings[-1] = lesson
    if roster.lms == "canvas":
        filled.notices.append(
            f"{lesson} has a new column, for which Canvas offers to make an assignment "
            "(--column names one that exists)"
        )
    return _Column(len(headings) - 1, [lesson])


def _points_row(filled: Filled) -> list[str] | None:
    return next((row for row in filled.rows if "pointspossible" in map(letters, row)), None)


def _under(filled: Filled, index: int) -> str:
    row = _points_row(filled)
    return row[index] if row else ""


def _points_possible(filled: Filled, index: int) -> float | None:
    return number(_under(filled, index))


def _finish(
    roster: Roster, filled: Filled, columns: list[_Column], maxima: dict[str, float]
) -> None:
    """Undo what a spreadsheet did to the template, which the LMS would refuse."""
    if not roster.lms:
        del filled.rows[: roster.header]
        return
    headings = [tidy(cell) for cell in filled.rows[roster.header or 0]]
    students = {person.row for person in roster.people}
    filled.rows = [headings] + [
        [re.sub(r"^(-?\d+),(\d\d?)$", r"\1.\2", cell) for cell in row]
        for n, row in enumerate(filled.rows)
        if n in students or any(_CANVAS_OWN_ROW.fullmatch(tidy(cell)) for cell in row)
    ]
    if roster.lms != "canvas":
        return
    if (points := _points_row(filled)) is None:
        points = [_POINTS_POSSIBLE] + [""] * (len(headings) - 1)
        filled.rows.insert(1, points)
    for column in columns:
        if not tidy(points[column.index]):
            points[column.index] = table.number(sum(maxima[name] for name in column.lessons))
    rank = {heading: n for n, heading in enumerate(_CANVAS_FIRST)}
    order = sorted(range(len(headings)), key=lambda n: rank.get(headings[n], len(rank)))
    filled.rows = [[row[n] for n in order] for row in filled.rows]


def _as_text(cell: str) -> str:
    """A spreadsheet would run a name that starts like a formula. Moodle's lone "-" is none."""
    is_formula = re.match(r"\s*[=+@]|\s*-(?![\d.]*\s*$)", cell)
    return f"'{cell}" if is_formula else cell
