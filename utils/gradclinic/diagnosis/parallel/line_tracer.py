"""Follow the user's own lines for a short while, as a debugger does."""

import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, Self

from gradclinic.diagnosis.findings import Place
from gradclinic.diagnosis.parallel import torch_internals
from gradclinic.diagnosis.user_code import is_user_frame

NOTHING: Any = object()

OnLine = Callable[[FrameType, Place, int, Any], None]
"""Called after a line, with its frame, its place, the next line (or 0), and what it returned."""


class LineTracer:
    """Traces the current thread for at most `budget` lines. It gives way to a real debugger."""

    def __init__(
        self, on_line: OnLine, budget: int, on_call: Callable[[FrameType], None] | None = None
    ) -> None:
        self._on_line, self._on_call, self._budget = on_line, on_call, budget
        self.running = False

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def start(self, *, callers_too: bool = False) -> None:
        present = sys.gettrace()
        if present is not None and not isinstance(getattr(present, "__self__", None), LineTracer):
            return
        self.running = True
        sys.settrace(self._called)
        if callers_too:
            for frame in filter(is_user_frame, torch_internals.callers(sys._getframe())):
                frame.f_trace = self._follow(frame.f_lineno)

    def stop(self) -> None:
        self.running = False
        if sys.gettrace() == self._called:
            sys.settrace(None)

    def _called(self, frame: FrameType, event: str, argument: Any) -> Any:
        if not self.running or torch_internals.starts_compiled_code(frame):
            self.stop()
        elif is_user_frame(frame) and not _is_generated(frame):
            # A generator is called again each time that it resumes, in the middle of a line.
            return self._follow(
                frame.f_lineno if frame.f_code.co_flags & inspect.CO_GENERATOR else 0
            )
        elif self._on_call:
            self._safely(self._on_call, frame)
        return None

    def _follow(self, line: int) -> Any:
        def step(frame: FrameType, event: str, argument: Any) -> Any:
            nonlocal line
            if self.running and event != "exception":
                done, line = line, frame.f_lineno if event == "line" else 0
                if done:
                    returned = argument if event == "return" else NOTHING
                    place = Place(frame.f_code.co_filename, done)
                    self._safely(self._on_line, frame, place, line, returned)
                self._budget -= 1
                if self._budget <= 0:
                    self.stop()

        return step

    def _safely(self, function: Callable[..., None], *arguments: Any) -> None:
        try:
            function(*arguments)
        except Exception:  # it would be raised in the user's line; findings are only less exact
            self.stop()


def _is_generated(frame: FrameType) -> bool:
    """The methods of a namedtuple or a dataclass have no lines that anyone could edit."""
    code = frame.f_code
    return code.co_filename == "<string>" and code.co_name.startswith(("__", "<lambda>"))
