"""Store each submission's outcome in the output folder, in an order that survives a kill.

A submission's record is written last, and names the work that was graded. So whatever a killed
run left half done, the next finds no record of, and does again.
"""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import filelock
from nbformat import NotebookNode
from nbgrader.api import Gradebook

from gradclinic.commands import WrongCall
from gradclinic_grader.course import Lesson
from gradclinic_grader.grading import gradebook as book
from gradclinic_grader.grading.executed import exercise_of, role_of
from gradclinic_grader.grading.folder import OutputFolder, read_notebook, write_whole
from gradclinic_grader.grading.records import Record, Run, load_record, save_editions, save_record
from gradclinic_grader.submissions.submission import Submission

_CONFIG = """\
# Start `jupyter lab` in this folder, and choose Nbgrader > Formgrader to mark written answers.
# To autograde, run `gradclinic-grader grade` again: Formgrader's own button isolates nothing.
c = get_config()  # noqa: F821
c.CourseDirectory.course_id = "default_course"
"""


@contextmanager
def claim(folder: OutputFolder) -> Iterator[None]:
    """Have the folder to oneself. The system drops the lock if the process is killed."""
    if not (folder.state.exists() or folder.grades.exists()) and any(folder.course.glob("*")):
        raise WrongCall(f"{folder.course} was not written by `grade`; choose another --out")
    try:
        folder.state.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise WrongCall(f"cannot write to {folder.root}: {error.strerror}") from None
    lock = filelock.FileLock(folder.state / "lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        print(f"Another run is grading into {folder.root}. Waiting for it.", file=sys.stderr)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


class Ledger:
    def __init__(self, folder: OutputFolder, gradebook: Gradebook) -> None:
        self._folder, self._gradebook = folder, gradebook

    def enter_lessons(self, lessons: Sequence[Lesson], editions: dict[str, str]) -> None:
        save_editions(self._folder, editions)
        config = self._folder.course / "nbgrader_config.py"
        if not config.exists():
            write_whole(config, _CONFIG)
        for lesson in lessons:
            cells = [cell for cell in lesson.learner.cells if role_of(cell) != "model-answer"]
            self._write(NotebookNode(lesson.learner, cells=cells), "release", lesson.name)
            self._write(lesson.solved, "source", lesson.name)
            book.save_lesson(self._gradebook, self._folder, lesson.name, lesson.learner)

    def earlier_run(self, submission: Submission) -> Run | None:
        """The last run, unless the teacher has deleted what it left."""
        student, lesson = submission.student, submission.lesson
        record = load_record(self._folder, student, lesson)
        if record is None or not self._folder.notebook("autograded", lesson, student).exists():
            return None
        return record.run if book.has_scores(self._gradebook, student, lesson) else None

    def enter_graded(self, submission: Submission, notebook: NotebookNode, run: Run) -> None:
        student, lesson = submission.student, submission.lesson
        if (record := load_record(self._folder, student, lesson)) and record.run:
            save_record(self._folder, replace(record, run=replace(record.run, work="")))
        before = _answers(read_notebook(self._folder.notebook("autograded", lesson, student)))
        changed = [id for id, text in _answers(notebook).items() if before.get(id, text) != text]
        book.save_scores(self._gradebook, student, lesson, notebook, changed)
        self._write(submission.notebook, "submitted", lesson, student)
        self._write(notebook, "autograded", lesson, student)
        self.enter(submission, run)

    def enter(self, submission: Submission, run: Run | None) -> None:
        """Note what reading found. `run` may be of an earlier upload, if this one is broken."""
        earlier = load_record(self._folder, submission.student, submission.lesson)
        if submission.status == "missing" and earlier and earlier.status != "missing":
            return  # they are in an earlier download
        when = submission.submitted_at
        record = Record(
            student=submission.student,
            lesson=submission.lesson,
            status=submission.status,
            notes=list(submission.notes),
            run=run,
            name=submission.name,
            email=submission.email,
            lms=submission.lms,
            lms_id=submission.lms_id,
            late=submission.late,
            submitted_at=when.isoformat() if when else "",
            file=submission.file,
        )
        if record == earlier:
            return
        if run is not None:
            flag = run.flagged or submission.status in ("flagged", "unreadable")
            book.save_particulars(self._gradebook, record.student, record.lesson, when, flag)
        save_record(self._folder, record)

    def _write(self, notebook: object, step: str, lesson: str, student: str = "") -> None:
        # Not `nbformat.write`, whose validation takes longer than grading does.
        text = json.dumps(notebook, ensure_ascii=False, sort_keys=True)
        write_whole(self._folder.notebook(step, lesson, student), text + "\n")


def _answers(notebook: NotebookNode | None) -> dict[str, str]:
    cells = notebook.cells if notebook else []
    return {exercise_of(c): c.source for c in cells if role_of(c) in ("answer", "written")}
