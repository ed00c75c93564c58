"""Find the loops that a sequence was unrolled from."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

LONGEST_PERIOD = 400
FEWEST_ROUNDS = 3


class Repeat(NamedTuple):
    start: int
    period: int
    length: int
    """Whole rounds, and a last one cut short if more than half of it is there."""


def find_repeats(items: Sequence[object]) -> list[Repeat]:
    """Back-to-back repeats that do not overlap; those that would save the most come first."""
    codes: dict[object, int] = {}
    line = np.array([codes.setdefault(item, len(codes)) for item in items])
    candidates = []
    for period in range(1, min(len(line) // (FEWEST_ROUNDS - 1), LONGEST_PERIOD) + 1):
        # A loop is a long run of items that equal the item one period later.
        same = np.concatenate(([False], line[period:] == line[:-period], [False]))
        starts, ends = np.flatnonzero(same[1:] != same[:-1]).reshape(-1, 2).T
        lengths = ends - starts + period
        lengths -= np.where(lengths % period * 2 > period, 0, lengths % period)
        for index in np.flatnonzero(lengths > (FEWEST_ROUNDS - 1) * period):
            candidates.append(Repeat(int(starts[index]), period, int(lengths[index])))
    taken = np.zeros(len(line), dtype=bool)
    chosen = []
    for repeat in sorted(candidates, key=lambda repeat: repeat.period - repeat.length):
        covered = taken[repeat.start : repeat.start + repeat.length]
        if not covered.any():
            covered[:] = True
            chosen.append(repeat)
    return chosen
