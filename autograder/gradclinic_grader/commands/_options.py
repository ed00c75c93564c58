"""What several subcommands share. It imports nothing slow, so that `--help` answers at once."""

import argparse
import sys
from contextlib import AbstractContextManager
from pathlib import Path

from gradclinic.commands._extras import needing_extra


def add_course_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--course", type=Path, metavar="DIR", help="your own edition of the course (see `init`)"
    )


def classroom_extra() -> AbstractContextManager[None]:
    """Needless: `main` already runs every subcommand inside this."""
    return needing_extra("classroom")


def printable(text: str) -> str:
    """Students choose their files' names, so none may steer the terminal, or fail to encode."""
    encoding = sys.stdout.encoding or "utf-8"
    plain = "".join(character if character.isprintable() else " " for character in text)
    return plain.encode(encoding, "replace").decode(encoding)
