"""Python state that the next call depends on, as state of the file.

The values that change, taken together, go through a few *phases*, each with an outline of its own: an average is None
and then a tensor, and a deque fills up. Each slot of an outline is a tensor of the file's state, and so is the number
of the phase. The file holds the model once for each phase.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch

from exporter.capture.control_flow import lookalikes
from exporter.capture.control_flow.branches import choose
from exporter.capture.control_flow.sequences import as_tensor
from exporter.capture.control_flow.sites import Implied
from exporter.capture.signals import Site
from exporter.capture.state.outlines import Outline, Outliner, Slot, rebuilt
from exporter.capture.state.updates import held_at, line_of, put
from exporter.capture.symbolic import unwrapped
from exporter.capture.tracer import Tracer
from exporter.errors import CaptureError
from exporter.isolation.code_usage import Usage
from exporter.isolation.holders import Undefined
from exporter.isolation.python_state import Change
from exporter.isolation.running_code import unwatched
from exporter.program import expressions as ex
from exporter.program.counters import LARGEST_STEP
from exporter.program.intervals import magnitude
from exporter.program.overflow import MOST_ELEMENTS
from exporter.program.statements import operands_of, variables_in, walk
from exporter.program.symbols import SIZE, bounds
from exporter.program.tensors import TensorType, Variable
from exporter.torch_internals import storage_id, untraced

_MOST_PHASES = 12
_MOST_OPS = 20_000  # over all phases
_COUNTED = -2 * LARGEST_STEP * MOST_ELEMENTS, 2 * LARGEST_STEP * MOST_ELEMENTS  # no file is called so often
_DTYPES: dict[object, Any] = {bool: torch.bool, int: torch.int64, float: torch.float64}
_PHASE = Slot("phase_of_state", int)
_BRANCH = Site("", 0, Implied.PHASE)
REMEDY = "Keep it in a buffer of a fixed shape, or pass it in and return it."


@dataclasses.dataclass
class Carried:
    """What earlier traces found."""

    places: list[Change] = dataclasses.field(default_factory=list)
    phases: list[tuple[Outline, ...]] = dataclasses.field(default_factory=list)
    tensors: dict[Slot, torch.Tensor] = dataclasses.field(default_factory=dict)
    usages: Mapping[Usage, dict[str, object]] = dataclasses.field(default_factory=dict)  # whose names lead to them
    constants: dict[str, object] = dataclasses.field(default_factory=dict)
    large: set[Slot] = dataclasses.field(default_factory=set)  # the ints that start beyond a count's range
    is_harmless: bool = False  # no result depends on what a call leaves


def refuse(tracer: Tracer, name: str, cause: str, remedy: str = REMEDY) -> NoReturn:
    line = line_of(tracer.python, name)
    raise CaptureError("\n".join([cause, *([f"    at {line}"] if line else []), remedy]))


class Carrier:
    """Calls the model in one trace."""

    def __init__(self, tracer: Tracer, carried: Carried) -> None:
        self._tracer, self._carried = tracer, carried
        self._unkept: dict[Variable, str] = {}  # tensors of a dynamic shape, which no state can hold
        self._counts: list[tuple[Slot, ex.Expr]] = []  # the ints, as each phase has read them
        self._leaping: set[Slot] = set()  # those of them that do more than count
        self.read: list[tuple[str, Variable]] = []  # the tensors that the model has got from slots
        self.left: list[list[tuple[str, Variable]]] = []  # and those that each phase leaves for them

    def add(self, changes: Sequence[Change]) -> NoReturn:
        carried, state = self._carried, self._tracer.python
        whole = {id(change.holder) for change in (*changes, *carried.places) if change.key is None}
        every = {(id(change.holder), change.key): change for change in (*changes, *carried.places)}
        if len(every) == len(carried.places):
            self._refuse("it cannot be put back")
        carried.places = [change for change in every.values() if change.key is None or id(change.holder) not in whole]
        carried.usages = state.usages
        self._tracer.plan.graph_breaks.clear()  # paths that left this state in different forms can now be merged
        self._start_over()

    def _start_over(self) -> NoReturn:
        carried = self._carried
        carried.tensors, outliner = {}, Outliner(self._tracer.python, carried.constants)
        carried.phases = [self._outlines(outliner, [change.before for change in carried.places])]
        for slot, value in outliner.leaves.items():
            self._tensor(slot, value)
            if slot.kind is int and abs(value) > MOST_ELEMENTS:
                carried.large.add(slot)
        self._tracer.retrace()

    def call(self, model: Callable[[], object]) -> object:
        self._tracer.python.include(self._carried.usages)
        if _BRANCH in self._tracer.plan.graph_breaks:
            self._refuse(
                f"its first call and its later ones cannot be merged: {self._tracer.plan.graph_breaks[_BRANCH].reason}"
            )
        if self._carried.places:
            return self._in_phases(model, 0, len(self._carried.phases))
        result = model()
        is_forked = not (self._tracer.is_at_top or self._tracer.is_lost or self._carried.is_harmless)
        if is_forked and (switches := list(filter(_is_switch, self._tracer.python.entries()))):
            self.add(switches)  # or they would keep this path from merging with the others
        return result

    def drop_unread(self) -> None:
        """At the end of each path. A later one may turn out to read it."""
        tracer, names = self._tracer, set[str]()
        for change in unwatched(tracer.python.unread):
            names.add(tracer.python.spelling_of(change))
            put(change, change.before)

        def check() -> None:
            if any(not names.isdisjoint(usage.read) for usage in tracer.python.usages):
                self._carried.usages = tracer.python.usages
                tracer.retrace()

        if names and not tracer.is_at_top:
            tracer.final_checks.append(check)

    def variables(self) -> list[Variable]:
        """Those of the state, which this trace may have read."""
        weights = self._tracer.weights
        return [weights.variable(tensor) for tensor in self._carried.tensors.values() if tensor in weights]

    def unkept(self) -> list[Variable | ex.Expr]:
        return [*self._unkept, *ex.symbols_in(size for variable in self._unkept for size in variable.shape)]

    def finish(self) -> None:
        tracer = self._tracer
        operands = [*tracer.body.outputs, *(operand for step in walk(tracer.body) for operand in operands_of(step))]
        variables, symbols = set(variables_in(operands)), ex.symbols_in(operands)
        for variable, name in self._unkept.items():
            if variable in variables or not symbols.isdisjoint(ex.symbols_in(variable.shape)):
                refuse(
                    tracer, name, f"the next call reads {name!r}, and the state of a file cannot have a dynamic shape"
                )
        for slot, count in self._counts:
            if slot not in self._leaping and slot not in self._carried.large:
                tracer.symbols.declared_facts.declared[count] = _COUNTED
        weights, names = tracer.weights.by_variable, set[str]()
        for slot, tensor in self._carried.tensors.items():
            if tensor in tracer.weights:
                variable, name = tracer.weights.variable(tensor), slot.name
                while name in names:
                    name += "_"
                names.add(name)
                weights[variable] = dataclasses.replace(weights[variable], name=name)

    def _in_phases(self, model: Callable[[], object], start: int, stop: int) -> object:
        if stop - start == 1:
            return self._in_phase(model, self._carried.phases[start])
        middle = (start + stop) // 2
        sides = (lambda: self._in_phases(model, start, middle)), lambda: self._in_phases(model, middle, stop)
        return choose(_BRANCH, self._tensor(_PHASE) < middle, *sides)

    def _in_phase(self, model: Callable[[], object], outlines: Sequence[Outline]) -> object:
        carried, read = self._carried, functools.cache(self._read)
        for state in self._tracer.states:
            state.include(carried.usages)
        for change, outline in zip(carried.places, outlines, strict=True):
            put(change, rebuilt(outline, read))
        result = model()
        outliner, constants = Outliner(self._tracer.python, carried.constants), dict(carried.constants)
        following = self._outlines(outliner, list(map(held_at, carried.places)))
        if not outliner.can_be_rebuilt:
            self._refuse("it holds an object that is neither a tensor, a number nor a container of those")
        if any(carried.constants[name] is not number for name, number in constants.items()):
            self._start_over()
        if following not in carried.phases and not self._tracer.is_lost:
            if len(carried.phases) == _MOST_PHASES or len(self._tracer.known.history) > _MOST_OPS:
                self._refuse(f"it still has another form after {len(carried.phases)} calls")
            carried.phases.append(following)
            self._tracer.retrace()
        phase = (
            {_PHASE: carried.phases.index(following)} if len(carried.phases) > 1 and not self._tracer.is_lost else {}
        )
        tensors = ((slot.name, value) for slot, value in outliner.leaves.items() if isinstance(value, torch.Tensor))
        self.left.append([(name, self._tracer.variable(tensor)) for name, tensor in tensors])
        for slot, value in (outliner.leaves | outliner.repeats | phase).items():
            if isinstance(slot.kind, type):
                lookalikes.of(self._tracer).check_type(value)  # the next call may ask for it
            if slot.kind is int and not self._counts_on(slot, unwrapped(value)):
                self._leaping.add(slot)
            if None not in slot.shape:
                tensor = self._tensor(slot)
                tensor.copy_(value.detach() if isinstance(value, torch.Tensor) else as_tensor(value, tensor.dtype))
        for change in carried.places:
            put(change, change.before)
        return result

    def _counts_on(self, slot: Slot, value: ex.Size) -> bool:
        """Whether it is small, or a small step from what the slot held."""
        starts: list[ex.Size] = [0, *(count for known, count in self._counts if known == slot)]
        return any(magnitude(bounds(value - start)) <= LARGEST_STEP for start in starts)

    def _outlines(self, outliner: Outliner, values: Sequence[object]) -> tuple[Outline, ...]:
        return outlines_of(outliner, self._tracer, self._carried.places, values)

    def _read(self, slot: Slot) -> object:
        if isinstance(slot.kind, type):
            number = self._tensor(slot).item()
            if isinstance(number, torch.SymInt):
                self._counts.append((slot, unwrapped(number)))
            return number
        if None not in slot.shape:
            self.read.append((slot.name, self._tracer.variable(tensor := self._tensor(slot).clone())))
            return tensor
        shape = [self._tracer.symbols.new("size", int, 3, SIZE) if size is None else size for size in slot.shape]
        self._unkept[variable := Variable(TensorType.dense(shape, slot.kind, torch.device("cpu")))] = slot.name
        return self._tracer.wrapped(variable)

    def _tensor(self, slot: Slot, initial: Any = 0) -> torch.Tensor:
        tensors = self._carried.tensors
        if slot not in tensors:
            with untraced():
                dtype, shape = _DTYPES.get(slot.kind, slot.kind), [size or 0 for size in slot.shape]
                tensors[slot] = torch.as_tensor(initial, dtype=dtype).detach().expand(shape).clone()
                self._tracer.plan.mutable.add(storage_id(tensors[slot]))
        return tensors[slot]

    def _refuse(self, cause: str) -> NoReturn:
        state, places = self._tracer.python, self._carried.places
        place = next((place for place in places if place.key is None), places[0])
        name = state.name_of(place.holder, place.key)
        refuse(self._tracer, name, f"a call leaves {name!r} for the next in Python, and a file cannot keep it: {cause}")


def _is_switch(change: Change) -> bool:
    """Of a flag, a mode or a plain number, to another kind of value or another name."""
    kinds = {type(change.before), type(change.after)}
    is_plain = change.key is not None and kinds <= {bool, int, float, str, type(None), Undefined}
    return is_plain and (len(kinds) > 1 or str in kinds)


def outlines_of(
    outliner: Outliner, tracer: Tracer, places: Sequence[Change], values: Sequence[object]
) -> tuple[Outline, ...]:
    names = (tracer.python.name_of(place.holder, place.key) or "state" for place in places)
    return tuple(
        outliner.of_contents(value, name) if place.key is None else outliner.of(value, name)
        for place, value, name in zip(places, values, names, strict=True)
    )
