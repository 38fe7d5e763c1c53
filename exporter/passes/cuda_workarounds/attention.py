"""Keeping fused attention from the CUDA kernels that reject its inputs or misread them."""

from __future__ import annotations

import functools
import math

import numpy as np
import onnx_ir as ir

from exporter.cuda.limits import MOST_ATTENTION_BATCH, has_unaligned_bias
from exporter.graph.cleanup import is_read
from exporter.graph.editing import Builder, Operand
from exporter.graph.formulas import build_formula
from exporter.graph.matching import attribute, dims_of, same
from exporter.graph.rewriting import Replacement, RuleList
from onnx_ops.core import FLOAT, INT64, Value, arange, branch, constant, op, permute, positions, reshape
from onnx_ops.core.recorder import active
from onnx_ops.ops.indexing.gathering import take_slices

T = ir.DataType
_OP = "com.microsoft::MultiHeadAttention"
_BIAS, _KEY_COUNTS, _ATTENTION_BIAS = 3, 4, 5  # among its inputs
_PAST_KEY, _GROUPED_ATTENTION_BIAS = 3, 10  # among those of GroupQueryAttention
_THREADS_A_BLOCK = 1024
_WIDEST_IN_A_HUGE_BATCH = 256  # hidden size
ATTENTION_WORKAROUNDS = RuleList()


def _input(node: ir.Node, index: int) -> Operand:
    return node.inputs[index] if index < len(node.inputs) else None


def _set_input(build: Builder, node: ir.Node, index: int, value: ir.Value) -> None:
    node.resize_inputs(max(len(node.inputs), index + 1))
    build.editor.rewire(node, index, value)


@ATTENTION_WORKAROUNDS.add(_OP)
def _count_the_keys(build: Builder, node: ir.Node, query: ir.Value, key: ir.Value, *_: Operand) -> None:
    """Given how many keys each row has, it leaves alone the kernel that needs an aligned bias."""
    if has_unaligned_bias(node):
        memo, batch, keys = build.editor.in_scope, dims_of(query)[0], dims_of(key)[-2]
        name = _OP, batch, keys if isinstance(keys, int) or keys.value else key
        if name not in memo or not same(batch, batch):
            count = build("Reshape", build.vector([build.size(key, -2)]), [], dims=())
            memo[name] = [build("Expand", build.cast(count, T.INT32), [build.size(query, 0)], dims=[batch])]
        _set_input(build, node, _KEY_COUNTS, *memo[name])


@ATTENTION_WORKAROUNDS.add(_OP)
def _zero_bias(build: Builder, node: ir.Node, query: ir.Value, key: ir.Value, value: ir.Value, *_: Operand) -> None:
    """Where a token's heads need more than one block of threads, it reads the bias whether or not there is one."""
    widths, heads = [dims_of(operand)[2:] for operand in (query, key, value)], attribute(node, "num_heads")
    hidden = [width[0] for width in widths if len(width) == 1 and isinstance(width[0], int)]
    if _input(node, _BIAS) is None and len(hidden) == len(widths):
        most_at_once = 2 if query.dtype == T.BFLOAT16 else 4  # elements a thread
        if any(size > _THREADS_A_BLOCK * math.gcd(size // heads, most_at_once) for size in hidden):
            _set_input(build, node, _BIAS, build.editor.constant(np.zeros(sum(hidden)), query.dtype))


@ATTENTION_WORKAROUNDS.add(_OP)
def _scale_the_query(build: Builder, node: ir.Node, query: ir.Value, key: ir.Value, *_: Operand) -> None:
    """Its TensorRT kernel for float16 cross-attention always scales by the default."""
    may_be_chosen = not attribute(node, "unidirectional") and _input(node, _ATTENTION_BIAS) is None
    hidden, scale = dims_of(query)[-1], attribute(node, "scale")
    if may_be_chosen and scale and query.dtype == T.FLOAT16 and len(dims_of(key)) == 3 and isinstance(hidden, int):
        factor = scale * math.sqrt(hidden // attribute(node, "num_heads"))
        if not math.isclose(factor, 1, rel_tol=1e-6):
            build.editor.rewire(node, 0, build("Mul", query, factor, dims=query.shape))
            del node.attributes["scale"]


@ATTENTION_WORKAROUNDS.add(_OP, "com.microsoft::GroupQueryAttention")
def _unfused_past_its_limits(build: Builder, node: ir.Node, query: ir.Value, *others: Operand) -> Replacement:
    """Its kernels take no empty tensor, and put the batch on an axis of the grid that ends at 65,535.

    An If costs time in every call. So it is kept to narrow models, and to a batch that is not the user's own, such as
    the windows of an image.
    """
    if len(dims_of(query)) != 3 or any(map(is_read, node.outputs[1:])) or _is_special(node):
        return None
    batch, _, hidden = dims_of(query)
    is_huge = isinstance(batch, int) and batch > MOST_ATTENTION_BATCH
    never_fits = is_huge or attribute(node, "num_heads") > _THREADS_A_BLOCK
    is_of_an_input = any(same(batch, dim) for given in build.editor.model.graph.inputs for dim in dims_of(given))
    is_narrow = isinstance(hidden, int) and hidden <= _WIDEST_IN_A_HUGE_BATCH
    if not never_fits and (isinstance(batch, int) or (is_of_an_input and not is_narrow)):
        return None
    return build_formula(build, functools.partial(_unfused if never_fits else _either, node), query, *others)


def _is_special(node: ir.Node) -> bool:
    """Whether it has a cache, a rotary embedding or anything else that `_unfused` does not spell out."""
    if not node.attributes.keys() <= {"num_heads", "kv_num_heads", "scale", "causal", "unidirectional"}:
        return True
    return _input(node, 1) is None or (_is_grouped(node) and _input(node, _PAST_KEY) is not None)


def _is_grouped(node: ir.Node) -> bool:
    return node.op_type == "GroupQueryAttention"


def _either(node: ir.Node, query: Value, key: Value, value: Value, *others: Value | None) -> Value:
    def fused() -> list[Value]:
        inputs, dtypes = [query, key, value, *others], [output.dtype for output in node.outputs]
        results = active().emit_foreign(node.domain, node.op_type, inputs, node.attributes, dtypes)
        return [results[0].shaped(dims_of(node.outputs[0]))]

    batch = constant(query.size(0), INT64)
    fits = (batch <= MOST_ATTENTION_BATCH) & (batch * query.size(1) * key.size(-2) > 0)
    return branch(fits, fused, lambda: [_unfused(node, query, key, value, *others)])[0]


def _unfused(node: ir.Node, query: Value, key: Value, value: Value, *others: Value | None) -> Value:
    heads = attribute(node, "num_heads")
    groups = attribute(node, "kv_num_heads", heads)
    bias = dict(enumerate(others, 3)).get(_GROUPED_ATTENTION_BIAS if _is_grouped(node) else _ATTENTION_BIAS)
    batch, length, _ = query.sizes()

    def split(x: Value, count: int) -> Value:
        if x.rank == 3:
            x = permute(reshape(x, [batch, x.size(1), count, x.static_size(2) // count]), [0, 2, 1, 3])
        shared = [head * count // heads for head in range(heads)]
        return (x if count == heads else take_slices(x, 1, constant(shared, INT64))).to(FLOAT)

    queries, keys, values = split(query, heads), split(key, groups), split(value, groups)
    scores = queries * (attribute(node, "scale") or queries.static_size(3) ** -0.5) @ permute(keys, [0, 1, 3, 2])
    if bias is not None:  # an Add would be fused with the Softmax, into another kernel that takes no empty tensor
        scores = op.Sum(scores, bias.to(FLOAT))
    if attribute(node, "causal", 1) if _is_grouped(node) else attribute(node, "unidirectional"):
        scores = op.Where(positions(queries, 2) >= arange(keys.size(2)), scores, -math.inf)
    result = permute(op.Softmax(scores, axis=-1) @ values, [0, 2, 1, 3])
    return reshape(result, [batch, length, heads * values.static_size(3)]).to(query.dtype)
