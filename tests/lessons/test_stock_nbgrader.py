"""A teacher who copies the notebooks into an unmodified nbgrader course gets the same scores."""

import csv
import shutil
import subprocess
import sys

import pytest
from nbgrader.api import Gradebook

from lessons.harness import NAMES, ROOT, source

ONE_FAST = [n if n.startswith("03") else pytest.param(n, marks=pytest.mark.slow) for n in NAMES]


def copy(folder, name, target):
    target.mkdir(parents=True)
    shutil.copy(ROOT / folder / f"{name}.ipynb", target)


def run(module, *arguments, cwd):
    command = [sys.executable, "-m", module, *arguments]
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("name", ONE_FAST)
def test_solved_earns_every_point_and_untouched_none_with_either_grader(name, tmp_path):
    copy("solutions", name, tmp_path / "source" / name)
    copy("solutions", name, tmp_path / "submitted" / "solved" / name)
    copy("notebooks", name, tmp_path / "submitted" / "untouched" / name)
    wanted = {"solved": sum(cell.points for cell in source(name).with_role("test")), "untouched": 0}

    run("nbgrader", "generate_assignment", name, cwd=tmp_path)
    run("nbgrader", "autograde", name, cwd=tmp_path)
    with Gradebook(f"sqlite:///{tmp_path / 'gradebook.db'}") as book:
        submissions = book.assignment_submissions(name)
        assert {each.student.id: each.code_score for each in submissions} == wanted
        assert [each.student.id for each in submissions if each.needs_manual_grade] == (
            ["solved"] if source(name).with_role("written") else []
        )

    run("gradclinic_grader", "grade", "submitted", "--out", "ours", "--lesson", name, cwd=tmp_path)
    with open(tmp_path / "ours" / "grades.csv", encoding="utf-8-sig", newline="") as file:
        assert {row["student"]: float(row["score"]) for row in csv.DictReader(file)} == wanted
