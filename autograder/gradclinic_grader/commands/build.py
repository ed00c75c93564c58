"""Build solutions/ and notebooks/ from the lessons' sources."""

import argparse
import sys
from pathlib import Path

from gradclinic.commands import WrongCall


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="gradclinic-grader build", description=__doc__)
    parser.add_argument("--check", action="store_true", help="only say which notebooks are stale")
    parser.add_argument("--lesson", action="append", metavar="NAME", help="build only this lesson")
    args = parser.parse_args(argv)

    from gradclinic_grader.course import lesson_folders

    return build(*lesson_folders(), only=args.lesson, check=args.check)


def build(
    solutions: Path, notebooks: Path, *, only: list[str] | None = None, check: bool = False
) -> int:
    from gradclinic_grader.authoring.notebooks import learner_notebook, solved_notebook
    from gradclinic_grader.authoring.source import SourceError, read_lesson
    from gradclinic_grader.authoring.writing import State, state_of, write

    sources = {path.stem: path for path in sorted((solutions / "source").glob("*.py"))}
    if unknown := [name for name in only or () if name not in sources]:
        raise WrongCall(f"there is no lesson {unknown[0]!r}. There are: {', '.join(sources)}")
    problems = []
    for name in only or sources:
        try:
            lesson = read_lesson(sources[name])
        except SourceError as error:
            problems.append(str(error))
            continue
        for folder, make in ((solutions, solved_notebook), (notebooks, learner_notebook)):
            path, notebook = folder / f"{name}.ipynb", make(lesson)
            state = state_of(path, notebook)
            if state is State.WORKED_IN:
                problems.append(f"{path} has been worked in, and was kept. Move it away first.")
            elif state is State.STALE and check:
                problems.append(f"{path} is stale. Run `gradclinic-grader build`.")
            elif state is State.STALE:
                write(path, notebook)
                print(f"built {path}")
    for problem in problems:
        print(problem, file=sys.stderr)
    return int(bool(problems))
