"""`draw`, and its two forms for a graph that was read earlier."""

from gradclinic.graph.folding import ROWS, fold
from gradclinic.graph.naming import NameSource
from gradclinic.graph.reading import Tensors, read_graph
from gradclinic.graph.rendering import render
from gradclinic.graph.structure import Graph, Kind, State
from gradclinic.pictures.picture import Picture

FAULT_ROWS = 9


def draw(tensors: Tensors, names: NameSource = None, *, caption: str | None = None) -> Picture:
    """A picture of the backward graph behind `tensors`. Drawing changes nothing.

    tensors: a tensor, a sequence of them, or a dict of label to tensor.
    names: a module, or a dict of name to tensor or module. Any tensor can be named, not only
        a leaf. Those that the graph does not reach are listed under it.
    caption: a sentence to put under the picture.

        draw({"loss": loss}, {"net": net, "x": x, "hidden": hidden})
    """
    return draw_graph(read_graph(tensors, names), caption=caption)


def draw_graph(graph: Graph, *, caption: str | None = None, rows: int = ROWS) -> Picture:
    """A picture of what `read_graph` returned, folded until it is at most `rows` deep."""
    if not isinstance(caption, str | None):
        raise TypeError(f"caption should be a string, not a {type(caption).__name__}.")
    view = fold(graph, rows)
    notice = ""
    if len(view.nodes) < len(graph.nodes):
        notice = f"Folded to fit: {len(view.nodes)} boxes stand for {_size(graph)}."
    description = " ".join(filter(None, [_describe(graph), caption]))
    svg = render(view, caption=caption or "", notice=notice, description=description)
    return Picture(svg, description)


def draw_faults(graph: Graph, *, caption: str | None = None) -> Picture:
    """A small picture: the faults and their neighbours in full, and the rest folded away."""
    return draw_graph(graph, caption=caption, rows=FAULT_ROWS)


def _size(graph: Graph) -> str:
    operations, leaves = graph.count(Kind.OPERATION), graph.count(Kind.TRAINABLE)
    return (
        f"{operations:,} operation{'' if operations == 1 else 's'} "
        f"and {leaves:,} trainable {'leaf' if leaves == 1 else 'leaves'}"
    )


def _describe(graph: Graph) -> str:
    """The picture's findings in words, for a terminal or a screen reader."""
    states = [saved.state for node in graph.nodes for saved in node.saved]
    counts = {
        "Saved tensors overwritten": states.count(State.OVERWRITTEN),
        "Saved tensors freed": states.count(State.FREED),
        "Tensors not reached": sum(node.kind is not Kind.FROZEN for node in graph.unreached),
    }
    findings = (f" {what}: {count:,}." for what, count in counts.items() if count)
    return f"A backward graph of {_size(graph)}.{''.join(findings)}"
