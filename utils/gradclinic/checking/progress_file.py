"""Where solved exercises are remembered: one JSON object a line, only ever appended to.

Appending lets several kernels share the file, and damage costs only the lines that it touches.
"""

import json
import os
from datetime import UTC, datetime
from pathlib import Path

VARIABLE = "GRADCLINIC_PROGRESS"
FORMAT = 1

_unsaved: set[str] = set()


def location() -> Path:
    return Path(os.path.expanduser(os.environ.get(VARIABLE) or "~/.gradclinic/progress.jsonl"))


def solved() -> set[str]:
    return _saved() | _unsaved


def record(id: str) -> str | None:
    """Remember a pass. If it can only be remembered until the kernel stops, return the reason."""
    if id in _saved():
        return None
    when = datetime.now(UTC).isoformat(timespec="seconds")
    line = json.dumps({"format": FORMAT, "solved": id, "at": when})
    try:
        location().parent.mkdir(parents=True, exist_ok=True)
        torn = _contents()[-1:] not in (b"", b"\n")
        with location().open("ab") as file:
            file.write(b"\n" * torn + line.encode() + b"\n")
    except OSError as error:
        _unsaved.add(id)
        return error.strerror or str(error)
    return None


def _contents() -> bytes:
    try:
        return location().read_bytes()
    except OSError:
        return b""


def _saved() -> set[str]:
    ids = set()
    for line in _contents().splitlines():
        try:
            entry = json.loads(line)
        except (ValueError, RecursionError):
            continue
        if isinstance(entry, dict) and isinstance(entry.get("solved"), str):
            ids.add(entry["solved"])
    return ids
