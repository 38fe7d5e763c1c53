"""What a variable's value is computed from."""

from __future__ import annotations

from collections.abc import Set

from exporter.program.expressions import Expr, symbols_in
from exporter.program.statements import Block, If, Op, operands_of, variables_in, walk
from exporter.program.tensors import Variable


def is_cache(body: Block, new: Variable, old: Variable, constants: Set[Variable], axes: Set[Expr]) -> bool:
    """Whether branches on the inputs' sizes either keep the old tensor, or make one from sizes and constants."""
    written = {variable.storage for one in walk(body) if isinstance(one, Op) for variable in one.written}
    from_sizes = {constant for constant in constants if constant.storage not in written}
    kept = {old}
    branches = []
    for statement in walk(body):
        operands = list(operands_of(statement))
        if isinstance(statement, If) and statement.condition.symbols <= axes:
            branches.append(statement)
        elif (
            isinstance(statement, Op) and symbols_in(operands) <= axes and from_sizes.issuperset(variables_in(operands))
        ):
            from_sizes.update(result for result in variables_in(statement.results) if result.storage not in written)
    for _ in branches:  # one may take the result of another, inside it or before it
        for branch in branches:
            for result, *sides in zip(branch.results, branch.then.outputs, branch.otherwise.outputs, strict=True):
                if all(side in from_sizes or side in kept for side in sides):
                    kept.add(result)  # type: ignore[arg-type]
    return new is not old and new in kept
