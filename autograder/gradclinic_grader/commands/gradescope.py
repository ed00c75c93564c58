"""Build one lesson's autograder zip for Gradescope."""

import argparse
from pathlib import Path

from gradclinic.commands import WrongCall


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="gradclinic-grader gradescope", description=__doc__)
    parser.add_argument("--lesson", required=True, metavar="NAME")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.zip")
    parser.add_argument("--course", type=Path, metavar="DIR", help="your own edition of the course")
    args = parser.parse_args(argv)
    if args.out.suffix.lower() != ".zip":
        raise WrongCall(f"--out names the zip to write, such as {args.lesson}.zip")
    from gradclinic_grader.course import load_course
    from gradclinic_grader.gradescope.packing import write_zip

    course = load_course(args.course)
    [lesson] = course.select([args.lesson])
    try:
        write_zip(course, lesson, args.out)
    except OSError as error:
        raise WrongCall(f"cannot write {args.out}: {error.strerror}") from None

    cells = [cell for cell in lesson.learner.cells if "nbgrader" in cell.metadata]
    code, written = (
        sum(cell.metadata.nbgrader.get("points", 0) for cell in cells if cell.cell_type == kind)
        for kind in ("code", "markdown")
    )
    print(f"Wrote {args.out}. Upload it to Gradescope under Configure Autograder.")
    print(f"Give the autograder {code:g} points, and a container of at least 3 GB.")
    if written:
        print(f"Written answers ({written:g} points) are left for Gradescope's manual grading.")
    return 0
