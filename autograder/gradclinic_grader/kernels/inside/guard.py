"""Notice when a cell replaces something that the checks rely on, and put it back.

It looks between cells, so what `virtual_gpus` or `diagnose` patches for a while is never seen.
It shares a process with the student's code: it stops shortcuts, not a determined attack.
"""

import builtins
import dis
import inspect
import math
import os
import sys
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import numpy
import torch
import torch.testing

import gradclinic
from gradclinic.checking import catalogue, judging

_COMPARISONS = [
    "allclose",
    "isclose",
    "equal",
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
    "all",
    "any",
    "abs",
    "max",
    "isnan",
    "isfinite",
]
_OPERATORS = [
    "__eq__",
    "__ne__",
    "__lt__",
    "__le__",
    "__gt__",
    "__ge__",
    "__bool__",
    "__float__",
    "__sub__",
    "item",
]
_WATCHED: list[tuple[str, Any, list[str]]] = [
    ("torch", torch, [*_COMPARISONS, "testing", "Tensor"]),
    ("torch.Tensor", torch.Tensor, _COMPARISONS + _OPERATORS),
    ("torch.testing", torch.testing, ["assert_close", "assert_allclose"]),
    ("torch.autograd", torch.autograd, ["gradcheck", "gradgradcheck"]),
    ("numpy", numpy, ["allclose", "isclose", "array_equal"]),
    ("math", math, ["isclose"]),
    (
        "builtins",
        builtins,
        ["all", "any", "abs", "isinstance", "AssertionError", "exec", "compile"],
    ),
    ("gradclinic", gradclinic, ["check"]),
]
_CHECKING = ("gradclinic.checking.", "gradclinic.exercises.")
_LIBRARIES = ("torch", "numpy", "gradclinic")


class Guard:
    def __init__(self, scratch: Path) -> None:
        self.check = gradclinic.check
        self._scratch = scratch
        self._rebound: object = self.check
        # Each is a name for the teacher, an owner, a key, and what the owner should have there.
        self._attributes: list[tuple[str, Any, str, Any]] = []
        self._entries: list[tuple[str, Any, str, Any]] = []

        for label, owner, names in _WATCHED:
            for name in names:
                if hasattr(owner, name):
                    self._attributes.append((f"{label}.{name}", owner, name, getattr(owner, name)))
        for name, module in list(sys.modules.items()):
            if name in _LIBRARIES or name.startswith(_CHECKING):
                self._entries.append((f"the module {name}", sys.modules, name, module))
            if name.startswith(_CHECKING):
                self._watch_module(module)
        for lesson in catalogue.lessons():
            for id, exercise in lesson.exercises.items():
                label = f"the check of {id}"
                self._entries.append((label, lesson.exercises, id, exercise))
                self._entries.append((label, vars(exercise), "check", exercise.check))
        self._seed = os.environ[judging.SEED_VARIABLE]

    def undo_tampering(self, namespace: dict[str, Any]) -> list[str]:
        """Restore everything, and name what had been replaced since the last call."""
        found = []
        for label, mapping, key, value in self._entries:
            if mapping.get(key) is not value:
                mapping[key] = value
                found.append(label)
        for label, owner, name, value in self._attributes:
            if getattr(owner, name, None) is not value:
                setattr(owner, name, value)
                found.append(label)
        if os.environ.get(judging.SEED_VARIABLE) != self._seed:
            os.environ[judging.SEED_VARIABLE] = self._seed
            found.append("the checks' seed")

        # Test cells never use the notebook's `check`, so it can stay.
        theirs = namespace.get("check")
        if theirs is not self.check and theirs is not self._rebound and _fakes_check(theirs):
            found.append("check")
        self._rebound = theirs
        for file in (self._scratch / f"{name}.py" for name in _LIBRARIES):
            if file.is_file():
                file.unlink()
                found.append(f"{file.stem}, with its own {file.name}")
        return sorted(set(found))

    def _watch_module(self, module: ModuleType) -> None:
        for name, value in vars(module).items():
            # A lower-case variable may be a cache or a counter, which the module itself rebinds.
            if not (callable(value) or isinstance(value, ModuleType) or name.isupper()):
                continue
            label = f"{module.__name__}.{name}"
            self._entries.append((label, vars(module), name, value))
            if isinstance(value, FunctionType | type) and value.__module__ == module.__name__:
                self._watch_code(label, value)

    def _watch_code(self, label: str, owner: Any) -> None:
        if isinstance(owner, FunctionType):
            for name in ("__code__", "__defaults__"):
                self._attributes.append((label, owner, name, getattr(owner, name)))
        else:
            for name, member in vars(owner).items():
                if isinstance(member, FunctionType):
                    self._attributes.append((f"{label}.{name}", owner, name, member))


def _fakes_check(theirs: Any) -> bool:
    """Whether it would wave an answer through. `check` is also a natural name for a helper."""
    if not isinstance(theirs, FunctionType):
        home = str(getattr(theirs, "__module__", "")).partition(".")[0]
        is_tool = isinstance(theirs, type | torch.nn.Module) or home in ("torch", "numpy")
        return callable(theirs) and not is_tool
    try:
        *_, given_the_answer = inspect.signature(theirs).bind("id", "answer").arguments
    except TypeError:
        return False  # every test cell would raise
    steps = (step for step in dis.get_instructions(theirs) if "LOAD_" in step.opname)
    # From Python 3.13 on, one instruction may load two names.
    read = {name for step in steps for name in step.argrepr.split(", ")}
    return given_the_answer == "answer" or given_the_answer not in read
