"""Replace attributes of torch, and put them back exactly."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

_ABSENT = object()


class Patch:
    """While on, a call of `owner.name(...)` becomes `around(original, ...)`."""

    def __init__(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        self._owner, self._name, self._around = owner, name, around
        self._on = False
        self._before: Any = _ABSENT
        self._ours: Any = None

    def turn_on(self) -> None:
        self._on = True
        if self._ours is not None:
            return
        self._before = vars(self._owner).get(self._name, _ABSENT)
        found = self._before
        if found is _ABSENT:
            found = inspect.getattr_static(self._owner, self._name)
        is_wrapped = isinstance(found, classmethod | staticmethod)
        original = found.__func__ if is_wrapped else found

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            # A program may keep this function, as in `relu = MyRelu.apply`, after we are gone.
            if self._on:
                return self._around(original, *args, **kwargs)
            return original(*args, **kwargs)

        if inspect.ismodule(self._owner):  # so that pickle finds it, as in a worker's transform
            patched.__module__, patched.__qualname__ = self._owner.__name__, self._name
        self._ours = type(found)(patched) if is_wrapped else patched
        setattr(self._owner, self._name, self._ours)

    def turn_off(self) -> None:
        self._on = False
        # If someone has since wrapped our function, restoring would undo their work too.
        if self._ours is None or vars(self._owner).get(self._name) is not self._ours:
            return
        if self._before is _ABSENT:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._before)
        self._ours = None
