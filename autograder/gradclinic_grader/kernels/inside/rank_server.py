"""Give `run_ranks` a server that is forked from this kernel while it is still untouched.

Left to itself, `run_ranks` starts a new Python for that, and importing torch there would take
longer than all of a lesson's checks.
"""

import os
import signal
import tempfile
from collections.abc import Iterable
from typing import IO

from IPython.core.interactiveshell import InteractiveShell

from gradclinic.parallel.ranks import launcher
from gradclinic.parallel.ranks.server import serve


def prepare(private: Iterable[IO[bytes]]) -> None:
    """`private` are the kernel's own pipes, which the server and its ranks must not hold."""
    log = tempfile.TemporaryFile()  # noqa: SIM115
    (their_requests, requests), (answers, their_answers) = os.pipe(), os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.setsid()
            for target, source in enumerate([their_requests, their_answers, log.fileno()]):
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
    launcher.adopt(_Fork(pid, requests, answers), log)


class _Fork:
    """A `launcher.Process`."""

    def __init__(self, pid: int, stdin: int, stdout: int) -> None:
        self.stdin, self.stdout = os.fdopen(stdin, "wb", 0), os.fdopen(stdout, "rb", 0)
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
