"""What a variable's value is computed from."""

from __future__ import annotations

from collections.abc import Set

from exporter.program.expressions import Expr, symbols_in
from exporter.program.statements import Block, If, Op, operands_of, variables_in, walk
from exporter.program.tensors import Variable


def is_cache(body: Block, new: Variable, old: Variable, constants: Set[Variable], axes: Set[Expr]) -> bool:
    """Whether branches on the inputs' sizes either keep the old tensor, or make one from sizes and constants."""
    written = {variable.storage for op in walk(body) if isinstance(op, Op) for variable in op.written}
    from_sizes = {constant.storage for constant in constants} - written
    branches = []
    for statement in walk(body):
        if isinstance(statement, If):
            branches.append(statement)
        elif isinstance(statement, Op):
            operands = list(operands_of(statement))
            if symbols_in(operands) <= axes and {tensor.storage for tensor in variables_in(operands)} <= from_sizes:
                from_sizes.update(result.storage for result in variables_in(statement.results))
            else:
                from_sizes.difference_update(variable.storage for variable in statement.written)
    kept = {old}
    for _ in branches:  # one may take the result of another, inside it or before it
        for branch in branches:
            made = from_sizes if branch.condition.symbols <= axes else ()  # one on data may only pass a cache on
            for result, *sides in zip(branch.results, branch.then.outputs, branch.otherwise.outputs, strict=True):
                if isinstance(result, Variable) and all(
                    variable.storage in made or variable in kept for variable in variables_in(sides)
                ):
                    kept.add(result)
    return new is not old and new in kept
