"""Find the entries that a message belongs to.

Texts are compared by their letters alone. So a line may be wrapped anywhere, quotes and
punctuation may be of any kind, and sizes, ranks and versions may have any value.
"""

import re
from collections.abc import Sequence
from functools import cache

from gradclinic.messages.catalogue import Entry, entries
from gradclinic.messages.tracebacks import Message

_SMALL_WORD = re.compile(
    "an|and|are|as|at|be|been|but|by|can|does|for|got|has|have|if|in|is|it|its|my|no|not|of|on|one"
    "|only|or|that|the|this|to|was|were|what|when|why|will|with|you|your|please|expected|function"
    "|errors?|runtime|runtimeerror|warning|pytorch|torch|tensors?"
)
_SHORTEST_FRAGMENT = 10
_UNMISTAKABLE_FRAGMENT = 25
_LONGEST_FRAGMENT = 1000
_LONGEST_TRACEBACK = 400


def letters(text: str) -> str:
    # The equals sign stays, or "with out=" would read as "without".
    return re.sub(r"[^a-z=]+", "", text.lower())


def by_signs(message: Message) -> list[Entry]:
    """The entries that have a sign in the message."""
    text = letters(message.name + message.text)
    return [entry for entry in _with_any_sign(text) if _counts(entry, text, message)]


def by_fragment(message: Message) -> list[Entry]:
    """The entries of which the whole message is a part, the likeliest first."""
    if len(message.text) > _LONGEST_FRAGMENT:
        return []
    part, words = letters(message.text), _telling_words(message.text)
    if len(part) < _SHORTEST_FRAGMENT or not words:
        return []
    # An exception's own message is whole unless it was cut off, and then its start is left.
    # So "TypeError: not iterable" is some other error, though those words are in one of ours.
    anywhere = not message.name or len(part) >= _UNMISTAKABLE_FRAGMENT
    found = [
        entry
        for entry in entries()
        if (entry.signs or not message.traceback)
        and any(part in text if anywhere else text.startswith(part) for text in _wordings(entry))
    ]
    if not found and not message.name and len(words) >= 3:
        found = [entry for entry in entries() if words <= _telling_words(entry.title)]
    return [entry for entry in found if part in letters(entry.title)] or found


def _with_any_sign(text: str) -> list[Entry]:
    if not _any_sign().search(text):
        return []
    return [entry for entry in entries() if _has(text, _all_signs(entry))]


def _counts(entry: Entry, text: str, message: Message) -> bool:
    if _has(text, entry.signs) or (not message.traceback and _has(text, entry.common_signs)):
        return True
    traceback = letters("".join(message.traceback[-_LONGEST_TRACEBACK:]))
    return _has(traceback + text, entry.context) or bool(
        entry.last_line and re.search(entry.last_line, message.last_line)
    )


def _has(text: str, signs: Sequence[str]) -> bool:
    return any(_pattern(sign).search(text) for sign in signs)


def _all_signs(entry: Entry) -> list[str]:
    return [*entry.signs, *entry.common_signs, *entry.signs_in_context]


@cache
def _pattern(sign: str) -> re.Pattern[str]:
    return re.compile(".{0,80}?".join(map(letters, sign.split("*"))))


@cache
def _any_sign() -> re.Pattern[str]:
    signs = (sign for entry in entries() for sign in _all_signs(entry))
    return re.compile("|".join(_pattern(sign).pattern for sign in signs))


@cache
def _wordings(entry: Entry) -> list[str]:
    return [letters(text) for text in (entry.title, *entry.says, *entry.said)]


def _telling_words(text: str) -> set[str]:
    words = re.findall(r"[a-z]{2,}", text.lower().replace("in-place", "inplace"))
    return {word.removesuffix("s") for word in words if not _SMALL_WORD.fullmatch(word)}
