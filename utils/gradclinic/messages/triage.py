"""Decide which of a paste's messages matter."""

import re
from dataclasses import dataclass, field
from typing import get_args

from gradclinic.messages import cleaning, matching, tracebacks
from gradclinic.messages.catalogue import Entry, Kind
from gradclinic.messages.tracebacks import Message

# Launchers and queues raise these because of some other error, and they say nothing of it.
_AFTERMATH = re.compile(
    r"ChildFailedError|ProcessRaisedException|ProcessExitedException|CalledProcessError"
    r"|SignalException|KeyboardInterrupt|RemoteTraceback|EOFError|BrokenPipeError"
    r"|ConnectionResetError|DistBackendError|terminated with the following error"
)
_MOST_CANDIDATES = 3


@dataclass(frozen=True)
class Triage:
    explained: list[Entry] = field(default_factory=list)
    """What matters, and is known. The weightiest comes first."""
    unknown: str = ""
    """The first line of an error that matters, and is not known."""
    also: list[Entry] = field(default_factory=list)
    """Known messages that are in the paste too, and matter less."""
    candidates: list[Entry] = field(default_factory=list)
    """Further messages of which the paste, a fragment, could be a part."""


def triage(paste: str) -> Triage:
    found = [each for lines in cleaning.streams(paste) for each in tracebacks.messages(lines)]
    matches = [(message, _entries_of(message)) for message in found]
    strangers = [message for message, known in matches if not known and _matters(message)]
    known = _by_weight(_credible(matches, beside_a_stranger=bool(strangers)))
    unknown = _first_line(strangers[-1]) if strangers else ""
    if not known:
        return Triage(unknown=unknown) if strangers else _of_a_fragment(found)
    errors = [entry for entry in known if entry.kind == "error"]
    explained = errors or ([] if strangers else [e for e in known if e.kind == known[0].kind])
    also = [
        entry for entry in known if entry not in explained and entry.kind in ("echo", "warning")
    ]
    return Triage(explained, unknown, also)


def _entries_of(message: Message) -> list[Entry]:
    if known := matching.by_signs(message):
        return known
    cut_off = matching.by_fragment(message) if message.name else []
    return cut_off if len(cut_off) == 1 else []


def _matters(message: Message) -> bool:
    if not message.was_raised or _AFTERMATH.search(_first_line(message)):
        return False
    # With neither words nor a traceback, it is a heading, or the outside of a nested error.
    return bool(message.text or message.traceback) and not matching.by_fragment(message)


def _credible(matches: list[tuple[Message, list[Entry]]], beside_a_stranger: bool) -> list[Entry]:
    """The entries, last first. Beside a raised error, a quoted one is source code or chatter."""
    found = [(message, entry) for message, entries in reversed(matches) for entry in entries]
    raised = {entry.id for message, entry in found if message.was_raised and entry.kind == "error"}
    return [
        entry
        for message, entry in found
        if entry.kind != "error"
        or message.was_raised
        or not (raised or beside_a_stranger)
        # A later sentence of the raised error can narrow it down.
        or raised.intersection(entry.instead_of)
    ]


def _by_weight(entries: list[Entry]) -> list[Entry]:
    too_general = {id for entry in entries for id in entry.instead_of}
    kept = (entry for entry in dict.fromkeys(entries) if entry.id not in too_general)
    return sorted(kept, key=lambda entry: get_args(Kind).index(entry.kind))


def _of_a_fragment(found: list[Message]) -> Triage:
    named = [message for message in found if message.name]
    if not named and len(found) != 1:
        return Triage()
    last = (named or found)[-1]
    candidates = matching.by_fragment(last)
    if not candidates:
        return Triage(unknown=_first_line(last) if named else "")
    if named or len(candidates) > _MOST_CANDIDATES:
        return Triage(candidates=candidates)
    return Triage(candidates[:1], candidates=candidates[1:])


def _first_line(message: Message) -> str:
    return ": ".join(filter(None, [message.name, message.text.partition("\n")[0].strip()]))
