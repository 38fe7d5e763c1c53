"""The Python numbers that a call of a model changes."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterable

import numpy as np
import torch

from exporter.isolation.snapshot import Assignment, Snapshot

_LIBRARIES = ("exporter", "numpy", "random", "secrets", "torch")


class Variables:
    """The closures, globals and class attributes that a model's code names. They are watched, and never restored."""

    def __init__(self, model: Callable[..., object], modules: torch.nn.Module) -> None:
        kinds = dict.fromkeys(map(type, (model, *modules.modules())))
        self._classes = [kind for kind in kinds if not is_library(kind.__module__)]
        functions = [model, *(getattr(kind, name, None) for kind in self._classes for name in ("forward", "__call__"))]
        routines = [member for member in functions if inspect.isfunction(member) or inspect.ismethod(member)]
        self._functions = list(map(inspect.unwrap, routines))
        self._before = self._values()
        self._snapshot = Snapshot(self._before)

    def changed_numbers(self) -> list[str]:
        rebound = (Assignment(name, self._before.get(name), value) for name, value in self._values().items())
        return changed_numbers([*rebound, *self._snapshot.assignments()])

    def drew(self) -> bool:
        return self._snapshot.drew()

    def _values(self) -> dict[str, object]:
        values = {f"{kind.__name__}.{name}": value for kind in self._classes for name, value in vars(kind).items()}
        for function in self._functions:
            if not is_library(getattr(function, "__module__", None) or ""):
                with contextlib.suppress(TypeError, ValueError):  # a builtin, or a cell that is still empty
                    variables = inspect.getclosurevars(function)
                    values |= {**variables.globals, **variables.nonlocals}
        return {name: value for name, value in values.items() if not isinstance(value, torch.nn.Module)}


def changed_numbers(assignments: Iterable[Assignment]) -> list[str]:
    """Each as "'steps' from 0 to 1"."""
    numbers = (entry for entry in assignments if all(isinstance(side, int | float | np.number) for side in entry[1:]))
    return [f"{name!r} from {before} to {after}" for name, before, after in numbers if str(before) != str(after)]


def is_library(module: str) -> bool:
    return module.partition(".")[0] in (*_LIBRARIES, *sys.stdlib_module_names) and module != "__main__"
