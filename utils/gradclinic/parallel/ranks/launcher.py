"""The caller's hold on a server: start one, keep it warm between calls, and let it go."""

import atexit
import contextlib
import io
import itertools
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Protocol, cast

from gradclinic.parallel.ranks.failures import RankError
from gradclinic.parallel.ranks.folder import Folder

START_METHOD = "GRADCLINIC_START_METHOD"

# These are read once, as torch loads, so a change in them needs a new server.
_READ_AT_IMPORT = ("TORCH_", "PYTORCH_", "OMP_", "MKL_", "OPENBLAS_", "CUDA_", "ATEN_", "LD_")
_READ_BY_EACH_RANK = ("TORCH_DISTRIBUTED_DEBUG", "CUDA_MODULE_LOADING")

_PROGRAM = """
import sys
method, sys.path[:] = sys.argv[1], sys.argv[2:]
from gradclinic.parallel.ranks.server import serve
serve(method)
"""


def environment() -> dict[str, str]:
    """The caller's variables, over two defaults."""
    return {
        "OMP_NUM_THREADS": "1",  # as torchrun does: the ranks share the cores
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # the usual check starts CUDA, which no fork survives
        **os.environ,
    }


def _settings() -> dict[str, str]:
    # macOS has fork, but its system libraries do not survive it.
    can_fork = sys.platform == "linux" and "forkserver" in multiprocessing.get_all_start_methods()
    wanted = os.environ.get(START_METHOD, "").strip().lower() or "forkserver"
    if wanted not in ("forkserver", "spawn"):
        raise ValueError(f"{START_METHOD}={wanted} names no start method. Try spawn or forkserver.")
    return {
        name: value
        for name, value in environment().items()
        if name.startswith(_READ_AT_IMPORT) and name not in _READ_BY_EACH_RANK
    } | {START_METHOD: "fork" if can_fork and wanted == "forkserver" else "spawn"}


class Process(Protocol):
    """As much of an unbuffered `subprocess.Popen` as a server needs."""

    @property
    def stdin(self) -> IO[bytes] | None: ...
    @property
    def stdout(self) -> IO[bytes] | None: ...
    def poll(self) -> int | None: ...
    def wait(self) -> int | None: ...
    def kill(self) -> None: ...


class Server:
    def __init__(self, process: Process, log: IO[bytes], settings: dict[str, str]) -> None:
        self.settings = settings
        self._process, self._log = process, log
        self._serials = itertools.count()
        self._requests = cast(io.FileIO, process.stdin)
        self._answers = io.BufferedReader(cast(io.FileIO, process.stdout))
        _servers.add(self)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, request: str, *arguments: Any) -> Any:
        serial = next(self._serials)
        with contextlib.suppress(BrokenPipeError):
            self._requests.write(json.dumps([serial, request, arguments]).encode("ascii") + b"\n")
        for line in self._answers:
            # Skip the answer to a request that was interrupted, and what start-up hooks print.
            if line.startswith(b"[%d, " % serial):
                return json.loads(line)[1]
        status = self._process.wait()
        self._log.seek(0)
        said = self._log.read().decode("utf-8", errors="replace")[-2000:]
        raise RankError(f"The process that starts the ranks ended with status {status}.\n{said}")

    def kill(self) -> None:
        self._process.kill()
        self.close()

    def close(self) -> None:
        self.hang_up()
        self._process.wait()
        self._answers.close()
        self._log.close()

    def hang_up(self) -> None:
        self._requests.close()


_servers: weakref.WeakSet[Server] = weakref.WeakSet()
_idle: list[Server] = []


def adopt(process: Process, log: IO[bytes]) -> None:
    """Give the next call a server that already runs `serve`, with `log` as its stderr."""
    _idle.append(Server(process, log, _settings()))


@contextlib.contextmanager
def launch(folder: Folder, world_size: int, modules: list[str]) -> Iterator[Server]:
    """Start the ranks. None of them outlives the block."""
    server = _take(folder)
    try:
        # A user's module may be edited between calls, so only ours stay loaded.
        server.ask("warm", [name for name in modules if name.startswith("gradclinic.")])
    except BaseException:
        server.kill()
        raise
    try:
        server.ask("start", str(folder.path), world_size)
        yield server
    finally:
        try:
            if server.alive:
                server.ask("stop")
        except BaseException:
            server.close()
            raise
        if _idle or not server.alive:
            server.close()
        else:
            _idle.append(server)


def _take(folder: Folder) -> Server:
    """A server for this call alone, so that threads can call at the same time."""
    settings = _settings()
    with contextlib.suppress(IndexError):
        server = _idle.pop()
        if server.alive and server.settings == settings:
            return server
        server.close()
    return _start(settings, folder)


def _start(settings: dict[str, str], folder: Folder) -> Server:
    log = tempfile.TemporaryFile(dir=folder.path.parent)  # noqa: SIM115
    path = [entry for entry in sys.path if isinstance(entry, str) and os.path.isabs(entry)]
    path.append(str(Path(__file__).absolute().parents[3]))
    process = subprocess.Popen(
        [sys.executable, "-c", _PROGRAM, settings[START_METHOD], *path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=log,
        bufsize=0,
        env=environment(),
        cwd=folder.path.anchor,  # the caller's folder may be deleted while the server lives
        # Out of reach of signals meant for the caller, so that it can clean up after them.
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
    )
    return Server(process, log, settings)


@atexit.register
def _close_idle() -> None:
    while _idle:
        _idle.pop().close()


def _disown() -> None:
    """A fork of the caller must not use its parent's server, nor keep it alive."""
    for server in _servers:
        server.hang_up()
    _idle.clear()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_disown)
