"""What a rule about one process's autograd is."""

from collections.abc import Iterable
from typing import Any, ClassVar

from gradclinic.diagnosis.findings import Finding, Place, Related
from gradclinic.diagnosis.recording.graphs import Backward, Step, Walk, upstream
from gradclinic.diagnosis.recording.leaves import Holder, Leaf
from gradclinic.diagnosis.recording.record import Failure, Record
from gradclinic.diagnosis.recording.sites import Site
from gradclinic.graph import read_graph
from gradclinic.graph.structure import Graph

_LARGEST_PICTURE = 3000


class Rule:
    """Override what you need. Keep no tensor and no node: only labels, sites and plain data."""

    rank: ClassVar[int] = 50
    """Among findings that do not explain the program's error, a lower rank comes first."""

    def __init__(self, record: Record) -> None:
        self.record = record

    def explain(self, failure: Failure) -> Finding | None:
        """The cause of an error, if this rule knows it."""
        return None

    def findings(self) -> Iterable[Finding]:
        """The faults so far that raised no error."""
        return ()

    def doubts(self) -> Iterable[str]:
        """What looked odd, but may well be meant."""
        return ()

    def on_backward(self, backward: Backward, walk: Walk) -> None:
        """See `Listener` for when these four are called."""

    def on_late_write(self, backward: Backward, walk: Walk) -> None:
        pass

    def on_step(self, holder: Holder) -> None:
        pass

    def on_pile(self, site: Site, node: Any) -> None:
        pass


def related(*lines: tuple[Place | Site | None, str]) -> tuple[Related, ...]:
    """Related lines, without those that are unknown."""
    places = ((at.place if isinstance(at, Site) else at, role) for at, role in lines)
    return tuple(Related(place, role) for place, role in places if place is not None)


def names(leaves: Iterable[Leaf]) -> str:
    found = list(dict.fromkeys(sorted(leaf.name for leaf in leaves)))
    if len(found) > 3:
        return f"{', '.join(found[:2])} and {len(found) - 2} more"
    return " and ".join(filter(None, [", ".join(found[:-1]), *found[-1:]]))


def picture(record: Record, step: Step, fault: str) -> Graph | None:
    """The graph up to a step, with that step marked."""
    steps = upstream([step])
    if len(steps) > _LARGEST_PICTURE:
        return None
    leaves = {record.leaves.of(each.leaf): each.leaf for each in steps if each.leaf is not None}
    if not all(leaf.home or leaf.variable for leaf in leaves):
        record.name_leaves()
    known = {leaf.home.name if leaf.home else leaf.variable: t for leaf, t in leaves.items()}
    graph = read_graph(step.node, {name: tensor for name, tensor in known.items() if name})
    return graph.with_fault(len(graph.nodes) - 1, fault)
