"""A time limit that means the same on a busy machine as on an idle one."""

import contextlib
import time
from collections.abc import Sequence
from pathlib import Path

MOST_CREDIT = 15.0
"""Seconds. Without a cap, a loop that never ends could run for many times its limit."""


class Countdown:
    """Leaves out the time that the processes spend queueing for a core, where Linux tells it."""

    def __init__(self, seconds: float | None, pids: Sequence[int]) -> None:
        self._seconds = seconds
        self._queued_before = {pid: _seconds_queued(pid) for pid in pids}
        self._start = time.monotonic()

    @property
    def over(self) -> bool:
        if self._seconds is None:
            return False
        late = time.monotonic() - self._start - self._seconds
        if not 0 <= late < MOST_CREDIT:
            return late > 0
        # Ranks take turns at collectives, so one's wait for a core holds up the others too.
        credit = sum(max(0, _seconds_queued(pid) - t) for pid, t in self._queued_before.items())
        return late >= credit


def _seconds_queued(pid: int) -> float:
    nanoseconds = 0
    with contextlib.suppress(OSError, IndexError, ValueError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            nanoseconds += int((thread / "schedstat").read_bytes().split()[1])
    return nanoseconds / 1e9
