"""The Linux calls that Python's standard library lacks. Names and numbers are the manual's."""

import ctypes
import os
import re
import struct
from pathlib import Path

_libc = ctypes.CDLL(None, use_errno=True)
_PR_SET_CHILD_SUBREAPER, _PR_SET_NO_NEW_PRIVS = 36, 38
_CAPABILITY_VERSION_3 = 0x20080522


def call(function: str, *arguments: int | str | bytes | Path | None) -> int:
    """Call a function of the C library, and raise `OSError` if it fails."""
    converted = [
        ctypes.c_long(each) if isinstance(each, int) else each and os.fsencode(each)
        for each in arguments
    ]
    result = int(getattr(_libc, function)(*converted))
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{function}{arguments}: {os.strerror(number)}")
    return result


def adopt_orphans() -> None:
    """A daemon stays among this process's descendants, where it can be found."""
    call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def forbid_new_privileges() -> None:
    call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


def drop_privileges() -> None:
    forbid_new_privileges()
    call("capset", struct.pack("Ii", _CAPABILITY_VERSION_3, 0), bytes(24))


def version() -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", os.uname().release)[:2])
