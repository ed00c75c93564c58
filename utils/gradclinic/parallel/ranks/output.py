"""Pass on what the ranks print, a line at a time, labelled by rank."""

import contextlib
import os
import sys
from typing import Literal

from gradclinic.parallel.ranks.folder import Folder

MOST_BYTES = 5_000_000
"""Of one rank's stream. More would freeze the browser, and an endless loop would fill the disk."""


class Relay:
    def __init__(self, folder: Folder, rank: int, stream: Literal["stdout", "stderr"]) -> None:
        self._file = folder.file(rank, stream)
        self._rank = rank
        self._stream = stream
        self._read = 0
        self._unfinished = b""

    def pass_on(self) -> None:
        if self._read >= MOST_BYTES:
            with contextlib.suppress(OSError):
                os.truncate(self._file, 0)
            return
        try:
            with self._file.open("rb") as file:
                file.seek(self._read)
                new = file.read(MOST_BYTES - self._read)
        except FileNotFoundError:
            return
        self._read += len(new)
        if self._read >= MOST_BYTES:
            new += b"\n(output past %d MB is not shown)\n" % (MOST_BYTES // 1_000_000)
        *lines, self._unfinished = (self._unfinished + new).split(b"\n")
        self._show(lines)

    def finish(self) -> None:
        self.pass_on()
        if self._unfinished:
            self._show([self._unfinished])

    def _show(self, lines: list[bytes]) -> None:
        stream = getattr(sys, self._stream)
        if not lines or stream is None:
            return
        # A progress bar redraws itself after each \r, which would wipe out the label.
        states = (line.rstrip(b"\r").rpartition(b"\r")[2] for line in lines)
        text = "".join(f"[rank {self._rank}] {s.decode('utf-8', 'replace')}\n" for s in states)
        encoding = getattr(stream, "encoding", None) or "utf-8"
        stream.write(text.encode(encoding, "replace").decode(encoding))
        stream.flush()
