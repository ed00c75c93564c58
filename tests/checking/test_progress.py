import subprocess
import sys

import pytest

from gradclinic import check, progress
from gradclinic.checking import progress_file as store

EARLIER = b'{"format": 1, "solved": "detach-gan", "at": "2026-01-01T00:00:00+00:00"}\n'


@pytest.fixture(autouse=True)
def nothing_unsaved(monkeypatch):
    monkeypatch.setattr(store, "_unsaved", set())


def solve():
    check("start-cut", lambda x, w, b: w * x + b)


def test_another_process_sees_what_was_solved():
    solve()
    command = [sys.executable, "-m", "gradclinic", "progress"]
    shown = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    rows = {line.split()[0]: line for line in shown.splitlines()}
    assert shown.startswith("1 of ")
    assert rows["00_start_here"].endswith("1 of 1  done")
    assert rows["03_inplace_versions"].endswith("next: inplace-versions")


def test_a_miss_is_not_recorded_and_a_second_pass_adds_nothing(progress_file):
    with pytest.raises(AssertionError):
        check("start-cut", None)
    assert store.solved() == set()
    solve()
    solve()
    assert len(progress_file.read_bytes().splitlines()) == 1


@pytest.mark.parametrize(
    "contents",
    [
        EARLIER + b'{"format": 1, "sol',
        b"\xff\xfe\x00garbage\n" + EARLIER,
        b'[1, 2]\n{"solved": ["x"]}\nnull\n' + EARLIER,
        b"[" * 100_000 + b"\n" + EARLIER,
        b"\xef\xbb\xbf" + EARLIER.replace(b"\n", b"\r\n"),
    ],
    ids=["cut short", "binary", "other json", "deeply nested", "saved on windows"],
)
def test_damage_breaks_no_check_and_loses_no_other_line(contents, progress_file):
    progress_file.write_bytes(contents)
    solve()
    assert store.solved() == {"detach-gan", "start-cut"}
    assert progress_file.read_bytes().startswith(contents)


def test_a_file_that_cannot_be_written_still_lets_the_check_pass(progress_file, capsys):
    progress_file.mkdir()
    solve()
    assert "could not be saved" in " ".join(capsys.readouterr().out.split())
    progress()
    assert capsys.readouterr().out.startswith("1 of ")
