"""What a variable's value is computed from."""

from __future__ import annotations

from collections.abc import Sequence, Set

import torch

from exporter.program.aliasing import origins
from exporter.program.expressions import Expr, symbols_in
from exporter.program.statements import Block, If, Op, operands_of, variables_in, walk
from exporter.program.tensors import Storage, Variable
from onnx_ops.core.arguments import leaves

_COUNTING = {"arange": 2, "full": 1, "new_full": 2}  # with how many of their first arguments may be sizes
_SHAPING = {
    *("zeros", "ones", "empty", "eye", "new_zeros", "new_ones", "new_empty", "zeros_like", "ones_like", "empty_like"),
    *("repeat", "tile", "repeat_interleave", "unsafe_view", "constant_pad_nd", "pad"),
}
_COMBINING = {
    *("to_copy", "type_as", "copy", "clone", "fill", "masked_fill", "where", "cat", "concat", "stack", "flip", "triu"),
    *("tril", "outer", "einsum", "matmul", "mm", "bmm", "linear", "polar", "complex", "embedding", "index", "rsub"),
    *("detach", "zero", "full_like", "hstack", "vstack", "meshgrid", "ger", "index_put", "index_select", "gather"),
}


def is_cache(body: Block, new: Variable, old: Variable, constants: Set[Variable], axes: Set[Expr]) -> bool:
    """Whether branches on the inputs' sizes either keep the old tensor, or make one from sizes and constants.

    One that is kept for other sizes than it was made for must not be stretched to those.
    """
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
    kept, unstretched = {old}, from_sizes - stretched(body)
    for _ in branches:  # one may take the result of another, inside it or before it
        for branch in branches:
            made = unstretched if _orders(branch.condition) else from_sizes
            made = made if branch.condition.symbols <= axes else set()  # one on data may only pass a cache on
            for result, *sides in zip(branch.results, branch.then.outputs, branch.otherwise.outputs, strict=True):
                if isinstance(result, Variable) and all(
                    variable.storage in made or variable in kept for variable in variables_in(sides)
                ):
                    kept.add(result)
    return new is not old and new in kept


def stretched(body: Block) -> set[Storage]:
    """The tensors whose elements may depend on a dynamic size, as in `linspace`, and not just on their place."""
    found: set[Storage] = set()
    for statement in walk(body):
        if isinstance(statement, Op):
            read = variables_in(list(operands_of(statement)))
            if not (found.isdisjoint(variable.storage for variable in read) and _goes_by_place(statement, read)):
                found.update(variable.storage for variable in variables_in([statement.results, statement.written]))
    return found | {storage for storage, sources in origins(body).items() if not found.isdisjoint(sources)}


def _goes_by_place(op: Op, read: Sequence[Variable]) -> bool:
    numbers = symbols_in(operands_of(op))
    if not numbers and all(variable.type.is_static for variable in read):
        return True
    name = getattr(getattr(op.target, "overloadpacket", None), "__name__", "").strip("_")
    if name in _COUNTING:
        return not symbols_in(leaves([op.args[_COUNTING[name] :], op.kwargs]))
    is_elementwise = torch.Tag.pointwise in getattr(op.target, "tags", ()) or name in _COMBINING
    return name in _SHAPING or getattr(op.target, "is_view", False) or (is_elementwise and not numbers)


def _orders(condition: Expr) -> bool:
    return condition.op in ("nonnegative", "lt", "le") or any(map(_orders, condition.operands))
