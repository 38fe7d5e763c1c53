"""Keeping MultiHeadAttention from the CUDA kernels that reject its inputs or misread them."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from exporter.cuda.limits import MOST_ATTENTION_BATCH, has_unaligned_bias
from exporter.graph.editing import Builder, Operand
from exporter.graph.formulas import formula_rule
from exporter.graph.matching import attribute, dims_of, same
from exporter.graph.rewriting import rule
from onnx_ops.core import FLOAT, Value, arange, branch, op, permute, positions, reshape
from onnx_ops.core.recorder import active

T = ir.DataType
_OP = "com.microsoft::MultiHeadAttention"
_BIAS, _KEY_COUNTS, _ATTENTION_BIAS = 3, 4, 5  # among its inputs
_THREADS_A_BLOCK = 1024
_WIDEST_IN_A_HUGE_BATCH = 256  # hidden size


def _input(node: ir.Node, index: int) -> Operand:
    return node.inputs[index] if index < len(node.inputs) else None


def _set_input(build: Builder, node: ir.Node, index: int, value: ir.Value) -> None:
    node.resize_inputs(max(len(node.inputs), index + 1))
    build.editor.rewire(node, index, value)


@rule(_OP)
def _count_the_keys(build: Builder, node: ir.Node, query: ir.Value, key: ir.Value, *_: Operand) -> None:
    """Given how many keys each row has, it leaves alone the kernel that needs an aligned bias."""
    if has_unaligned_bias(node):
        memo, batch, keys = build.editor.in_scope, dims_of(query)[0], dims_of(key)[-2]
        name = _OP, batch, keys if isinstance(keys, int) or keys.value else key
        if name not in memo or not same(batch, batch):
            count = build("Reshape", build.vector([build.size(key, -2)]), [], dims=())
            memo[name] = [build("Expand", build.cast(count, T.INT32), [build.size(query, 0)], dims=[batch])]
        _set_input(build, node, _KEY_COUNTS, *memo[name])


@rule(_OP)
def _zero_bias(build: Builder, node: ir.Node, query: ir.Value, key: ir.Value, value: ir.Value, *_: Operand) -> None:
    """Where a token's heads need more than one block of threads, it reads the bias whether or not there is one."""
    widths, heads = [dims_of(one)[2:] for one in (query, key, value)], attribute(node, "num_heads")
    hidden = [width[0] for width in widths if len(width) == 1 and isinstance(width[0], int)]
    if _input(node, _BIAS) is None and len(hidden) == len(widths):
        most_at_once = 2 if query.dtype == T.BFLOAT16 else 4  # elements a thread
        if any(size > _THREADS_A_BLOCK * math.gcd(size // heads, most_at_once) for size in hidden):
            _set_input(build, node, _BIAS, build.editor.constant(np.zeros(sum(hidden)), query.dtype))


@rule(_OP)
def _scale_the_query(build: Builder, node: ir.Node, query: ir.Value, key: ir.Value, *_: Operand) -> None:
    """Its TensorRT kernel for float16 cross-attention always scales by the default."""
    may_be_chosen = not attribute(node, "unidirectional") and _input(node, _ATTENTION_BIAS) is None
    hidden, scale = dims_of(query)[-1], attribute(node, "scale")
    if may_be_chosen and scale and query.dtype == T.FLOAT16 and len(dims_of(key)) == 3 and isinstance(hidden, int):
        factor = scale * math.sqrt(hidden // attribute(node, "num_heads"))
        if not math.isclose(factor, 1, rel_tol=1e-6):
            build.editor.rewire(node, 0, build("Mul", query, factor, dims=query.shape))
            del node.attributes["scale"]


def _may_have_a_huge_batch(node: ir.Node) -> bool:
    """An If costs time in every call, so it is kept to windows of an input, and to narrow models."""
    (batch, _, hidden), graph = dims_of(node.inputs[0]), node.graph
    if isinstance(batch, int):
        return batch > MOST_ATTENTION_BATCH
    is_of_an_input = graph is not None and any(same(batch, dim) for one in graph.inputs for dim in dims_of(one))
    return not is_of_an_input or (isinstance(hidden, int) and hidden <= _WIDEST_IN_A_HUGE_BATCH)


@formula_rule(_OP)
def _unfused_in_a_huge_batch(node: ir.Node, query: Value, key: Value, value: Value, *others: Value | None) -> Value:
    """Its kernels put the batch on an axis of the grid that ends at 65,535."""
    heads, bias = attribute(node, "num_heads"), (*others, None, None, None)[_ATTENTION_BIAS - 3]
    batch, length, _ = query.sizes()

    def split(x: Value) -> Value:
        if x.rank == 3:
            x = permute(reshape(x, [batch, x.size(1), heads, x.static_size(2) // heads]), [0, 2, 1, 3])
        return x.to(FLOAT)

    def unfused() -> list[Value]:
        queries, keys, values = split(query), split(key), split(value)
        scores = queries * (attribute(node, "scale") or queries.static_size(3) ** -0.5) @ permute(keys, [0, 1, 3, 2])
        scores = scores if bias is None else scores + bias.to(FLOAT)
        if attribute(node, "unidirectional"):
            scores = op.Where(positions(queries, 2) >= arange(keys.size(2)), scores, -math.inf)
        result = permute(op.Softmax(scores, axis=-1) @ values, [0, 2, 1, 3])
        return [reshape(result, [batch, length, heads * values.static_size(3)]).to(query.dtype)]

    def fused() -> list[Value]:
        attributes = dict(node.attributes)
        (result,) = active().emit_foreign(
            node.domain, node.op_type, [query, key, value, *others], attributes, [query.dtype]
        )
        return [result.shaped(dims_of(node.outputs[0]))]

    return (unfused() if isinstance(batch, int) else branch(batch <= MOST_ATTENTION_BATCH, fused, unfused))[0]


ATTENTION_WORKAROUNDS = [
    _count_the_keys,
    _zero_bias,
    _scale_the_query,
    _unfused_in_a_huge_batch.only_if(_may_have_a_huge_batch),
]
