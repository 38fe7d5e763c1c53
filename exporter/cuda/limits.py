"""What CUDA's kernels reject, or get silently wrong, in a file that loads. An export avoids most of it."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from exporter.graph.cleanup import is_read
from exporter.graph.matching import attribute, dims_of, integers, same
from exporter.graph.origin import Origin
from onnx_ops.kernels.floats import is_float8
from onnx_ops.kernels.registry import tensor_dtypes

T = ir.DataType

LIMIT = "limit"  # the kind of these findings
MOST_AXES = 8
MOST_AXES_OF_BATCH_NORM = 5
MOST_ATTENTION_BATCH = 65535
LONGEST_STABLE_SORT = 256  # elements; from here to 4096, TopK leaves ties in any order
DISTINCT_KEYS = "onnx_ops.distinct_keys"  # in the metadata of a TopK whose keys were made finite and distinct

REDUCTIONS = tuple(
    f"Reduce{kind}" for kind in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
)
BROADCASTING = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Mod", "PRelu", "Max", "Min", "Sum", "Where"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
    *("And", "Or", "Xor", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitShift"),
)
_OF_LIMITED_RANK = frozenset(
    {*BROADCASTING, *REDUCTIONS, "ArgMax", "ArgMin", "GatherElements", "NonZero", "Pad", "ScatterElements", "Slice"}
    | {"GatherND", "Tile", "TopK", "Transpose"}
)
_ATTENTION = ("Attention", "GroupQueryAttention", "MultiHeadAttention")
_NEVER_EMPTY = {"Trilu": slice(-2), **dict.fromkeys(["BatchNormalization", *_ATTENTION], slice(None))}  # these axes
_EXPORT_AGAIN = 'export with onnx-ops, with target="cuda" or "portable"'


def limits_of(node: ir.Node) -> Iterator[tuple[str, str]]:
    """For a node on CUDA, a reason and a remedy for each limit that it passes, or fault that ordinary inputs meet."""
    op = node.op_type
    rank = max((len(value.shape) for value in node.inputs if value is not None and value.shape is not None), default=0)
    most = MOST_AXES_OF_BATCH_NORM if op == "BatchNormalization" else MOST_AXES if op in _OF_LIMITED_RANK else rank
    if rank > most and (op not in BROADCASTING or op == "Where" or _broadcasts(node)):
        yield f"CUDA's {op} raises on {rank} axes; it takes {most}", "reshape to fewer axes around it"
    if op in REDUCTIONS and any(dim == 0 for dim in dropped_dims(node)):
        yield f"CUDA's {op} raises on an empty axis with keepdims=0", _EXPORT_AGAIN
    if op in _NEVER_EMPTY and 0 in dims_of(node.inputs[0])[_NEVER_EMPTY[op]]:
        yield f"CUDA's {op} raises on an empty tensor", "leave the empty tensor out of the model"
    if op in ("ScatterElements", "ScatterND") and _may_spin(node):
        yield f"CUDA's {op} with this reduction never ends once an element is NaN", _EXPORT_AGAIN
    if op == "Compress" and not all(isinstance(dim, int) and dim for dim in dims_of(node.inputs[1])):
        yield "CUDA's Compress crashes if its input is empty", _EXPORT_AGAIN
    if op == "Cast" and not cuda_has_cast(tensor_dtypes(node.inputs)[0], T(attribute(node, "to"))):
        yield "CUDA casts between float8 and only float32 or float16", _EXPORT_AGAIN
    if op == "TopK" and sorts_unlike_cpu(node):
        yield "CUDA's TopK misplaces NaN, infinity or ties, and may give an index out of range", _EXPORT_AGAIN
    if op == "MultiHeadAttention" and has_unaligned_bias(node):
        yield (
            "with a bias, CUDA's MultiHeadAttention raises for some lengths, such as 64 queries on 77 keys",
            _EXPORT_AGAIN,
        )
    if op in _ATTENTION:
        batch = next(iter(dims_of(node.inputs[0])), None)
        if isinstance(batch, int) and batch > MOST_ATTENTION_BATCH:
            yield f"CUDA's {op} raises on a batch above {MOST_ATTENTION_BATCH:,}", "split the batch"


def _broadcasts(node: ir.Node) -> bool:
    shapes = [dims for dims in map(dims_of, node.inputs) if any(dim != 1 for dim in dims)]
    return any(dims != shapes[0] for dims in shapes)


def _may_spin(scatter: ir.Node) -> bool:
    """Our own lowerings keep NaN away from it."""
    (dtype,) = tensor_dtypes(scatter.outputs)
    retries = attribute(scatter, "reduction") in ("max", "min", "mul")
    return retries and dtype is not None and dtype.is_floating_point() and not Origin.of(scatter).op


def dropped_dims(reduction: ir.Node) -> list[int | ir.SymbolicDim]:
    """The sizes of the axes that a reduction removes; all of them, unless it is known which."""
    if attribute(reduction, "keepdims", 1):
        return []
    dims, given = dims_of(reduction.inputs[0]), (*reduction.inputs, None)[1]
    axes = attribute(reduction, "axes", ()) if given is None else integers(given)
    if axes is not None and not axes and attribute(reduction, "noop_with_empty_axes"):
        return []
    return [dims[axis] for axis in axes if -len(dims) <= axis < len(dims)] if axes else list(dims)


def cuda_has_cast(source: T | None, target: T) -> bool:
    """Its kernels are registered for more than they do."""
    ends = {source, target}
    has_float8 = any(dtype is not None and is_float8(dtype) for dtype in ends)
    return not has_float8 or len(ends) == 1 or not ends.isdisjoint({None, T.FLOAT, T.FLOAT16})


def sorts_unlike_cpu(topk: ir.Node) -> bool:
    """Its rows are padded with the extreme finite number, and compared as if there were no NaN."""
    if DISTINCT_KEYS in topk.metadata_props:
        return False
    x = topk.inputs[0]
    if x is None or x.dtype is None or x.dtype.is_floating_point():
        return True
    dims, axis = dims_of(x), attribute(topk, "axis", -1)
    length = dims[axis] if -len(dims) <= axis < len(dims) else None
    has_indices = len(topk.outputs) > 1 and is_read(topk.outputs[1])
    return has_indices and not (isinstance(length, int) and length <= LONGEST_STABLE_SORT)


def has_unaligned_bias(attention: ir.Node) -> bool:
    """It picks its CUTLASS kernel if the queries are a multiple of 8, and that needs the keys to be a multiple of 4."""
    query, key, lengths, bias = map(dict(enumerate(attention.inputs)).get, (0, 1, 4, 5))
    if bias is None or lengths is not None or len(dims_of(query)) < 2 or len(dims_of(key)) < 2:
        return False
    queries, keys = dims_of(query)[1], dims_of(key)[-2]
    is_safe = (isinstance(queries, int) and queries % 8) or (isinstance(keys, int) and keys % 8 == 0)
    return not is_safe and not same(queries, keys)
