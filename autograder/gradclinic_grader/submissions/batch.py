"""A whole class's submissions, read one at a time."""

import copy
import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import nbformat

from gradclinic.commands import WrongCall
from gradclinic_grader.course import Course
from gradclinic_grader.submissions.submission import Submission


class Batch:
    """Has a length, and yields each `Submission` in turn, by student and then by lesson."""

    def __init__(self, path: Path, course: Course, lessons: Sequence[str] | None) -> None:
        self._course = course
        self._students = sorted(folder for folder in path.iterdir() if folder.is_dir())
        found = {file.stem for file in path.rglob("*.ipynb")}
        #: The lessons named, or else those that anyone handed in.
        self.lessons = [each for each in course.select(lessons) if lessons or each.name in found]
        #: What the teacher should know that belongs to no row, such as a file with no owner.
        self.warnings: list[str] = []

    def __len__(self) -> int:
        return len(self._students) * len(self.lessons)

    def __iter__(self) -> Iterator[Submission]:
        for folder in self._students:
            for lesson in self.lessons:
                file = next(folder.rglob(f"{lesson.name}.ipynb"), None)
                if file is None:
                    yield Submission(folder.name, lesson.name, None, "missing")
                    continue
                theirs = {cell.id: cell.source for cell in nbformat.read(file, 4).cells}
                notebook = copy.deepcopy(lesson.learner)
                notebook.cells = [
                    c for c in notebook.cells if c.metadata.gradclinic.role != "model-answer"
                ]
                for cell in notebook.cells:
                    if cell.metadata.gradclinic.role in ("answer", "written", "demo"):
                        cell.source = theirs.get(cell.id, cell.source)
                digest = hashlib.sha256(json.dumps(notebook, sort_keys=True).encode()).hexdigest()
                yield Submission(folder.name, lesson.name, notebook, "graded", digest=digest)


@contextmanager
def open_submissions(
    path: Path, course: Course, lessons: Sequence[str] | None = None, roster: Path | None = None
) -> Iterator[Batch]:
    """Survey a folder or an LMS download. `lessons` and `roster` are the command's own options."""
    if not path.is_dir():
        raise WrongCall(f"{path} does not exist")
    yield Batch(path, course, lessons)
