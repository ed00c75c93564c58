"""What `diagnose` asks of anything that watches a program."""

from types import TracebackType
from typing import Protocol, Self

from gradclinic.diagnosis.findings import Finding


class Watcher(Protocol):
    """A context manager that patches torch on entry, and restores it on exit."""

    def __enter__(self) -> Self: ...

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """Restore torch. The program's error is never swallowed."""

    def findings(self, error: BaseException | None) -> list[Finding]:
        """What is wrong so far, the most important first. May be called at any moment.

        `error` is the error that ended the program, if one did.
        """

    def blind_spots(self) -> list[str]:
        """A sentence for each part of the program that could not be seen."""
