"""The `gradclinic-grader` command. Each module of this package is one subcommand."""

from collections.abc import Sequence

from gradclinic.commands import dispatch
from gradclinic.commands._extras import needing_extra


def main(argv: Sequence[str] | None = None) -> int:
    return dispatch("gradclinic-grader", __name__, argv, needing_extra("classroom"))
