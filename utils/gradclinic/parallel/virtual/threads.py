"""Take the simulation into the threads and the backward passes that it would not reach alone."""

import threading
from collections.abc import Callable
from typing import Any

from gradclinic.parallel.virtual import torch_internals
from gradclinic.parallel.virtual.mode import VirtualDevices
from gradclinic.parallel.virtual.patches import Patches

TURN = 5.0
"""Seconds that a replica runs alone. Bounded, because replicas may wait for one another."""


def install(patches: Patches) -> None:
    patches.wrap("threading.Thread.start", _start)
    patches.wrap(torch_internals.RUN_BACKWARD, _run_backward)


def _start(start: Callable[..., None], thread: threading.Thread) -> None:
    run, is_replica = thread.run, torch_internals.runs_a_replica(thread)

    def run_inside() -> None:
        # The thread refers to this function and this to the thread; the cycle would hold tensors.
        vars(thread).pop("run", None)
        with VirtualDevices():
            run()

    thread.run = run_inside  # type: ignore[method-assign]
    start(thread)
    if is_replica:
        # Real GPUs have a random generator each. Virtual ones share one, so they take turns:
        # otherwise a seeded run with dropout would not repeat.
        thread.join(TURN)


def _run_backward(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # Torch switched the mode off to let it handle `backward`. It returns lenient, because a hook
    # on a graph node gets gradients that have no label.
    with VirtualDevices(strict=False):
        return run(*args, **kwargs)
