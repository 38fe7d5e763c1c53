"""Each tensor of a file's state has memory of its own. A model that relies on two sharing theirs is refused."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence

from exporter.capture.tracer import Tracer
from exporter.program.aliasing import origins
from exporter.program.statements import Block, If, Op, blocks_of, variables_in, walk
from exporter.program.tensors import Storage, Variable

Named = Sequence[tuple[str, Variable]]


def shared_and_written(tracer: Tracer, read: Named, left: Sequence[Named]) -> str | None:
    """A name that a call may leave on the memory of another, where a call writes to either. `left` is by phase."""
    merged, replaced = origins(tracer.body), {variable for _, variable in read}
    ops = (statement for statement in walk(tracer.body) if isinstance(statement, Op))
    written = set(_memories((variable for op in ops for variable in op.written), merged))
    weights = [weight for weight in tracer.weights.by_variable.values() if weight.tensor in tracer.python]
    staying = {weight.variable.storage for weight in weights if weight.variable not in replaced}
    names_written = {name for name, variable in read if variable.storage in written}
    for phase in left:
        holders: dict[Storage, Named] = collections.defaultdict(list)
        for name, variable in phase:
            for memory in _memories([variable], merged):
                others = (other for known, other in holders[memory] if {name, known} & names_written and known != name)
                if memory in staying and (memory in written or name in names_written):
                    return name
                if any(_may_meet(variable, other, tracer.body, merged) for other in others):
                    return name
                holders[memory] = [*holders[memory], (name, variable)]
    return None


def _may_meet(first: Variable, second: Variable, body: Block, merged: Mapping[Storage, set[Storage]]) -> bool:
    """Two results of one branch are on the same path, as when it swaps them."""
    for branch in walk(body):
        if isinstance(branch, If) and first in branch.results and second in branch.results:
            places = [branch.results.index(result) for result in (first, second)]
            pairs = (variables_in([side.outputs[place] for place in places]) for side in blocks_of(branch))
            return any(_may_meet(one, other, body, merged) for one, other in pairs)
    return not set(_memories([first], merged)).isdisjoint(_memories([second], merged))


def _memories(variables: Iterable[Variable], merged: Mapping[Storage, set[Storage]]) -> Iterator[Storage]:
    return (memory for variable in variables for memory in merged.get(variable.storage) or [variable.storage])
