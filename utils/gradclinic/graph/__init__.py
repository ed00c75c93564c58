"""Pictures of the backward graph.

`reading` turns a live graph into the plain data of `structure`; `folding` shrinks that data to
fit a screen; `boxes`, `layout` and `rendering` turn it into SVG. Only the first step needs torch,
so a graph can be read at one moment and drawn at another, or in another process.
"""

from gradclinic.graph.drawing import draw, draw_faults, draw_graph, show_dot
from gradclinic.graph.reading import read_graph

__all__ = ["draw", "draw_faults", "draw_graph", "read_graph", "show_dot"]
