"""Which of the user's lines made each value that a call returns."""

import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from gradclinic.diagnosis.findings import Place
from gradclinic.diagnosis.parallel import torch_internals
from gradclinic.diagnosis.parallel.line_tracer import NOTHING
from gradclinic.diagnosis.parallel.values import parts


class Origins:
    """Give `after_line` to a LineTracer. A value belongs to the first line that shows it."""

    def __init__(self, given: Any = ()) -> None:
        self._seen: dict[int, tuple[Callable[[], Any], Place | None]] = {}
        self.shapes: list[tuple[Place, tuple[int, ...]]] = []
        self.returned_at: Place | None = None
        self._note(given, None)

    def after_line(self, frame: FrameType, place: Place, next_line: int, returned: Any) -> None:
        if frame.f_code.co_name != "<module>":
            for value in list(frame.f_locals.values()):
                self._note(value, place)
        if returned is not NOTHING:
            self._note(returned, place)
            self.returned_at = place

    def of(self, value: Any) -> Place | None:
        recall, place = self._seen.get(id(value), (None, None))
        return place if recall and recall() is value else None

    def _note(self, value: Any, place: Place | None) -> None:
        for part in [value, *(part for _, part in parts(value, depth=2))]:
            if (known := self._seen.get(id(part))) and known[0]() is part:
                continue
            try:
                self._seen[id(part)] = weakref.ref(part), place
            except TypeError:
                self._seen[id(part)] = (lambda part=part: part), place  # type: ignore[misc]
            if place and isinstance(part, torch.Tensor) and not part.is_nested:
                with torch_internals.unseen():
                    self.shapes.append((place, tuple(part.shape)))
