"""Replace attributes of torch for a while, and put every one back."""

import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import ClassMethodDescriptorType
from typing import Any

_ABSENT = object()


class UnknownTorch(RuntimeError):
    """This torch is not built the way that the simulation expects."""


class Patches(ExitStack):
    """Each attribute is named by its dotted path. Leaving the `with` block restores them all."""

    def put(self, path: str, value: Any, *, may_be_absent: bool = False) -> None:
        owner, name = _locate(path, may_be_absent)
        # vars() gives a classmethod as it was stored, where getattr would bind it.
        original = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        if original is _ABSENT:
            self.callback(delattr, owner, name)
        else:
            self.callback(setattr, owner, name, original)

    def wrap(self, path: str, wrapper: Callable[..., Any]) -> None:
        """Turn each call of the function at `path` into `wrapper(original, *arguments)`."""
        owner, name = _locate(path)
        stored = inspect.getattr_static(owner, name, None)
        # Function.apply is a classmethod, in Python or in C. It must get the caller's subclass.
        of_class = isinstance(stored, (classmethod, ClassMethodDescriptorType))
        original = getattr(stored, "__func__", stored) if of_class else getattr(owner, name)
        target: Callable[..., Any] = functools.partial(wrapper, original)

        @functools.wraps(original)
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            return target(*args, **kwargs)

        # `from torch.cuda import is_available` keeps the stand-in after the patch is undone.
        def retire() -> None:
            nonlocal target
            target = original

        self.callback(retire)
        self.put(path, classmethod(stand_in) if of_class else stand_in)

    def replace(self, path: str, function: Callable[..., Any]) -> None:
        self.wrap(path, lambda _, *args, **kwargs: function(*args, **kwargs))


def _locate(path: str, may_be_absent: bool = False) -> tuple[Any, str]:
    home, _, name = path.rpartition(".")
    try:
        # In torch.nn.parallel, functions hide the modules that they are named after.
        owner = sys.modules.get(home) or pkgutil.resolve_name(home)
    except (ImportError, AttributeError):
        raise UnknownTorch(f"it has no {home}") from None
    if not (may_be_absent or hasattr(owner, name)):
        raise UnknownTorch(f"it has no {path}")
    return owner, name
