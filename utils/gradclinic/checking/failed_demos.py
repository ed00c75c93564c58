"""When a demo fails on an answer that has just failed its check, say which exercise to solve."""

import sys
from typing import Any

from gradclinic.cell_lines import own_line
from gradclinic.diagnosis.parallel.wording import listed
from gradclinic.showing import in_notebook, without_traceback

HEADING = "# This cell uses your answer"
"""How the first line of such a demo begins. It goes on to name the exercises."""

_failed: set[str] = set()
_displaced: list[tuple[Any, Any]] = []  # the shell's own handler, while a demo runs


def note_verdict(id: str, passed: bool) -> None:
    if not in_notebook():
        return
    events = sys.modules["IPython"].get_ipython().events
    (_failed.discard if passed else _failed.add)(id)
    if _failed and _before_cell not in events.callbacks["pre_run_cell"]:
        events.register("pre_run_cell", _before_cell)
        events.register("post_run_cell", _after_cell)


def _before_cell(cell: Any) -> None:
    line = cell.raw_cell.partition("\n")[0]
    words = [word.strip(",.") for word in line.split()] if line.startswith(HEADING) else []
    unsolved = [word for word in words if word in _failed]

    def show(shell: Any, kind: type, error: Exception, trace: Any, tb_offset: Any = None) -> None:
        if not hasattr(error, "_render_traceback_"):  # a check's miss is plain already
            without_traceback(error, _message(unsolved, error))
        shell.showtraceback((kind, error, trace))

    shell = sys.modules["IPython"].get_ipython()
    # A handler of every error is the learner's own. Colab has one for import errors.
    if unsolved and not issubclass(Exception, shell.custom_exceptions):
        _displaced.append((shell.custom_exceptions, getattr(shell, "CustomTB", None)))
        shell.set_custom_exc((Exception,), show)


def _after_cell(result: Any) -> None:
    if _displaced:
        shell = sys.modules["IPython"].get_ipython()
        shell.custom_exceptions, shell.CustomTB = _displaced.pop()


def _message(unsolved: list[str], error: Exception) -> str:
    return (
        f"Solve {listed(unsolved)} first. This cell uses an answer that has not passed its "
        f"check, and it stopped here:\n\n    {own_line(error) or ''}\n\n"
        f"{type(error).__name__}: {error}".removesuffix(": ")
    )
