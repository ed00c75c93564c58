"""Backward refuses a saved tensor whose version has moved. Find the write that moved it."""

import re
from dataclasses import replace

from gradclinic.diagnosis.findings import Finding
from gradclinic.diagnosis.overwrites import Overwrite, describe, in_running_order, writes_since
from gradclinic.diagnosis.recording.graphs import Backward, Label, Step, Walk
from gradclinic.diagnosis.recording.record import Failure
from gradclinic.diagnosis.recording.writes import Memory, Route, Write
from gradclinic.diagnosis.rule import Rule, related
from gradclinic.diagnosis.wording.writes import KIND
from gradclinic.graph.torch_internals import saved_slots

_VERSIONS = re.compile(r"modified by an inplace operation.*version (\d+); expected version (\d+)")
_RAISE_NO_VERSION = (Route.NUMPY, Route.NEW_DATA, Route.STATISTICS)


class Overwritten(Rule):
    rank = 10

    def explain(self, failure: Failure) -> Finding | None:
        found = _VERSIONS.search(failure.message)
        walk, backward = failure.walk, failure.backward
        if not found or walk is None or backward is None:
            return None
        now, saved = int(found[1]), int(found[2])
        suspects = self._suspects(walk, failure.message, saved, now)
        for step, label, memory in suspects:
            write = self._write(memory, label, saved) or self._accumulation(memory)
            if write is not None:
                finding = describe(
                    self.record, walk, backward, Overwrite(step, write), is_silent=False
                )
                return _with_accumulation(finding, write, label, self.record.backwards, backward)
        return _writer_unknown(suspects[0][1], backward) if suspects else None

    def _suspects(
        self, walk: Walk, message: str, saved: int, now: int
    ) -> list[tuple[Step, Label, Memory | None]]:
        """The saved tensors that fit torch's complaint, in the order that backward meets them."""
        plain, hidden = [], []
        for step, label in in_running_order(walk):
            for slot in saved_slots(step.node):
                tensor = slot.tensor
                fits = tensor is not None and slot.versions == (saved, now)
                if fits and (tensor.is_nested or f"{list(tensor.shape)}]" in message):
                    plain.append((step, label, self.record.writes.known(tensor)))
            if step.is_labelled and type(step.node).__name__ == "CopySlices":
                hidden += [(step, label, memory) for memory in label.hidden]
        # What a write through a view saved is hidden, but its version still has to fit.
        hidden.sort(key=lambda each: not any(w.version == saved + 1 for w in each[2].writes))
        return plain or hidden

    def _write(self, memory: Memory | None, label: Label, saved: int) -> Write | None:
        if memory is None:
            return None
        # An in-place operation can overwrite what it has itself just saved, as `x *= x` does.
        own = [w for w in memory.writes if w.site is label.site and w.version == saved + 1]
        later = [
            write
            for write in writes_since(self.record, memory, label)
            if write.route not in _RAISE_NO_VERSION
        ]
        exact = [w for w in later if w.version == saved + 1 or w.route is Route.STEP]
        # A write through `.data` has a counter of its own, and so is never the exact one.
        return next(iter(exact or own or later), None)

    def _accumulation(self, memory: Memory | None) -> Write | None:
        """Only backward itself writes to a `.grad` without a call that we see."""
        if memory is None or memory.read_at is None or memory.read_at.operation != "grad":
            return None
        return Write(memory.read_at, 0, Route.ACCUMULATION)


def _with_accumulation(
    finding: Finding | None, write: Write, label: Label, passes: dict, failed: Backward
) -> Finding | None:
    if finding is None or write.route is not Route.ACCUMULATION:
        return finding
    later = (each for each in passes.values() if each.accumulates and each.tick > label.tick)
    writer = next(later, failed)
    saver, *others = finding.related
    lines = (saver, *related((writer.site, "added to that .grad in place")), *others)
    return replace(finding, related=lines)


def _writer_unknown(label: Label, backward: Backward) -> Finding | None:
    if label.site.place is None:
        return None
    return Finding(
        KIND,
        label.site.place,
        "A tensor that was saved for backward here is overwritten, by a write that was not seen.",
        "The write ran out of sight: in compiled code, in another thread or in an extension.",
        "Pass a `clone()` of the tensor here. To find the write, run once without "
        "`torch.compile`, TorchScript or DataParallel.",
        "`detach()` shares the memory, so it does not protect the saved values.",
        "03_inplace_versions",
        related((backward.site, "ran backward")),
    )
