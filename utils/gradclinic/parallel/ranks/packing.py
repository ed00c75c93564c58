"""Turn a cell's function, and what it returns, into bytes that another process can use.

cloudpickle does the work. This adds what it leaves out: source lines, gradients, modules that
only the caller can import, and the identity of the caller's classes.
"""

import importlib
import inspect
import io
import linecache
import marshal
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle


@dataclass(frozen=True)
class Parcel:
    content: bytes
    classes: list[type]
    """The classes that travel by value, in the order in which the ranks will see them."""
    sources: dict[str, list[str]]
    """The lines of each cell that the function's code came from."""
    modules: list[str]
    """The modules that a rank must import."""


def pack_function(fn: Callable[..., Any]) -> Parcel:
    try:
        return _pack(fn)
    except Exception as error:
        name = _name_that_cannot_travel(fn)
        uses = f"it uses `{name}`, which" if name else "something that it uses"
        raise TypeError(
            f"run_ranks cannot send {getattr(fn, '__name__', 'the function')} to the ranks: {uses} "
            f"cannot be copied to another process ({error}). Create that inside the function."
        ) from None


def unpack_function(content: bytes) -> tuple[Callable[[int, int], Any], list[type]]:
    return pickle.loads(content)


def pack_result(value: Any, classes: Sequence[type]) -> bytes:
    buffer = io.BytesIO()
    _ResultPickler(buffer, classes).dump(value)
    return buffer.getvalue()


def unpack_result(content: bytes, classes: Sequence[type]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> type:
            return classes[index]

    return Unpickler(io.BytesIO(content)).load()


def _pack(value: Any) -> Parcel:
    buffer = io.BytesIO()
    pickler = _FunctionPickler(buffer)
    # The list has filled up by the time that the pickler reaches it.
    pickler.dump((value, pickler.classes))
    return Parcel(buffer.getvalue(), pickler.classes, pickler.sources, sorted(pickler.modules))


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            # Recent cloudpickle drops the file's name, and with it every traceback's source.
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, ModuleType) and type(value) is not ModuleType:
            # torch.backends and its kind, which cloudpickle does not take for modules.
            return importlib.import_module, (value.__name__,)
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor):
            if not value.is_leaf:
                # A graph cannot leave its process, and pickle would pass this off as a leaf
                # that requires grad.
                return value.detach().__reduce_ex__(self.proto)
            if value.grad is not None:
                return *value.__reduce_ex__(self.proto), value.grad, None, None, _set_grad
        return super().reducer_override(value)


def _set_grad(tensor: Any, grad: Any) -> None:
    tensor.grad = grad


class _FunctionPickler(_Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.classes: list[type] = []
        self.sources: dict[str, list[str]] = {}
        self.modules: set[str] = set()
        self._importable = cache(_importable)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType) and not os.path.exists(value.co_filename):
            self.sources[value.co_filename] = linecache.getlines(value.co_filename)
        if not isinstance(value, type | FunctionType | ModuleType):
            return super().reducer_override(value)

        name = value.__name__ if isinstance(value, ModuleType) else str(value.__module__)
        if name not in sys.modules or name in cloudpickle.list_registry_pickle_by_value():
            reduced = super().reducer_override(value)
        elif self._importable(name.partition(".")[0]):
            self.modules.add(name)
            reduced = super().reducer_override(value)
        else:
            reduced = self._reduce_by_value(value, sys.modules[name])
        if isinstance(value, type) and reduced is not NotImplemented:
            self.classes.append(value)
        return reduced

    def _reduce_by_value(self, value: Any, module: ModuleType) -> Any:
        cloudpickle.register_pickle_by_value(module)
        try:
            if value is module:
                return self.dispatch_table[ModuleType](module)
            return super().reducer_override(value)
        finally:
            cloudpickle.unregister_pickle_by_value(module)


class _ResultPickler(_Pickler):
    """Names the caller's classes. A copy sent back would overwrite the original's methods."""

    def __init__(self, file: io.BytesIO, classes: Sequence[type]) -> None:
        super().__init__(file)
        self._indices = {id(cls): index for index, cls in enumerate(classes)}

    def persistent_id(self, value: Any) -> int | None:
        return self._indices.get(id(value))


def _importable(package: str) -> bool:
    """Whether a new process would find this very package. Test files often fail that."""
    if package == "__main__":
        return True  # cloudpickle sends its contents by value in any case
    loaded = getattr(sys.modules.get(package), "__file__", None)
    for finder in sys.meta_path:
        if found := finder.find_spec(package, None):
            if loaded and found.has_location and found.origin:
                return os.path.realpath(found.origin) == os.path.realpath(loaded)
            return True
    return False


def _name_that_cannot_travel(fn: Any, seen: tuple[Any, ...] = ()) -> str | None:
    while isinstance(fn, partial):
        fn = fn.func
    if not inspect.isfunction(fn) or fn in seen:
        return None
    try:
        used = inspect.getclosurevars(fn)
    except ValueError:  # an enclosing function has not yet set one of its variables
        return None
    for name, value in {**used.nonlocals, **used.globals}.items():
        if value is fn or any(value is outer for outer in seen):
            continue
        try:
            _pack(value)
        except Exception:
            return _name_that_cannot_travel(value, (*seen, fn)) or name
    return None
