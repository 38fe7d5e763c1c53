"""Each tensor of a file's state has memory of its own. A model that relies on two sharing theirs is refused."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from exporter.capture.tracer import Tracer
from exporter.program.aliasing import origins
from exporter.program.statements import Op, walk
from exporter.program.tensors import Storage, Variable

Named = Sequence[tuple[str, Variable]]


def shared_and_written(tracer: Tracer, read: Named, left: Sequence[Named]) -> tuple[str, str] | None:
    """Two names that a call may leave on one memory, of which a call writes one. `left` is for each phase."""
    merged, replaced = origins(tracer.body), {variable for _, variable in read}
    ops = (statement for statement in walk(tracer.body) if isinstance(statement, Op))
    written = set(_memories((variable for op in ops for variable in op.written), merged))
    weights = [weight for weight in tracer.weights.by_variable.values() if weight.tensor in tracer.python]
    staying = [(weight.name, weight.variable) for weight in weights if weight.variable not in replaced]
    names_written = {name for name, variable in (*read, *staying) if variable.storage in written}
    for phase in left if names_written else ():
        holders = {variable.storage: name for name, variable in staying}
        for name, variable in phase:
            for memory in _memories([variable], merged):
                if (other := holders.setdefault(memory, name)) != name and not names_written.isdisjoint((name, other)):
                    return name, other
    return None


def _memories(variables: Iterable[Variable], merged: Mapping[Storage, set[Storage]]) -> Iterator[Storage]:
    return (memory for variable in variables for memory in merged.get(variable.storage) or [variable.storage])
