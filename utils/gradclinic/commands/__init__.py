"""The `gradclinic` command. Each module of this package is one subcommand.

A subcommand's docstring is its line in the help. Its `main(argv)` returns the exit status: 0 done,
1 something needs the user's attention, 2 a wrong call. It imports what is slow inside `main`.
"""

import io
import os
import pkgutil
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module

from gradclinic import __version__


class WrongCall(Exception):
    """The command cannot do what it was asked. The message names the cause; the status is 2."""


def dispatch(
    program: str, package: str, argv: Sequence[str] | None, around: AbstractContextManager[None]
) -> int:
    """Run the subcommand of `package` that the first argument names, inside `around`."""
    # On Windows, output that goes to a file has a code page, which lacks most letters of a path.
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")
    first, *rest = list(sys.argv[1:] if argv is None else argv) or [""]
    modules = pkgutil.iter_modules(import_module(package).__path__)
    names = [module.name for module in modules if not module.name.startswith("_")]
    if first == "--version":
        print(program, __version__)
        return 0
    if first in ("-h", "--help"):
        print(_usage(program, package, names))
        return 0
    if first not in names:
        problem = f"there is no command {first!r}" if first else "name a command"
        print(f"{program}: {problem}\n\n{_usage(program, package, names)}", file=sys.stderr)
        return 2
    try:
        with around:
            status = int(import_module(f"{package}.{first}").main(rest))
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as under `| head`; Python would complain again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except WrongCall as error:
        print(f"{program} {first}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _usage(program: str, package: str, names: list[str]) -> str:
    lines = [f"usage: {program} COMMAND [--help]", ""]
    for name in names:
        summary = (import_module(f"{package}.{name}").__doc__ or "").partition("\n")[0]
        lines.append(f"  {name:<12}{summary}")
    return "\n".join(lines)


def main(argv: Sequence[str] | None = None) -> int:
    return dispatch("gradclinic", __name__, argv, nullcontext())
