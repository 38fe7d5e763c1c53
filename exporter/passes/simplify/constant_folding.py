"""Computing a node whose inputs are all constants, where numpy gives just what ONNX Runtime would."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from exporter.graph.constants import elements, has_one_reader, is_constant, new_constant
from exporter.graph.editing import Builder
from exporter.graph.rewriting import rule

SMALL = 1024  # elements; a fold may add a constant of this size, and a larger one only in place of others
_NAMED_FROM = 17  # elements; from this size, a constant is named after the weight that it comes from

_Results = np.ndarray | list[np.ndarray] | None  # None if the node is better left as it is
_Evaluator = Callable[..., _Results]


def _slice(
    data: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    axes: np.ndarray | None = None,
    steps: np.ndarray | None = None,
) -> np.ndarray:
    index = [slice(None)] * data.ndim
    for at, axis in enumerate(range(len(starts)) if axes is None else axes):
        step = 1 if steps is None else int(steps[at])
        index[axis] = slice(max(int(starts[at]), -data.shape[axis]), int(ends[at]), step)
    return data[tuple(index)]


def _reshape(data: np.ndarray, shape: np.ndarray, allowzero: int = 0) -> np.ndarray:
    return data.reshape([data.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(shape)])


def _split(data: np.ndarray, split: np.ndarray | None = None, axis: int = 0, num_outputs: int = 0) -> list[np.ndarray]:
    lengths = [-(-data.shape[axis] // num_outputs)] * num_outputs if split is None else split
    return np.split(data, np.cumsum(lengths)[:-1], axis)


def _cast(data: np.ndarray, to: int, **_: object) -> np.ndarray | None:
    source, target = ir.DataType.from_numpy(data.dtype), ir.DataType(to)
    stays_narrow = source.bitwidth == 8 and source != ir.DataType.BOOL and data.size > 1  # a quantized weight
    undefined = source.is_floating_point() and target.is_integer()
    return (
        None if stays_narrow or undefined or target.bitwidth < 16 or target.is_string() else data.astype(target.numpy())
    )


def _range(start: np.ndarray, limit: np.ndarray, delta: np.ndarray) -> np.ndarray | None:
    is_small = start.dtype.kind == "i" and delta and len(range(start.item(), limit.item(), delta.item())) <= SMALL
    return np.arange(start.item(), limit.item(), delta.item(), dtype=start.dtype) if is_small else None


def _divide(first: np.ndarray, second: np.ndarray) -> np.ndarray | None:
    if first.dtype.kind not in "iu":
        return first / second
    return first // second if (first >= 0).all() and (second > 0).all() else None


def _gather(data: np.ndarray, indices: np.ndarray, axis: int = 0) -> np.ndarray | None:
    if indices.size * math.prod(np.delete(data.shape, axis)) > max(SMALL, data.size):
        return None
    return np.take(data, indices, axis)


def _elementwise(function: _Evaluator) -> _Evaluator:
    def bounded(*arrays: np.ndarray) -> _Results:
        size = math.prod(np.broadcast_shapes(*(array.shape for array in arrays)))
        return function(*arrays) if size <= max(SMALL, *(array.size for array in arrays)) else None

    return bounded


_ELEMENTWISE: dict[str, _Evaluator] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": _divide,
    "Neg": np.negative,
    "Abs": np.abs,
    "Sqrt": np.sqrt,
    "Reciprocal": np.reciprocal,
    "Not": np.logical_not,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Where": np.where,
    "Max": lambda *arrays: functools.reduce(np.maximum, arrays),
    "Min": lambda *arrays: functools.reduce(np.minimum, arrays),
}
_EVALUATORS: dict[str, _Evaluator] = {
    "Cast": _cast,
    "Concat": lambda *arrays, axis: np.concatenate(arrays, axis),
    "Expand": lambda data, shape: np.broadcast_to(data, np.broadcast_shapes(data.shape, tuple(shape))),
    "Gather": _gather,
    "Range": _range,
    "Reshape": _reshape,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": lambda data, axes=None: data.squeeze(None if axes is None else tuple(axes)),
    "Transpose": lambda data, perm=None: data.transpose(perm),
    "Unsqueeze": lambda data, axes: np.expand_dims(data, tuple(axes.reshape(-1))),
}
_EVALUATORS.update({name: _elementwise(function) for name, function in _ELEMENTWISE.items()})


@rule(*_EVALUATORS)
def fold_constants(build: Builder, node: ir.Node, *inputs: ir.Value | None) -> list[ir.Value] | None:
    if not all(map(is_constant, filter(None, inputs))) or (arrays := _evaluate(node)) is None:
        return None
    weight = next((value.name for value in inputs if value is not None and "." in (value.name or "")), None)
    derived = weight and f"{weight}.{node.op_type.lower()}"
    return [
        new_constant(array, derived or output.name, output.dtype)
        if array.size >= _NAMED_FROM
        else build.editor.constant(array, output.dtype)
        for array, output in zip(arrays, node.outputs, strict=True)
    ]


def _evaluate(node: ir.Node) -> list[np.ndarray] | None:
    """The results of a node, if they can be known now and the file does not grow by storing them."""
    arrays = [elements(value) for value in node.inputs]
    freed = sum(
        v.const_value.nbytes for v in node.inputs if v is not None and v.const_value is not None and has_one_reader(v)
    )
    if not freed and node.op_type not in ("Gather", "Slice") and any(a is not None and a.size > SMALL for a in arrays):
        return None
    try:
        with np.errstate(all="ignore"):
            results = _EVALUATORS[node.op_type](*arrays, **{name: a.value for name, a in node.attributes.items()})
    except (ValueError, IndexError, TypeError):  # in a branch that never runs, or in a dtype that numpy lacks
        return None
    if results is None:
        return None
    results = [np.asarray(result) for result in (results if isinstance(results, list) else [results])]
    if any(v.dtype is None or result.dtype != v.dtype.numpy() for result, v in zip(results, node.outputs, strict=True)):
        return None
    return results if sum(r.size for r in results) <= SMALL or sum(r.nbytes for r in results) <= freed else None
