"""Record each backward pass, at the door of the autograd engine."""

from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from gradclinic.diagnosis.recording.cuts import How
from gradclinic.diagnosis.recording.graphs import Backward, Walk
from gradclinic.diagnosis.recording.operations import tensors_in
from gradclinic.diagnosis.recording.record import EARLIER, Failure, Record, is_due

_PASSES_A_LABEL = 4


class BackwardPass:
    """The arguments are the engine's."""

    def __init__(self, record: Record, frame: FrameType, args: Any, kwargs: Any) -> None:
        self._record = record
        self._outputs, _, keeps_graph, creates_graph, self._inputs = args[:5]
        # Reentrant checkpointing runs a pass of its own inside the user's.
        self._outer = record.running_backward
        site = self._outer.site if self._outer else record.sites.at(frame, "backward")
        accumulates = bool(kwargs.get("accumulate_grad"))
        if record.shared.regions:
            record.shared.start_era()
        tick = record.clock.tick()
        self._backward = Backward(site, tick, bool(keeps_graph), bool(creates_graph), accumulates)

    def begin(self) -> None:
        record, backward = self._record, self._backward
        record.running_backward = backward
        if self._outer is None:
            record.clock.era += 1
            record.clock.last_backward = backward.tick
            backward.site.count += 1
            record.module_calls.start_era()
            if backward.accumulates:
                record.leaves.before_backward(backward.site)
        if record.wants_walk or record.shared.was_written or is_due(backward.site.count):
            record.wants_walk = record.shared.was_written = False
            with self._walk() as walk:
                self._look_into(walk)

    def end(self, gradients: Any) -> None:
        record, backward = self._record, self._backward
        if self._outer is not None:
            return
        record.backwards[backward.site] = backward
        record.cuts.escaped.clear()
        if not (backward.accumulates or backward.creates_graph):
            cut = record.cuts.cut(How.FIRST_ORDER, backward.site.place)
            trail = record.cuts.through(cut, ())
            for gradient in tensors_in([gradients]):
                record.cuts.trails.put(gradient, trail)

    def fail(self, error: Exception) -> None:
        backward = self._backward
        roots, wanted = tensors_in([self._outputs]), tensors_in([self._inputs])
        with self._walk() as walk:
            failure = Failure(str(error), backward.site, roots, None, backward, walk, wanted)
            self._record.listener.on_failure(failure)

    def leave(self) -> None:
        self._record.running_backward = self._outer

    def _look_into(self, walk: Walk) -> None:
        record, backward = self._record, self._backward
        wanted = tensors_in([self._inputs])
        for tensor in wanted:
            if tensor.is_leaf and not backward.accumulates:
                record.leaves.of(tensor).is_inspected = True
        if backward.accumulates:
            for tensor in wanted or walk.leaves():
                leaf = record.leaves.of(tensor)
                leaf.reached += 1
                if leaf.replaces:
                    leaf.replaces.heir_gets_gradients = True
        is_unknown = any(root.label is None and root.leaf is None for root in walk.roots)
        if (
            is_unknown
            and self._outer is None
            and not record.unseen
            and not record.clock.last_forward
        ):
            record.unseen[EARLIER] = None
        record.cuts.arrive(walk, backward.site)
        record.listener.on_backward(backward, walk)
        for step in walk.run:
            if step.is_labelled and (label := step.label):
                if label.passes and label.passes[-1][0] is backward:
                    continue
                users = (user.label for user in step.users if user.label not in (None, label))
                came_from = next((user.site for user in users if user), None)
                label.passes = (*label.passes[: _PASSES_A_LABEL - 1], (backward, came_from))

    def _walk(self) -> Walk:
        return Walk(_nodes(self._outputs), self._record.key, _nodes(self._inputs))


def _nodes(ends: Any) -> Iterator[Any]:
    for end in ends:
        if isinstance(end, GradientEdge):
            yield end.node
        elif end.grad_fn is not None:
            yield end.grad_fn
        elif end.requires_grad and not torch.is_inference_mode_enabled():
            yield get_gradient_edge(end).node
