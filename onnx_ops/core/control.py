"""Branches and loops in the graph, written as Python functions."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnx_ops.core.building import constant, emit, reshape
from onnx_ops.core.dtypes import BOOL, INT64
from onnx_ops.core.recorder import active
from onnx_ops.core.values import Size, Value

Values = Sequence[Value]


def branch(condition: Value, then: Callable[[], Values], otherwise: Callable[[], Values]) -> Values:
    """The results of one of two functions; only that one runs."""
    first, second = active().subgraph([], then), active().subgraph([], otherwise)
    results = emit("If", condition, then_branch=first, else_branch=second)
    for result, output, other in zip(results, first.outputs, second.outputs, strict=True):
        result.type, result.shape = output.type, _common_shape(output.shape, other.shape)
    return results


def loop(
    count: Size | None,
    state: Values,
    step: Callable[..., Values],
    *,
    proceed: Callable[..., Value] | None = None,
    fixed_shapes: bool = True,
) -> Values:
    """Run `state = step(index, *state)` `count` times, or for as long as `proceed(*state)` holds.

    What a step returns after the state is stacked along a new first axis, and follows the state in the result.
    """
    recorder = active()

    def go_on(current: Values) -> Value:
        return constant(True, BOOL) if proceed is None else reshape(proceed(*current), [])

    def body(index: Value, _: Value, *carried: Value) -> Values:
        results = step(index.as_number(), *carried)
        return [go_on(results[: len(state)]), *results]

    formals = [recorder.new_value(dtype, ir.Shape(())) for dtype in (INT64, BOOL)]
    formals += [recorder.new_value(v.dtype, ir.Shape(v.dims if fixed_shapes else [None] * v.rank)) for v in state]
    graph = recorder.subgraph(formals, body)
    results = emit("Loop", count, go_on(state), *state, body=graph)
    for result, formal in zip(results, formals[2:], strict=False):
        result.type, result.shape = formal.type, formal.shape
    for result, row in zip(results[len(state) :], graph.outputs[1 + len(state) :], strict=True):
        result.type = row.type
        if row.shape is not None:
            result.shaped([count if proceed is None else None, *row.shape])
    return results


def _common_shape(shape: ir.Shape | None, other: ir.Shape | None) -> ir.Shape | None:
    if shape is None or other is None or len(shape) != len(other):
        return None
    return ir.Shape([left if left == right else None for left, right in zip(shape, other, strict=True)])
