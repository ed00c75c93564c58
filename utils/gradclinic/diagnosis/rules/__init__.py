"""The rules about one process's autograd. A file in this folder is a rule; nothing lists them."""

import pkgutil
from functools import cache
from importlib import import_module

from gradclinic.diagnosis.rule import Rule


@cache
def all_rules() -> tuple[type[Rule], ...]:
    found = []
    for entry in pkgutil.iter_modules(__path__):
        module = import_module(f"{__name__}.{entry.name}")
        for value in vars(module).values():
            if isinstance(value, type) and issubclass(value, Rule) and value is not Rule:
                found.append(value)
    return tuple(sorted(found, key=lambda rule: rule.rank))
