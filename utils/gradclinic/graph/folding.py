"""Shrink a large graph to a screenful, by module and by repetition, keeping its faults in view.

The operations are put in one line, each after its inputs. A fold is always a stretch of that
line, so folding can never make a cycle.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from gradclinic.graph.repeats import find_repeats
from gradclinic.graph.structure import Graph, Kind, Node, State

ROWS = 16
MOST_BOXES = 44
MOST_IN_A_ROW = 6
MOST_PINNED = 3

Path = tuple[str, ...]


@dataclass(frozen=True)
class _Stretch:
    operations: tuple[int, ...]
    module: str = ""
    note: str = ""
    pinned: bool = False


def fold(graph: Graph, rows: int = ROWS) -> Graph:
    """The most detailed view of `graph` that is at most `rows` deep. A small graph is kept."""
    if _fits(graph, rows):
        return graph
    modules = _modules(graph)
    line = _line(graph)
    deepest = max(map(len, modules.values()), default=0)
    shortest = line
    for depth in (0, *range(deepest, 0, -1)):
        grouped = _by_module(line, modules, depth) if depth else line
        for stretches in (grouped, _by_repetition(graph, grouped, modules)):
            if len(stretches) <= MOST_BOXES and _fits(view := _view(graph, stretches), rows):
                return view
            shortest = min(shortest, stretches, key=len)
    count = min(len(shortest), rows)
    while not _fits(view := _view(graph, _squeeze(shortest, count)), rows) and count > 1:
        count -= 1
    return view


def _depths(graph: Graph) -> list[int]:
    depths: list[int] = []
    for node in graph.nodes:
        depths.append(1 + max((depths[source] for source in node.inputs), default=0))
    return depths


def _fits(graph: Graph, rows: int) -> bool:
    if len(graph.nodes) > MOST_BOXES:
        return False
    # The layout puts a node just above its first user, so rows count from the bottom.
    heights = [0] * len(graph.nodes)
    for position in reversed(range(len(heights))):
        for source in graph.nodes[position].inputs:
            heights[source] = max(heights[source], heights[position] + 1)
    return max(heights) < rows and max(map(heights.count, heights)) <= MOST_IN_A_ROW


def _line(graph: Graph) -> list[_Stretch]:
    """The operations, trunk first, so that a side branch stands just before its user."""
    depths = _depths(graph)
    used = {source for node in graph.nodes for source in node.inputs}
    stack = [(end, False) for end in reversed(range(len(depths))) if end not in used]
    order, seen = [], set()
    while stack:
        position, ready = stack.pop()
        node = graph.nodes[position]
        if ready and node.kind is Kind.OPERATION:
            order.append(position)
        elif position not in seen:
            seen.add(position)
            stack.append((position, True))
            sources = sorted(reversed(node.inputs), key=depths.__getitem__)
            stack.extend((source, False) for source in sources)
    pinned = _pinned(graph, order)
    return [_Stretch((position,), pinned=position in pinned) for position in order]


def _pinned(graph: Graph, order: list[int]) -> set[int]:
    """The operations that stay out of folds: first, the faults that backward would meet first."""
    nodes = graph.nodes
    backwards = order[::-1]
    faults = [at for at in backwards if nodes[at].is_faulty]
    freed = [at for at in backwards if nodes[at].has(State.FREED)]
    named = [at for at in backwards if nodes[at].name]
    pinned = set((faults + freed[:1] + named)[:MOST_PINNED])
    if faults:
        # What wrote over a saved result is, as a rule, the next operation to use it.
        pinned.update([at for at in order if faults[0] in nodes[at].inputs][:1])
    return pinned | set(order[-1:])


def _modules(graph: Graph) -> dict[int, Path]:
    """The module of each operation that uses a parameter, by the parameter's dotted name."""
    modules: dict[int, Path] = {}
    of_parameter: dict[int, Path] = {}
    for position, node in enumerate(graph.nodes):
        if node.kind in (Kind.TRAINABLE, Kind.FROZEN) and "." in node.name:
            of_parameter[position] = tuple(node.name.split(".")[:-1])
        elif node.kind is Kind.OPERATION:
            paths = {of_parameter[source] for source in node.inputs if source in of_parameter}
            if len(paths) == 1:
                modules[position] = paths.pop()
                if len(node.inputs) == 1 and node.operation == "TBackward0":
                    of_parameter[position] = modules[position]
    return modules


def _by_module(line: list[_Stretch], modules: dict[int, Path], depth: int) -> list[_Stretch]:
    """Join the operations from a module's first use of a parameter to its last."""
    stretches: list[_Stretch] = []
    between: list[_Stretch] = []
    for single in line:
        module = ".".join(modules.get(single.operations[0], ())[:depth])
        if not module and not single.pinned:
            between.append(single)
            continue
        if not single.pinned and stretches and stretches[-1].module == module:
            stretches[-1] = replace(_join([stretches[-1], *between, single]), module=module)
        else:
            stretches += [_join(between)] if len(between) > 2 else between
            stretches.append(single if single.pinned else replace(single, module=module))
        between = []
    return stretches + between


def _by_repetition(graph: Graph, line: list[_Stretch], modules: dict[int, Path]) -> list[_Stretch]:
    """Keep the first round of each loop, and join its other rounds."""

    def signature(stretch: _Stretch) -> object:
        if stretch.pinned:
            return stretch
        operations = tuple(graph.nodes[at].operation for at in stretch.operations)
        return operations, re.sub(r"\d+", "", stretch.module)

    while repeats := find_repeats([signature(stretch) for stretch in line]):
        line = list(line)
        for start, period, rounds in sorted(repeats, reverse=True):
            first = _join(line[start : start + period])
            rest = _join(line[start + period : start + period * rounds])
            size = len(first.operations)
            above = "the operation" if size == 1 else f"the {size:,} operations"
            note = f"{rounds - 1:,} more of {above} above"
            joined = replace(rest, module=_module_range(rest, modules), note=note)
            line[start + period : start + period * rounds] = [joined]
    return line


def _module_range(stretch: _Stretch, modules: dict[int, Path]) -> str:
    paths = [modules[at] for at in stretch.operations if at in modules]
    if not paths:
        return ""
    first, last = paths[0], paths[-1]
    shared = next((i for i, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), None)
    if shared is None:
        return ".".join(min(first, last, key=len))
    return f"{'.'.join(first[: shared + 1])} … {'.'.join(last[: shared + 1])}"


def _squeeze(line: list[_Stretch], count: int) -> list[_Stretch]:
    """The last resort: join neighbours, whatever they are, until about `count` are left."""
    pinned = sum(stretch.pinned for stretch in line)
    size = -(-(len(line) - pinned) // max(count - pinned, 1))
    groups: list[list[_Stretch]] = []
    for stretch in line:
        if not groups or stretch.pinned or groups[-1][0].pinned or len(groups[-1]) >= size:
            groups.append([])
        groups[-1].append(stretch)
    return [group[0] if len(group) == 1 else _join(group) for group in groups]


def _join(stretches: Sequence[_Stretch]) -> _Stretch:
    modules = [stretch.module for stretch in stretches if stretch.module]
    ends = [modules[0].split(" … ")[0], modules[-1].split(" … ")[-1]] if modules else []
    operations = tuple(at for stretch in stretches for at in stretch.operations)
    return _Stretch(operations, " … ".join(dict.fromkeys(ends)))


def _view(graph: Graph, stretches: list[_Stretch]) -> Graph:
    """The graph with one node for each stretch."""
    home = {at: index for index, stretch in enumerate(stretches) for at in stretch.operations}
    users: dict[int, set[int]] = defaultdict(set)
    for position, index in home.items():
        for source in graph.nodes[position].inputs:
            users[source].add(index)

    # A leaf that only folds use goes inside the first of them, unless folds are all that we have.
    inside: dict[int, list[Node]] = defaultdict(list)
    leaves, results = [], []
    for position, node in enumerate(graph.nodes):
        if node.kind is Kind.RESULT:
            results.append(position)
        elif position not in home:
            only_folds = all(len(stretches[at].operations) > 1 for at in users[position])
            is_input = node.name and "." not in node.name and 0 in users[position]
            if users[position] and only_folds and not is_input and not node.fault:
                inside[min(users[position])].append(node)
            else:
                leaves.append(position)

    nodes: list[Node] = []
    moved: dict[int, int] = {}

    def place(node: Node, members: Sequence[int]) -> None:
        sources = [moved[s] for at in members for s in graph.nodes[at].inputs if s in moved]
        inputs = tuple(sorted(set(sources), key=sources.index))
        moved.update(dict.fromkeys(members, len(nodes)))
        nodes.append(replace(node, inputs=inputs))

    for members in _bundles(graph, leaves, {at: frozenset(users[at]) for at in leaves}):
        place(_bundle(graph, members), members)
    for index, stretch in enumerate(stretches):
        place(_fold_node(graph, stretch, inside[index]), stretch.operations)
    for members in _bundles(graph, results, dict.fromkeys(results, frozenset())):
        place(_bundle(graph, members), members)
    return Graph(tuple(nodes), graph.unreached)


def _bundles(
    graph: Graph, tensors: list[int], users: dict[int, frozenset[int]]
) -> Iterator[list[int]]:
    """Tensors of one kind with the same users go in one box, when they are many."""
    alike: dict[object, list[int]] = defaultdict(list)
    for position in tensors:
        node = graph.nodes[position]
        alike[node.kind, node.note, node.fault, users[position]].append(position)
    for members in alike.values():
        yield from [members] if len(members) > 3 else ([member] for member in members)


def _bundle(graph: Graph, members: list[int]) -> Node:
    first = graph.nodes[members[0]]
    if len(members) == 1:
        return first
    name = (
        f"{first.name} and {len(members) - 1:,} more" if first.name else f"{len(members):,} tensors"
    )
    return replace(first, name=name, shapes=())


def _fold_node(graph: Graph, stretch: _Stretch, leaves: list[Node]) -> Node:
    members = [graph.nodes[at] for at in stretch.operations]
    if len(members) == 1:
        return members[0]
    kinds = list(dict.fromkeys(re.sub(r"Backward\d*$", "", node.operation) for node in members))
    contents = ", ".join(kinds[:3]) + (", …" if len(kinds) > 3 else "")
    counts = [(sum(leaf.kind is kind for leaf in leaves), kind) for kind in Kind]
    held = ", ".join(f"{count:,} {kind}" for count, kind in counts if count)
    return Node(
        Kind.FOLD,
        name=stretch.module,
        operation=f"{len(members):,} operations",
        shapes=members[-1].shapes,
        saved=tuple(saved for node in members for saved in node.saved),
        note="; ".join(filter(None, [stretch.note or contents, held])),
        fault=next((node.fault for node in members if node.fault), ""),
    )
