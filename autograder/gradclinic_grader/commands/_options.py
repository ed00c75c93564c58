"""What several subcommands share. It imports nothing slow, so that `--help` answers at once."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gradclinic.commands import WrongCall


def add_course_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--course", type=Path, metavar="DIR", help="your own edition of the course (see `init`)"
    )


@contextmanager
def classroom_extra() -> Iterator[None]:
    """Put it around imports of what a learner's plain install lacks."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise WrongCall(f'{error}: pip install "gradclinic[classroom]"') from None


def printable(text: str) -> str:
    """Students choose their files' names, so none may steer the terminal, or fail to encode."""
    encoding = sys.stdout.encoding or "utf-8"
    plain = "".join(character if character.isprintable() else " " for character in text)
    return plain.encode(encoding, "replace").decode(encoding)
