"""What the caller tells the ranks, and what each rank answers."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Job:
    """The function, and the caller's surroundings at the time of the call."""

    function: bytes
    sources: dict[str, list[str]]
    timeout: float | None
    working_folder: str
    environment: dict[str, str]
    path: list[str]
    argv: list[str]
    gpus_mean_cpu: bool


class Frame(NamedTuple):
    file: str
    line: int
    function: str


@dataclass(frozen=True)
class Returned:
    value: bytes


@dataclass(frozen=True)
class Raised:
    doing: str
    """The words between "Rank 1" and the message: "raised", or what else went wrong."""
    message: str
    """The last lines of a traceback: the error's type and its own text."""
    frames: list[Frame]
    """Outermost first."""
    error_type: bytes | None
    time: float
    cause: "Raised | None" = None


@dataclass(frozen=True)
class Died:
    """Written by no rank: what the caller notes when one ends without an answer."""

    status: int


Outcome = Returned | Raised | Died
