"""Write the grades, manual marks included, as a file for Canvas, Moodle or a spreadsheet."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from gradclinic.commands import WrongCall
from gradclinic_grader.commands._options import add_course_option, printable

if TYPE_CHECKING:
    from gradclinic_grader.results import Result
    from gradclinic_grader.sheets.roster import Roster

_TEMPLATES = {
    "canvas": "Canvas's gradebook (Grades > Export), with the columns Student, ID and Section",
    "moodle": "Moodle's grading worksheet (the assignment's Download grading worksheet)",
}


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    from gradclinic_grader.grading.folder import OutputFolder, write_whole
    from gradclinic_grader.reports.table import grades_table
    from gradclinic_grader.results import read_results
    from gradclinic_grader.sheets.filling import fill

    if args.out.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise WrongCall("the export is CSV, so name --out FILE.csv")
    if args.out.resolve() in (
        OutputFolder(args.grades).database.resolve(),
        _resolved(args.template),
    ):
        raise WrongCall(f"--out would write over {args.out}; name a new file")
    results = _of_lessons(read_results(args.grades), args.lesson)
    problems, notices = [], []
    if roster := _template(args, results):
        if roster.lms == "moodle" and not args.lesson:
            results = _of_one_assignment(results, roster)
        filled = fill(roster, results, args.column, scale=not args.unscaled)
        text = "\ufeff" * roster.sheet.had_bom + filled.csv()
        count, problems, notices = filled.count, filled.problems, filled.notices
    else:
        text, count = grades_table(results), sum(result.total is not None for result in results)
    try:
        write_whole(args.out, text)
    except OSError as error:
        raise WrongCall(f"cannot write {args.out}: {error.strerror}") from error

    print(printable(f"Wrote {count} grade(s) to {args.out}."))
    for line in notices + _unfinished(results):
        print(" ", printable(line))
    for line in problems:
        print(printable(line), file=sys.stderr)
    return int(bool(problems))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gradclinic-grader export", description=__doc__)
    add = parser.add_argument
    add("grades", type=Path, metavar="DIR", help="the folder that `grade --out` wrote")
    add("--to", required=True, choices=("canvas", "moodle", "csv"))
    add("--template", type=Path, metavar="FILE", help="the sheet to fill in, from your LMS")
    add("--out", type=Path, required=True, metavar="FILE")
    add("--lesson", action="append", metavar="NAME", help="default: all that were graded")
    add("--column", metavar="HEADING", help="the template's column for the lessons' sum")
    add("--unscaled", action="store_true", help="do not scale points to the template's maximum")
    add_course_option(parser)  # the points are in the gradebook already
    return parser


def _resolved(path: Path | None) -> Path | None:
    return path and path.resolve()


def _of_lessons(results: list["Result"], names: list[str] | None) -> list["Result"]:
    graded = sorted({result.lesson for result in results})
    if unknown := [name for name in names or () if name not in graded]:
        raise WrongCall(f"{unknown[0]!r} has not been graded here. Graded: {', '.join(graded)}")
    return [result for result in results if not names or result.lesson in names]


def _template(args: argparse.Namespace, results: list["Result"]) -> "Roster | None":
    from gradclinic_grader.sheets.filling import blank_canvas_sheet
    from gradclinic_grader.sheets.reading import read_sheet
    from gradclinic_grader.sheets.roster import read_roster

    if args.template is None:
        if args.to == "moodle":
            raise WrongCall(f"--template must name {_TEMPLATES['moodle']}")
        if args.column:
            raise WrongCall("--column names a column of the --template")
        return read_roster(blank_canvas_sheet(results)) if args.to == "canvas" else None
    roster = read_roster(read_sheet(args.template))
    if args.to not in ("csv", roster.lms):
        raise WrongCall(f"{args.template} is not {_TEMPLATES[args.to]}")
    return roster


def _of_one_assignment(results: list["Result"], roster: "Roster") -> list["Result"]:
    """A worksheet has one grade a student. Its participant numbers tell which lesson it is for."""
    numbers = {person.lms_id for person in roster.people}
    scored = [result for result in results if result.total is not None]
    lessons = {r.lesson for r in scored if r.lms == "moodle" and r.lms_id in numbers}
    lessons = lessons or {result.lesson for result in results}
    if len(lessons) > 1:
        raise WrongCall(
            "a worksheet has one grade a student. Name its lesson with --lesson, or several to "
            f"add them up: {', '.join(sorted(lessons))}"
        )
    return [result for result in results if result.lesson in lessons]


def _unfinished(results: list["Result"]) -> list[str]:
    lines = []
    if unmarked := sum(result.unmarked for result in results):
        lines.append(f"{unmarked} written answer(s) are not marked yet, and count as 0")
    if flagged := sorted({result.student for result in results if result.status == "flagged"}):
        lines.append(f"flagged, so look before you upload: {'; '.join(flagged)}")
    if late := sorted({result.student for result in results if result.late}):
        lines.append(f"late, with nothing taken off: {'; '.join(late)}")
    return lines
