"""Give `run_ranks` a server that is forked from this kernel while it is still untouched.

Left to itself, `run_ranks` starts a new Python for that, and importing torch there would take
longer than all of a lesson's checks. This is the one place that knows its launcher from inside.
"""

import io
import itertools
import os
import signal
import tempfile
from collections.abc import Iterable
from typing import IO, Any

from IPython.core.interactiveshell import InteractiveShell

from gradclinic.parallel.ranks import launcher
from gradclinic.parallel.ranks.server import serve


def prepare(private: Iterable[IO[bytes]]) -> None:
    """`private` are the kernel's own pipes, which the server and its ranks must not hold."""
    launcher._idle.append(server := _ForkedServer(private))
    launcher._servers.add(server)


class _ForkedServer(launcher.Server):
    def __init__(self, private: Iterable[IO[bytes]]) -> None:
        self.settings, self._serials = launcher._settings(), itertools.count()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        (their_requests, requests), (answers, their_answers) = os.pipe(), os.pipe()
        if (pid := os.fork()) == 0:
            try:
                os.setsid()
                for target, source in enumerate(
                    [their_requests, their_answers, self._log.fileno()]
                ):
                    os.dup2(source, target)
                for pipe in requests, answers, their_requests, their_answers:
                    os.close(pipe)
                for file in private:
                    file.close()
                type(InteractiveShell.instance()).clear_instance()  # a rank is no notebook
                serve("fork")
            finally:
                os._exit(1)
        os.close(their_requests)
        os.close(their_answers)
        self._process: Any = _Child(pid)
        self._requests, self._answers = (
            io.FileIO(requests, "w"),
            io.BufferedReader(io.FileIO(answers)),
        )


class _Child:
    """As much of `subprocess.Popen` as the launcher uses."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._status: int | None = None

    def poll(self) -> int | None:
        return self.wait(os.WNOHANG)

    def wait(self, flags: int = 0) -> int | None:
        if self._status is None and (ended := os.waitpid(self._pid, flags))[0]:
            self._status = os.waitstatus_to_exitcode(ended[1])
        return self._status

    def kill(self) -> None:
        if self.poll() is None:
            os.kill(self._pid, signal.SIGKILL)
