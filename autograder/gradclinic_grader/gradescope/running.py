"""Grade the one submission in Gradescope's folder, and write its results file."""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from gradclinic_grader.gradescope.packing import read_course
from gradclinic_grader.grading.class_run import grade_class
from gradclinic_grader.grading.folder import OutputFolder, read_notebook, write_whole
from gradclinic_grader.grading.workers import local_workers
from gradclinic_grader.kernels.limits import Limits
from gradclinic_grader.reports.exercises import Exercise, read_exercises
from gradclinic_grader.results import Result
from gradclinic_grader.submissions.batch import open_submissions


def main(root: Path) -> None:
    course, lesson = read_course(root / "source")
    with local_workers(1) as workers, tempfile.TemporaryDirectory() as temporary:
        uploads, out = Path(temporary, "class"), Path(temporary, "out")
        _lay_out_a_class(root / "submission", uploads, lesson)
        with open_submissions(uploads, course, [lesson]) as batch:
            hidden = [uploads, root / "submission", root / "results"]
            [result] = grade_class(batch, course, out, workers, Limits(), hidden).results
        graded = read_notebook(OutputFolder(out).notebook("autograded", lesson, result.student))
    report = _report(result, read_exercises(graded))
    write_whole(root / "results" / "results.json", json.dumps(report, indent=1))


def _lay_out_a_class(submission: Path, uploads: Path, lesson: str) -> None:
    """As an nbgrader course, so that none of the student's folders is taken for a student."""
    shutil.copytree(submission, uploads / "submitted" / "student" / lesson, symlinks=True)
    (uploads / "nbgrader_config.py").touch()


def _report(result: Result, exercises: list[Exercise]) -> dict[str, Any]:
    # As text, or Gradescope would show what a student's code printed as HTML.
    report = {"output_format": "text", "test_output_format": "text"}
    if result.score is None:
        # Gradescope has no way to say "no score", but the student sees this at once.
        why = f"Nothing was graded: {result.note}. Upload {result.lesson}.ipynb again."
        return {**report, "score": 0, "output": why}
    marks = {mark.exercise: mark for mark in result.marks if not mark.written}
    tests = [
        {
            "name": exercise.title,
            "score": marks[exercise.id].score,
            "max_score": marks[exercise.id].points,
            "status": "failed" if exercise.id in result.mistakes else "passed",
            "output": _explanation(exercise),
        }
        for exercise in exercises
        if exercise.id in marks
    ]
    summary = f"{result.status}: {result.note}" if result.note else ""
    extra = {"status": result.status, "note": result.note}
    return {**report, "score": result.score, "output": summary, "tests": tests, "extra_data": extra}


def _explanation(exercise: Exercise) -> str:
    texts = exercise.answer.error, *exercise.test.messages, exercise.test.error
    return "\n\n".join(dict.fromkeys(filter(None, texts)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
