"""Run the user's model in eager PyTorch, and name its results as the file does."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from exporter.capture.capturing import ONE_AT_A_TIME
from exporter.capture.flat_model import modules_of
from exporter.errors import InvalidInputError
from exporter.interface import UPDATED, Interface
from exporter.pytree import Path, PyTree
from exporter.randomness import private_randomness
from exporter.silence import warnings_ignored
from exporter.snapshot import Snapshot
from exporter.validation.comparison import identical
from exporter.validation.inputs import Inputs, plain
from exporter.validation.isolation import plain_eager
from exporter.validation.mutation_tracker import Arithmetic, MutationTracker, as_written

Key = tuple[int, str]  # the call, counted from 1, and the name of an output of the file

_RESULTS = (torch.Tensor, int, float, complex)
_NUMBERS = {float: torch.float64, complex: torch.complex128}


@dataclasses.dataclass
class Outcome:
    """The results of one call, or of two in a row if the first changed the model."""

    values: dict[Key, torch.Tensor] = dataclasses.field(default_factory=dict)
    random: set[Key] = dataclasses.field(default_factory=set)
    numbers: set[Key] = dataclasses.field(default_factory=set)  # Python numbers, which have no width of their own
    calls: int = 0
    saw_uninitialised: bool = False
    largest_result: int = 1

    def add(self, name: str, value: Any, is_random: bool) -> None:
        key = (self.calls, name)
        if is_random:
            self.random.add(key)
        if not isinstance(value, torch.Tensor):
            self.numbers.add(key)
            value = torch.tensor(value, dtype=_NUMBERS.get(type(value)), device="cpu")
        self.values[key] = plain(value)


class Eager:
    def __init__(self, model: Callable[..., Any], interface: Interface) -> None:
        self.model, self.interface = model, interface
        self._modules = modules_of(model)

    def run(self, inputs: Inputs, arithmetic: Arithmetic = as_written, *, seed: int = 0, filler: int = 0) -> Outcome:
        """Raises what the model raises. Either way the model, the inputs and the random state end as they began."""
        outcome, tracker = Outcome(), MutationTracker(arithmetic, filler)
        with ONE_AT_A_TIME, private_randomness(), plain_eager(), warnings_ignored():
            snapshot = Snapshot(self._modules, self.model, *inputs.leaves.values())
            try:
                self._call(inputs, tracker, outcome)
                if self.interface.state or tracker.wrote_state or snapshot.changed():
                    self._call(inputs, tracker, outcome)
            finally:
                tracker.undo()
                snapshot.restore()
        outcome.saw_uninitialised, outcome.largest_result = tracker.saw_uninitialised, tracker.largest_result
        return outcome

    def run_example(self, example: Inputs) -> Outcome:
        try:
            return self.run(example)
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            raise InvalidInputError(f"the model does not run on these arguments in eager PyTorch: {cause}") from error

    def _call(self, inputs: Inputs, tracker: MutationTracker, outcome: Outcome) -> None:
        outcome.calls += 1
        own = inputs.copy()
        args, kwargs = own.arguments()
        tracker.adopt([*own.leaves.values(), *(leaf for _, leaf in PyTree.of((args, kwargs)).leaves())])
        with tracker:
            returned = self.model(*args, **kwargs)
        results = self._named({path: leaf for path, leaf in PyTree.of(returned).leaves() if isinstance(leaf, _RESULTS)})
        for (name, before), after in zip(inputs.tensors.items(), own.tensors.values(), strict=True):
            if name in self.interface.mutated_inputs or not identical(plain(before), plain(after)):
                results[name + UPDATED] = after
        for port in self.interface.state:
            buffer = functools.reduce(_member, port.name.split("."), self._modules)
            if isinstance(buffer, torch.Tensor):  # one that the model does not name shows in the second call alone
                results[port.name + UPDATED] = buffer
        for name, value in results.items():
            outcome.add(name, value, tracker.is_random(value))

    def _named(self, results: dict[Path, Any]) -> dict[str, Any]:
        """In order; but another exporter's file may have picked its outputs by key from a dict."""
        names = [port.name for port in self.interface.outputs]
        by_key = {".".join(map(str, path)): leaf for path, leaf in results.items()}
        if self.interface.results is None and by_key.keys() >= set(names) and not any(map(str.isdigit, names)):
            return {name: by_key[name] for name in names}
        names += [f"result {place}" for place in range(len(names), len(results))]
        return dict(zip(names, results.values(), strict=False))


def _member(owner: Any, name: str) -> Any:
    if isinstance(owner, list | dict):
        members = owner.items() if isinstance(owner, dict) else enumerate(owner)
        return next((member for key, member in members if str(key) == name), None)
    return getattr(owner, name, None)
