"""A machine of the kernel's own: its own files, processes and loopback, and nothing else."""

import fcntl
import os
import socket
import struct
from pathlib import Path

from gradclinic_grader.kernels.isolation.linux import call
from gradclinic_grader.kernels.isolation.view import DEVICES, View

# CLONE_NEWNS, NEWUTS, NEWIPC, NEWUSER, NEWPID and NEWNET.
_NAMESPACES = 0x20000 | 0x4000000 | 0x8000000 | 0x10000000 | 0x20000000 | 0x40000000
_READ_ONLY, _NO_SUID, _NO_DEVICES, _NO_EXEC = 1, 2, 4, 8
_BIND, _RECURSIVE, _PRIVATE, _DETACH = 0x1000, 0x4000, 0x40000, 2
_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE = 442, -100, 0x8000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1

_USER = 1000
_SCRATCH = Path("/home/student")
_ETC = {
    "hosts": "127.0.0.1 localhost\n",
    "nsswitch.conf": "hosts: files\n",
    "passwd": f"student:x:{_USER}:{_USER}::{_SCRATCH}:/bin/sh\n",
    "group": f"student:x:{_USER}:\n",
}


def enter(view: View, empty: Path, scratch_size: int) -> tuple[int, Path]:
    """Return as the first process of new namespaces, with its outside pid and its scratch folder.

    The calling process exits. `empty` is any empty folder, over which the new root is built.
    """
    user, group = os.geteuid(), os.getegid()
    call("unshare", _NAMESPACES)
    maps = {"setgroups": "deny", "uid_map": f"{_USER} {user} 1", "gid_map": f"{_USER} {group} 1"}
    for name, text in maps.items():
        Path("/proc/self", name).write_text(text, encoding="ascii")
    if os.fork():  # only a child joins the new PID namespace
        os._exit(0)

    outside_pid = int(os.readlink("/proc/self"))
    _build_root(empty, view, scratch_size)
    os.chdir(empty)
    call("pivot_root", ".", ".")
    call("umount2", ".", _DETACH)
    os.chdir("/")
    _bring_up_loopback()
    return outside_pid, _SCRATCH


def _build_root(root: Path, view: View, scratch_size: int) -> None:
    def inside(path: Path | str) -> Path:
        return root / Path(path).relative_to("/")

    call("mount", None, "/", None, _RECURSIVE | _PRIVATE, None)
    # One small file system in memory is behind every writable folder, and goes with the kernel.
    _mount_memory(root, f"size={scratch_size},nr_inodes=20000")
    for folder in (_SCRATCH, "/tmp", "/dev/shm"):
        _bind(_made(inside(folder)), inside(folder))
    for name, text in _ETC.items():
        (_made(inside("/etc")) / name).write_text(text, encoding="ascii")

    for path in (*view.readable, *DEVICES):
        _bind(path, inside(path))
        for hidden in (inside(path) / each for each in view.hidden_in(path)):
            if hidden.is_dir():
                _mount_memory(hidden, "size=4k")
            elif hidden.exists():
                _bind(Path(os.devnull), hidden)
        _make_read_only(inside(path), _AT_RECURSIVE)

    inside("/dev/fd").symlink_to("/proc/self/fd")
    # Read-only, or a grader run as root would let a student set the machine's /proc/sys.
    flags = _READ_ONLY | _NO_SUID | _NO_DEVICES | _NO_EXEC
    call("mount", "proc", _made(inside("/proc")), "proc", flags, None)
    _make_read_only(root, 0)


def _made(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _mount_memory(target: Path, options: str) -> None:
    call("mount", "tmpfs", target, "tmpfs", _NO_SUID | _NO_DEVICES, options)


def _bind(source: Path, target: Path) -> None:
    if source.is_dir():
        _made(target)
    elif not target.exists():
        (_made(target.parent) / target.name).touch()
    call("mount", source, target, None, _BIND | _RECURSIVE, None)


def _make_read_only(target: Path, flags: int) -> None:
    attributes = struct.pack("4Q", _READ_ONLY, 0, 0, 0)
    call("syscall", _MOUNT_SETATTR, _AT_FDCWD, target, flags, attributes, len(attributes))


def _bring_up_loopback() -> None:
    socket.sethostname("localhost")
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
