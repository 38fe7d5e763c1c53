"""Run the user's model in eager PyTorch, and name its results as the file does."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Mapping

import numpy as np
import torch

from exporter.capture.names import attributes_of, holds_optimizer, modules_of, trained_outside
from exporter.errors import InvalidInputError
from exporter.interface.metadata import UPDATED, Interface
from exporter.interface.pytree import Path, PyTree
from exporter.isolation import interrupts
from exporter.isolation.code_usage import Home, Usage
from exporter.isolation.holders import GENERATORS
from exporter.isolation.python_state import PythonState
from exporter.isolation.randomness import private_randomness
from exporter.isolation.silence import warnings_ignored
from exporter.isolation.torch_settings import AttentionAsWritten, plain_eager
from exporter.isolation.turns import ONE_AT_A_TIME
from exporter.runtime.devices import OutOfGpuMemoryError, gpu_of
from exporter.validation.eager.draws import Draws, Mode, Noise
from exporter.validation.eager.given_up import as_in_file
from exporter.validation.eager.mutation_tracker import EndlessRun, MutationTracker, Work
from exporter.validation.eager.ops import Arithmetic, as_written
from exporter.validation.eager.python_state import changed_numbers, global_random_state, keep_records
from exporter.validation.inputs.answers import assigned_outputs, item_by_item, result_leaves
from exporter.validation.inputs.call import Inputs, plain
from exporter.validation.tolerance.comparison import identical
from exporter.validation.tolerance.floors import sample_from

Key = tuple[int, str]  # the call, counted from 1, and the name of an output of the file

_RESULTS = (torch.Tensor, int, float, complex, list)
_NUMBERS = {float: torch.float64, complex: torch.complex128}


@dataclasses.dataclass
class Outcome:
    """The results of one call, or of two in a row if the first changed the model."""

    values: dict[Key, torch.Tensor] = dataclasses.field(default_factory=dict)
    random: set[Key] = dataclasses.field(default_factory=set)
    numbers: set[Key] = dataclasses.field(default_factory=set)  # Python numbers, which have no width of their own
    objects: list[str] = dataclasses.field(default_factory=list)  # the types of results that hold data of another kind
    calls: int = 0
    work: Work = dataclasses.field(default_factory=Work)
    draws: list[Noise] = dataclasses.field(default_factory=list)  # PyTorch's, in one call
    any_draw_is_derived: bool = False
    may_have_drawn_in_python: bool = False
    changed_numbers: list[str] = dataclasses.field(default_factory=list)
    saw_uninitialised: bool = False
    saw_attention_layer: bool = False

    def add(self, name: str, value: object, is_random: bool, is_own: bool) -> None:
        key = (self.calls, name)
        if is_random:
            self.random.add(key)
        if isinstance(value, torch.Tensor):
            self.values[key] = plain(value, copy=not is_own)
        elif isinstance(value, np.ndarray):
            self.values[key] = plain(torch.from_numpy(value.copy()))
        else:
            self.numbers.add(key)
            self.values[key] = plain(torch.tensor(value, dtype=_NUMBERS.get(type(value)), device="cpu"))


class Eager:
    def __init__(self, model: Callable[..., object], interface: Interface) -> None:
        self.model, self.interface = model, interface
        self.modules = modules_of(model)
        self.draws: Mode = "free"
        self.calls_twice = False
        self.differentiates = bool(interface.state) and holds_optimizer(attributes_of(self.modules))
        self.most_ops = math.inf
        self._usages: Mapping[Usage, dict[str, object]] = {}  # of the code that has run
        self.sampled: set[str] = set()  # the outputs of which only a sample is compared

    def gpu(self, inputs: Iterable[object]) -> int | None:
        """The one that the model or its inputs are on."""
        return gpu_of(itertools.chain(self.modules.parameters(), self.modules.buffers(), inputs))

    def compared_part(self, name: str, value: torch.Tensor) -> torch.Tensor:
        return sample_from(value) if name in self.sampled else value

    def run(
        self,
        inputs: Inputs,
        arithmetic: Arithmetic = as_written,
        *,
        seed: int = 0,
        filler: int = 0,
        fast_paths: bool = False,
        after: Inputs | None = None,
    ) -> Outcome:
        """Raises what the model raises. Either way the model, the inputs and the random state end as they began.

        `after` are the inputs of a call that comes first.
        """
        tracker = MutationTracker(arithmetic, Draws(self.draws, seed), filler, self.most_ops)
        outcome, attention = Outcome(work=tracker.work), None if fast_paths else AttentionAsWritten()
        with (
            ONE_AT_A_TIME,
            interrupts.deferred(),
            private_randomness(),
            warnings_ignored(),
            plain_eager(self.differentiates),
        ):
            state = PythonState(self.modules, self.model, trained_outside(self.modules), *inputs.leaves.values())
            state.include(self._usages)
            random_state, context = global_random_state(), contextvars.copy_context()
            has_changed = True
            try:
                if after is not None:
                    context.run(self._call, after, tracker, attention, Outcome(), state)
                context.run(self._call, inputs, tracker, attention, outcome, state)
                has_changed = bool(state.changes())
                outcome.changed_numbers = changed_numbers(state) if has_changed else []
                outcome.may_have_drawn_in_python = (
                    any(isinstance(native, GENERATORS) for native in state.moved())
                    or global_random_state() != random_state
                )
                if self.calls_twice or self.interface.state or tracker.wrote_state or has_changed:
                    outcome.values = {key: value.clone() for key, value in outcome.values.items()}
                    context.run(self._call, inputs, tracker, attention, outcome, state)
            except EndlessRun:
                raise RuntimeError("the model does not come to an end on these inputs") from None
            finally:
                tracker.undo()
                if has_changed:
                    keep_records(state)
                state.restore()
                self._usages = state.usages
        outcome.saw_uninitialised = tracker.saw_uninitialised
        outcome.draws, outcome.any_draw_is_derived = tracker.draws.made, tracker.draws.any_derived
        outcome.saw_attention_layer = attention is not None and attention.was_called
        return outcome

    def run_example(self, example: Inputs, what: str = "these arguments") -> Outcome:
        try:
            return self.run(example)
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise OutOfGpuMemoryError("eager PyTorch") from error
            if not self.differentiates and "require grad" in str(error):
                self.differentiates = True
                return self.run_example(example, what)
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            raise InvalidInputError(f"the model does not run on {what} in eager PyTorch: {cause}") from error

    def _call(
        self,
        inputs: Inputs,
        tracker: MutationTracker,
        attention: AttentionAsWritten | None,
        outcome: Outcome,
        state: PythonState,
    ) -> None:
        outcome.calls += 1
        own = inputs if inputs.is_only_read else inputs.copy()
        args, kwargs = own.arguments()
        given = PyTree.of((args, kwargs))
        if own is not inputs:
            tracker.adopt([*own.leaves.values(), *(leaf for _, leaf in given.leaves())])
        tracker.draws.made = []
        # Watching is slow, and the names in one call of a library's model lead to all of that model.
        is_known = self._usages and not any(usage.home is Home.USER for usage in self._usages)
        with tracker, attention or contextlib.nullcontext(), contextlib.nullcontext() if is_known else state.watched():
            returned = self.model(*args, **kwargs)
        leaves = as_in_file(result_leaves(returned, self.interface), self.interface, own.tensors)
        data = self._data_among(leaves)
        outcome.objects = [
            type(leaf).__name__ for path, leaf in leaves.items() if path not in data and _holds_data(leaf)
        ]
        results = item_by_item(self._named(data) | assigned_outputs(given, self.interface))
        for (name, before), after in zip(inputs.tensors.items(), own.tensors.values(), strict=True):
            if name in self.interface.mutated_inputs or not identical(plain(before, False), plain(after, False)):
                results[name + UPDATED] = after
        attributes = attributes_of(self.modules) if self.interface.state else {}
        for port in self.interface.state:
            buffer = attributes.get(port.name)
            if isinstance(buffer, torch.Tensor):  # one that the model does not name shows in the second call alone
                results[port.name + UPDATED] = buffer
        for name, value in results.items():
            part = self.compared_part(name, value) if isinstance(value, torch.Tensor) else value
            outcome.add(name, part, tracker.is_random(value), tracker.owns(value))

    def _data_among(self, leaves: dict[Path, object]) -> dict[Path, object]:
        """The tensors and numbers; NumPy's too, if the file has outputs to spare for them."""
        data: dict[Path, object] = {path: leaf for path, leaf in leaves.items() if isinstance(leaf, _RESULTS)}
        if len(data) >= len(self.interface.outputs):
            return data
        arrays = {path: leaf for path, leaf in leaves.items() if isinstance(leaf, np.ndarray | np.generic)}
        data |= {path: np.asarray(array) for path, array in arrays.items() if array.dtype.kind in "biufc"}
        return {path: data[path] for path in leaves if path in data}

    def _named(self, results: dict[Path, object]) -> dict[str, object]:
        """In order; but another exporter's file may have picked its outputs by key from a dict."""
        names = [port.name for port in self.interface.outputs]
        by_key = {".".join(map(str, path)): leaf for path, leaf in results.items()}
        if self.interface.results is None and by_key.keys() >= set(names) and not any(map(str.isdigit, names)):
            return {name: by_key[name] for name in names}
        names += [f"result {place}" for place in range(len(names), len(results))]
        return dict(zip(names, results.values(), strict=False))


def _holds_data(leaf: object) -> bool:
    slots = [getattr(leaf, name, None) for name in getattr(leaf, "__slots__", ())]
    members = PyTree.of([leaf, slots, dict(getattr(leaf, "__dict__", {}))]).leaves()
    return any(isinstance(member, torch.Tensor | np.ndarray | np.generic) for _, member in members)
