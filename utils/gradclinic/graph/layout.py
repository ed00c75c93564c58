"""Where the boxes and arrows go, by the Graphviz that comes inside pygraphviz."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pygraphviz

from gradclinic.pictures.picture import Picture

Point = tuple[float, float]
_POINTS_PER_INCH = 72


@dataclass(frozen=True)
class Layout:
    width: float
    height: float
    centres: dict[int, Point]
    curves: list[tuple[int, int, list[Point]]]
    """For each edge: its source, its target, and the control points of a cubic spline."""


def lay_out(sizes: Sequence[Point], edges: Sequence[tuple[int, int, int]]) -> Layout:
    """Place boxes from top to bottom. An edge is (source, target, weight); heavy means straight.

    Graphviz is given only numbers, so nothing that a user names can be read as DOT.
    """
    lines = ['digraph { nodesep=0.22 ranksep=0.29 node [shape=box fixedsize=true label=""]']
    for index, (width, height) in enumerate(sizes):
        inches = f"width={width / _POINTS_PER_INCH:.3f} height={height / _POINTS_PER_INCH:.3f}"
        lines.append(f"{index} [{inches}]")
    lines += [
        f"{source} -> {target} [dir=none weight={weight}]" for source, target, weight in edges
    ]
    rows = [row.split() for row in _dot("\n".join([*lines, "}"]), "plain").splitlines()]
    width, height = (float(inches) * _POINTS_PER_INCH for inches in rows[0][2:4])

    def point(x: str, y: str) -> Point:
        return float(x) * _POINTS_PER_INCH, height - float(y) * _POINTS_PER_INCH

    centres = {int(row[1]): point(*row[2:4]) for row in rows if row[0] == "node"}
    curves = [
        (int(row[1]), int(row[2]), [point(*row[4 + 2 * i : 6 + 2 * i]) for i in range(int(row[3]))])
        for row in rows
        if row[0] == "edge"
    ]
    return Layout(width, height, centres, curves)


def show_dot(dot: Any) -> Picture:
    """Show what `torchviz.make_dot` returns, on a machine that has no `dot` program."""
    if not isinstance(getattr(dot, "source", None), str):
        raise TypeError(f"show_dot needs the result of make_dot, not a {type(dot).__name__}.")
    with _silence():
        svg = _dot(dot.source, "svg")
    return Picture(svg[svg.index("<svg") :], "a graph drawn by torchviz")


@contextmanager
def _silence() -> Iterator[None]:
    """To measure text, Graphviz starts its own fontconfig, which grumbles about the system's."""
    stderr = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


def _dot(source: str, output: str) -> str:
    return pygraphviz.AGraph(string=source).draw(format=output, prog="dot").decode("utf-8")
