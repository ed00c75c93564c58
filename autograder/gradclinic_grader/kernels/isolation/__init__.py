"""Shut a kernel in, with what Linux offers to a user who is not root.

Namespaces keep every promise. Where they are forbidden, as in Docker and on some Ubuntu systems,
Landlock still guards the files. A tool such as bubblewrap would have to start Python afresh.
"""

import os
import resource
import tempfile
from collections.abc import Callable
from pathlib import Path

import psutil

from gradclinic_grader.kernels.isolation import landlock, linux, namespaces
from gradclinic_grader.kernels.isolation.view import View
from gradclinic_grader.kernels.limits import MB, Limits


def available() -> list[str]:
    """The mechanisms that work here. Only trying tells, and a failed try spoils its process."""
    view = View.of_python(hiding=[])
    with tempfile.TemporaryDirectory(prefix="gc-") as scratch:
        trials = {
            "namespaces": lambda: namespaces.enter(view, Path(scratch), MB),
            "landlock": lambda: landlock.enter(view, Path(scratch)),
        }
        return [name for name, trial in trials.items() if _succeeds(trial)]


def _succeeds(trial: Callable[[], object]) -> bool:
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            trial()
            os.write(writing, b"y")
        finally:
            os._exit(0)
    os.close(writing)
    with os.fdopen(reading, "rb") as answer:
        os.waitpid(child, 0)
        return answer.read() == b"y"


def restrict(mechanism: str, view: View, scratch: Path, limits: Limits) -> None:
    """The last step before a student's code: set limits, and give up the power to lift them."""
    # Not the address space, of which a CUDA build of torch reserves far more than it uses.
    _limit(resource.RLIMIT_DATA, psutil.Process().memory_info().data + limits.memory)
    _limit(resource.RLIMIT_FSIZE, limits.scratch)
    _limit(resource.RLIMIT_CORE, 0)
    if mechanism == "namespaces" and linux.version() >= (5, 14):
        # It counts threads too, and before 5.14 all of the teacher's own.
        _limit(resource.RLIMIT_NPROC, 16 * limits.processes)
    if mechanism == "landlock":
        landlock.enter(view, scratch)
    if mechanism != "none":
        linux.drop_privileges()


def _limit(kind: int, value: int) -> None:
    _, hard = resource.getrlimit(kind)
    value = value if hard == resource.RLIM_INFINITY else min(value, hard)
    resource.setrlimit(kind, (value, value))
