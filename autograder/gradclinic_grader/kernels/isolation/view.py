"""Which files a kernel may read: Python, its packages and the system's libraries. No others."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import gradclinic
import gradclinic_grader

_SYSTEM = (
    *("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store"),
    *("/etc/ld.so.cache", "/etc/alternatives", "/etc/fonts", "/etc/localtime"),
    *("/var/cache/fontconfig", "/sys/devices/system/cpu", "/sys/devices/system/node"),
)
DEVICES = tuple(Path("/dev", name) for name in ("null", "zero", "random", "urandom"))


@dataclass(frozen=True)
class View:
    readable: tuple[Path, ...]  # as programs spell them, which may be through a link
    hidden: tuple[Path, ...]  # resolved; they stay hidden even inside a readable folder

    @classmethod
    def of_python(cls, hiding: Iterable[str]) -> Self:
        library, grader = Path(gradclinic.__file__).parent, Path(gradclinic_grader.__file__).parent
        # The learner's notebooks too, since they hold the written questions' model answers.
        lessons = [grader / "solutions", library / "notebooks"]
        lessons += [grader.parents[1] / "solutions", grader.parents[1] / "notebooks"]
        hidden = [path.resolve() for path in [*map(Path, hiding), *lessons] if path.exists()]

        prefixes = [sys.prefix, sys.base_prefix, sys.exec_prefix, sys.base_exec_prefix]
        needed = [*map(Path, [*_SYSTEM, *prefixes]), library, grader]
        needed += [Path(sys.executable).parent, Path(sys.executable).resolve().parent]
        # An entry that holds the class's work is the teacher's own folder, put on PYTHONPATH.
        needed += [
            entry
            for entry in map(Path, filter(None, sys.path))
            if not any(path.is_relative_to(entry.resolve()) for path in hidden)
        ]
        needed += [path.resolve() for path in needed]
        readable = {
            path
            for path in needed
            if path.exists() and path.resolve() not in hidden and path != Path("/")
        }
        outermost = [path for path in readable if readable.isdisjoint(path.parents)]
        return cls(tuple(sorted(outermost)), tuple(hidden))

    def hidden_in(self, folder: Path) -> list[Path]:
        """The hidden paths inside a readable one, relative to it."""
        real = folder.resolve()
        return [path.relative_to(real) for path in self.hidden if path.is_relative_to(real)]
