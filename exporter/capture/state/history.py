"""Whether a call's results depend on the calls before it, other than through tensors that are state already."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from exporter.capture.control_flow.sequences import NUMBERS
from exporter.capture.stand_ins import comparisons_of_sizes
from exporter.capture.state.carrying import REMEDY, Carried, Carrier, outlines_of, refuse
from exporter.capture.state.numbering import Numbering, Table
from exporter.capture.state.outlines import Outliner
from exporter.capture.state.sharing import shared_and_written
from exporter.capture.state.updates import Leftovers, Update, held_at, put
from exporter.capture.tracer import Tracer
from exporter.isolation.code_usage import Home, home_of
from exporter.isolation.holders import STREAMS, position_of
from exporter.isolation.python_state import Change
from exporter.isolation.reach import is_process_wide
from exporter.program import expressions as ex
from exporter.program.dependence import stretched
from exporter.program.expressions import Expr
from exporter.program.statements import Operand, variables_in
from exporter.program.tensors import Variable
from exporter.torch_internals import untraced

Call = Callable[[Sequence[Operand]], Sequence[Operand]]  # traces the model, from inputs to outputs
_FOR_TRAINING = (
    "A file cannot change a Python number. Keep a count in a buffer. For a schedule, give the optimizer "
    "lr=torch.tensor(...), and either update that tensor in the step or set it in the file's state between calls."
)


class _Left(NamedTuple):
    """What a call leaves in Python."""

    form: object
    operands: list[Operand]
    sizes_in_keys: list[Expr]


@dataclasses.dataclass
class History:
    tracer: Tracer
    carried: Carried
    carrier: Carrier
    inputs: Sequence[Operand]
    call: Call
    _table: Table = dataclasses.field(default_factory=dict)

    def settle(self, leftovers: Leftovers) -> None:
        """After the trace of a call. It returns if that trace holds for every call."""
        tracer, carried = self.tracer, self.carried
        natives = [native for native in tracer.python.moved() if _can_matter(native, tracer)]
        if (leftovers.updates or carried.places) and not tracer.plan.trains:
            self._check_unshared(leftovers.updates)
        if carried.is_harmless or not (leftovers.others or natives or carried.places):
            return
        if tracer.plan.trains:
            self._check_training_step(leftovers.others)
            return
        if carried.places and not (leftovers.others or natives):
            if self._reads_state():
                self.carrier.finish()
                return
        elif carried.places or not self._repeats(leftovers, natives):
            for native in natives:
                name = tracer.python.name_of(native)
                cause = (
                    f"each call advances or changes {name!r}, a {type(native).__name__}, and a file cannot keep that"
                )
                refuse(tracer, name, cause, f"{REMEDY} Seed a generator within the call, or use PyTorch's.")
            self.carrier.add(leftovers.others)
        carried.places, carried.is_harmless = [], True
        tracer.retrace()

    def _check_unshared(self, updates: Sequence[Update]) -> None:
        read = [*self.carrier.read, *((update.name, update.old) for update in updates)]
        left = [[*phase, *((update.name, update.new) for update in updates)] for phase in self.carrier.left or [[]]]
        if name := shared_and_written(self.tracer, read, left):
            cause = f"a call may leave {name!r} on the memory of another tensor, and the next writes to one of them"
            refuse(self.tracer, name, cause, "Store a clone.")

    def _check_training_step(self, changes: Sequence[Change]) -> None:
        state = self.tracer.python
        users = [usage for usage in state.usages if home_of(usage.code.co_filename) is Home.USER]
        for change in changes:
            name, (before, after) = state.name_of(change.holder, change.key), change[2:]
            is_count = isinstance(after, NUMBERS) and (isinstance(before, NUMBERS) or type(after) is not bool)
            is_users = any(name.rpartition(".")[2] in usage.read for usage in users)
            is_data = (change.key is None and len(before) != len(after)) or (before is None and torch.is_tensor(after))
            if (is_count and change.key != "training") or (is_users and is_data):
                how = f" from {before} to {after}" if type(before) in NUMBERS[:3] and type(after) in NUMBERS[:3] else ""
                refuse(self.tracer, name, f"the training step changes {name!r}{how} in Python", _FOR_TRAINING)

    def _reads_state(self) -> bool:
        """Whether other values in the slots would change anything but the slots."""
        slots, body = self.carrier.variables(), self.tracer.body
        outer = [*self.inputs, *(weight for weight in self.tracer.weights.by_variable if weight not in slots)]

        def seen_with(token: str) -> Hashable:
            numbering = self._numbering({slot: (token, slot) for slot in (*slots, *self.carrier.unkept())})
            return numbering.run(body.statements), numbering.of([body.outputs, outer])

        return seen_with("some") != seen_with("others")

    def _repeats(self, leftovers: Leftovers, natives: Sequence[object]) -> bool:
        """Traces a second call. Says whether it computes the same from its own inputs, and leaves the same behind."""
        tracer, places, body = self.tracer, leftovers.others, self.tracer.body
        results, count = body.outputs[: len(body.outputs) - len(leftovers.updates)], len(body.statements)
        left = self._left(places, natives)
        inputs = [Variable(given.type) if isinstance(given, Variable) else given for given in self.inputs]
        for new, old in zip(inputs, self.inputs, strict=True):
            tracer.example.add_input(new, tracer.example.given(old))
        for change in leftovers.replacing:
            put(change, change.before)
        tracer.weights.rebound.clear()
        try:
            with comparisons_of_sizes() as comparisons:
                later_results = self.call(inputs)
        except Exception:
            return False
        if tracer.is_lost:
            tracer.retrace()
        known = {(id(change.holder), change.key) for change in (*places, *leftovers.replacing)}
        later = self._left(places, natives)
        if left.form != later.form or any((id(new.holder), new.key) not in known for new in tracer.python.entries()):
            return False
        weights = list(tracer.weights.by_variable)
        weights = [weight for weight in weights if tracer.weights.by_variable[weight].tensor in tracer.python]
        first = self._numbering(dict(_as_inputs(self.inputs, "now")), draws="now")
        guards = first.run(body.statements[:count])
        second = self._numbering(dict(_as_inputs(self.inputs, "earlier")) | dict(_as_inputs(inputs, "now")), "earlier")
        axes = tracer.symbols.example_axes
        second.values.update({axis: ("earlier", axis) for axis in axes})
        second.expressions = {key: first.of(key) for key in self._keys(comparisons, left)}
        second.run(body.statements[:count])
        second.values.update({axis: axis for axis in axes})
        # A size that it keeps is a cache's key only if that cache is there too, with no data in it.
        has_cache = any(
            isinstance(v, Variable) and not v.type.is_static and first.of(v) == second.of(v) for v in left.operands
        )
        if not has_cache and not ex.symbols_in(left.operands).isdisjoint(axes):
            return False
        second.draws = "now"
        for key in (None, *(weight.storage for weight in weights)):
            second.versions.pop(key, None)
        has_no_other_guard = second.run(body.statements[count:]) <= guards
        before, after = (
            first.of([results, self.inputs, weights, left.operands]),
            second.of([later_results, inputs, weights, later.operands]),
        )
        return has_no_other_guard and before == after

    def _keys(self, comparisons: Sequence[tuple[str, Expr]], left: _Left) -> set[Expr]:
        """The sizes that what it keeps may follow from, as it then compares them with the present ones."""
        kept = {variable.storage for variable in variables_in(left.operands)}
        larger_serves = bool(comparisons) and kept.isdisjoint(stretched(self.tracer.body))
        compared = (size for name, size in comparisons if larger_serves or name in ("__eq__", "__ne__"))
        return {key for size in (*compared, *left.sizes_in_keys) for key in (size, ex.primitive(size)[1])}

    def _left(self, places: Sequence[Change], natives: Sequence[object]) -> _Left:
        outliner = Outliner(self.tracer.python)
        outlines = outlines_of(outliner, self.tracer, places, list(map(held_at, places)))
        positions = [position_of(native) or object() for native in natives]
        operands = list(map(self.tracer.operand, outliner.leaves.values()))
        return _Left((outlines, positions), operands, outliner.sizes_in_keys)

    def _numbering(self, given: dict[Any, Hashable], draws: str = "") -> Numbering:
        """A constant that the call makes goes by its elements."""
        tracer = self.tracer
        constants: dict[Variable | Expr, Hashable] = {axis: axis for axis in tracer.symbols.example_axes}
        with untraced():
            for variable, weight in tracer.weights.by_variable.items():
                if weight.tensor not in tracer.python and variable not in given and not weight.tensor.is_meta:
                    elements = weight.tensor.detach().cpu().resolve_conj().resolve_neg().flatten().contiguous()
                    constants[variable] = variable.type, hash(elements.view(torch.uint8).numpy().tobytes())
        return Numbering(self._table, constants | given, draws)


def _as_inputs(inputs: Sequence[Operand], call: str) -> Iterator[tuple[Variable | Expr, Hashable]]:
    return ((given, (call, place)) for place, given in enumerate(inputs) if isinstance(given, Variable))


def _can_matter(native: object, tracer: Tracer) -> bool:
    """`draws` sees to the generators that every thread shares."""
    has_position = tracer.python.natives.get(id(native), (None, True))[1] is not None
    return has_position and not (is_process_wide(native) or isinstance(native, STREAMS))
