"""Choose the failure that caused the others, and put it into words."""

import contextlib
import re
import signal
from collections.abc import Mapping, Sequence
from typing import Any

from gradclinic.parallel.ranks import packing, stacks
from gradclinic.parallel.ranks.messages import Died, Frame, Outcome, Raised, Returned

_LOST_A_PEER = re.compile(
    r"(gloo|NCCL).*(closed by peer|reset by peer|Broken pipe|Socket closed|remote process exited)",
    re.DOTALL | re.IGNORECASE,
)
_USUAL_REASONS = {
    "SIGKILL": "The system does that when memory runs out.",
    "SIGABRT": "gloo does that when ranks call different collectives, or send different sizes.",
}


class RankError(RuntimeError):
    """A rank raised, died or hung. Also an instance of the rank's own error, or of TimeoutError."""

    rank: int | None = None
    """The rank that failed first. None for a hang."""
    reason: str = ""
    """What happened, without the tracebacks."""

    def __str__(self) -> str:
        return str(self.args[0])

    def __reduce__(self) -> Any:
        return RankError, self.args, vars(self)


def follows_another(outcome: Outcome) -> bool:
    return isinstance(outcome, Raised) and bool(_LOST_A_PEER.search(outcome.message))


def explain_failure(
    outcomes: Mapping[int, Outcome],
    places: Sequence[list[Frame]],
    startup_logs: Sequence[str],
    classes: Sequence[type],
) -> RankError:
    rank = _first_cause(outcomes)
    first, own_type = outcomes[rank], None
    if isinstance(first, Raised):
        reason = first.message if first.doing == "raised" else f"{first.doing} {first.message}"
        lines = [f"Rank {rank} {first.doing} {first.message}", *_traceback(first, rank)]
        with contextlib.suppress(Exception):
            own_type = packing.unpack_result(first.error_type or b"", classes)
    else:
        assert isinstance(first, Died)
        reason = _death(first.status)
        lines = [f"Rank {rank} {reason}", startup_logs[rank].strip()[-2000:]]
        if shown := stacks.show(places[rank]):
            lines += [f"\nRank {rank} was at:", *shown]
    for other, frames in enumerate(places):
        if other != rank:
            lines += _state(other, outcomes.get(other), frames, first)
    return _error("\n".join(filter(None, lines)), reason, rank, own_type)


def explain_hang(
    reason: str, outcomes: Mapping[int, Outcome], places: Sequence[list[Frame]]
) -> RankError:
    lines = [reason]
    for rank, frames in enumerate(places):
        lines += _state(rank, outcomes.get(rank), frames, None)
    lines.append(
        "\nA collective, such as the all-reduce in DDP's backward, waits until every rank has "
        "called it. If the ranks were only slow, pass a larger timeout."
    )
    return _error("\n".join(lines), reason, None, TimeoutError)


def _first_cause(outcomes: Mapping[int, Outcome]) -> int:
    # A rank that raised stays alive, so a death beside an error is a cause only if that error
    # is a lost connection.
    raised = {rank: outcome for rank, outcome in outcomes.items() if isinstance(outcome, Raised)}
    died = sorted(rank for rank, outcome in outcomes.items() if isinstance(outcome, Died))
    causes = {rank: outcome for rank, outcome in raised.items() if not follows_another(outcome)}
    if died and not causes:
        return died[0]
    candidates = causes or raised
    earliest = min(candidates.values(), key=lambda outcome: outcome.time)
    # Which of several ranks met the same fault first is luck; the report should not change by it.
    return min(rank for rank, outcome in candidates.items() if _alike(outcome, earliest))


def _alike(one: Raised, other: Outcome | None) -> bool:
    return (
        isinstance(other, Raised)
        and one.frames == other.frames
        and re.sub(r"rank \d+", "", one.message) == re.sub(r"rank \d+", "", other.message)
    )


def _traceback(raised: Raised, rank: int) -> list[str]:
    shown = stacks.show(raised.frames)
    lines = [f"\nRank {rank} was at:", *shown] if shown else []
    while raised.cause:
        raised = raised.cause
        lines += [f"\nThat followed {raised.message}", *stacks.show(raised.frames)]
    return lines


def _state(
    rank: int, outcome: Outcome | None, frames: list[Frame], first: Outcome | None
) -> list[str]:
    if isinstance(outcome, Returned):
        return [f"\nRank {rank} had returned."]
    if isinstance(outcome, Died):
        return [f"\nRank {rank} {_death(outcome.status)}"]
    if outcome is None:
        shown = stacks.show(frames)
        return [f"\nRank {rank} was waiting at:", *shown] if shown else [f"\nRank {rank} was busy."]
    if _alike(outcome, first):
        return [f"\nRank {rank} failed in the same way."]
    if follows_another(outcome):
        return [f"\nRank {rank} was waiting at:", *stacks.show(outcome.frames)]
    return [f"\nRank {rank} {outcome.doing} {outcome.message}", *stacks.show(outcome.frames)]


def _death(status: int) -> str:
    if status >= 0:
        return f"exited with status {status} before it returned."
    try:
        name = signal.Signals(-status).name
    except ValueError:
        name = f"signal {-status}"
    return f"was killed by {name}. {_USUAL_REASONS.get(name, '')}".strip()


def _error(text: str, reason: str, rank: int | None, own_type: type | None) -> RankError:
    """A RankError that `except ValueError` catches too, if that is what the rank raised."""
    error = RankError(text)
    # Python treats these specially, and would end a loop or garble the traceback.
    special = (StopIteration, StopAsyncIteration, SyntaxError, BaseExceptionGroup)
    if own_type and issubclass(own_type, Exception) and not issubclass(own_type, special):
        members = {"__init__": Exception.__init__, "__str__": RankError.__str__}
        for bases in (RankError, own_type), (own_type, RankError):
            with contextlib.suppress(Exception):
                error = type("RankError", bases, members | {"__module__": __package__})(text)
                break
    error.args, error.rank, error.reason = (text,), rank, reason
    return error
