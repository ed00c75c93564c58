"""Guard the files with Landlock. It cannot make a private network, so the network stays open."""

import os
import struct
from collections.abc import Iterator
from pathlib import Path

from gradclinic_grader.kernels.isolation import linux
from gradclinic_grader.kernels.isolation.view import DEVICES, View

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR, _TRUNCATE = 1, 2, 4, 8, 1 << 14
_READ = _EXECUTE | _READ_FILE | _READ_DIR
_OF_A_FILE = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE
_OWN_SIGNALS_AND_SOCKETS = 3


def enter(view: View, scratch: Path) -> None:
    version = linux.call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION)
    everything = (1 << {1: 13, 2: 14}.get(version, 15)) - 1  # each version added a right
    rules = struct.pack("3Q", everything, 0, _OWN_SIGNALS_AND_SOCKETS if version >= 6 else 0)
    ruleset = linux.call("syscall", _CREATE_RULESET, rules, len(rules), 0)

    def allow(path: Path, rights: int) -> None:
        if path.exists():
            handle = os.open(path, os.O_PATH)
            rights &= everything if path.is_dir() else everything & _OF_A_FILE
            rule = struct.pack("=Qi", rights, handle)
            linux.call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
            os.close(handle)

    for folder in view.readable:
        for path, rights in _around(folder.resolve(), view):
            allow(path, rights)
    # gloo can do without /sys, but not with one that is there and forbidden.
    for name in ("/proc", "/sys", "/etc/hosts", "/etc/nsswitch.conf", "/etc/passwd", "/etc/group"):
        allow(Path(name), _READ)
    # DataLoader workers need /dev/shm, whose name cannot be changed.
    for path in (scratch, Path("/dev/shm"), *DEVICES):
        allow(path, everything)
    linux.forbid_new_privileges()
    linux.call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _around(path: Path, view: View) -> Iterator[tuple[Path, int]]:
    """Landlock can only allow. To hide a folder, allow its neighbours one by one."""
    if path in view.hidden or path.is_symlink():
        return
    if not view.hidden_in(path):
        yield path, _READ
        return
    yield path, _READ_DIR
    for entry in path.iterdir():
        yield from _around(entry, view)
