"""Quicker forms of a max pool that keeps NaN and -inf.

ONNX Runtime's MaxPool skips NaN, and raises -inf to the lowest finite number. The op library finds both with a second
pool, of comparisons. That takes ten times as long as one pool, and takes a network out of the runtime's blocked layout.
"""

from __future__ import annotations

import math
from typing import Any

import onnx_ir as ir

from exporter.graph import patterns
from exporter.graph.editing import Builder
from exporter.graph.formulas import build_formula
from exporter.graph.matching import dims_of, made_by, number, present_inputs
from exporter.graph.patterns import Pattern, variables
from exporter.graph.rewriting import rule
from onnx_ops.core import BFLOAT16, FLOAT, FLOAT16, Value, full, narrow, op, permute, reshape
from onnx_ops.core.dtypes import HALVES, widened

IMAGES, _NAN = variables(2)
PLAIN_POOL = patterns.op.MaxPool(IMAGES)
_KINDS = patterns.op.MaxPool(
    patterns.op.Cast(patterns.op.Greater(IMAGES, -math.inf)) + patterns.op.Cast(patterns.op.IsNaN(IMAGES)) * 2
)
EXACT_POOL = Pattern(
    "Where", Pattern("Greater", _KINDS, 1), _NAN, Pattern("Where", Pattern("Less", _KINDS, 1), -math.inf, PLAIN_POOL)
)

_NEVER_NEGATIVE = ("Abs", "Exp", "HardSigmoid", "Relu", "Sigmoid", "Softmax")
_KEEP_SIGNS = ("Add", "AveragePool", "Concat", "MaxPool")
_WIDEST_TILE = 8
_LONGEST_SEARCH = 6  # nodes


@rule("Where")
def quick_max_pool(
    build: Builder, node: ir.Node, *_: ir.Value, can_branch: bool, rounds_activations: bool
) -> ir.Value | list[ir.Value] | None:
    """With `can_branch`, a pool outside the blocked layout is left for `branch_on_special_values`."""
    found = EXACT_POOL.match(node.outputs[0])
    if found is None or (pool := found[PLAIN_POOL].producer()) is None:
        return None
    images, window = found[IMAGES], {name: attribute.value for name, attribute in pool.attributes.items()}
    is_convolved = _follows_convolution(images)
    if is_convolved and rounds_activations:  # to integers, which have no NaN
        return found[PLAIN_POOL]
    if can_branch and images.dtype not in HALVES and not (is_convolved and len(window["kernel_shape"]) == 2):
        return None
    if _tiles_a_row(images, window):
        return build_formula(build, lambda x: _maxima_of_tiles(x, *window["kernel_shape"]), images)
    return build_formula(build, lambda x: _pool_and_sums(x, window, not _is_never_negative(images)), images)


@rule("GlobalAveragePool")
def mean_outside_a_network(build: Builder, node: ir.Node, images: ir.Value) -> ir.Value | None:
    """For this op alone, ONNX Runtime would copy the images into its blocked layout and back."""
    axes = list(range(2, len(dims_of(images))))
    return build("ReduceMean", images, axes) if axes and not _follows_convolution(images) else None


def _tiles_a_row(images: ir.Value, window: dict[str, Any]) -> bool:
    (size, *others), length = window["kernel_shape"], dims_of(images)[-1]
    is_plain = not any(window["pads"]) and set(window.get("dilations", [1])) == {1}
    return not others and is_plain and window["strides"][0] == size <= _WIDEST_TILE and isinstance(length, int)


def _maxima_of_tiles(rows: Value, size: int) -> Value:
    """Max keeps NaN and -inf by itself."""
    count = rows.static_size(-1) // size
    tiles = permute(reshape(narrow(rows, -1, 0, count * size), [-1, size]), [1, 0])
    return reshape(op.Max(*op.Split(tiles, axis=0, num_outputs=size)), [*rows.sizes()[:-1], count])


def _pool_and_sums(images: Value, window: dict[str, Any], is_signed: bool) -> Value | None:
    """Terms of one sign cannot cancel, so the Relu of their negated sum is 0 unless one of them is NaN.

    Halving makes room below the finite numbers, so that doubling the lowest one gives -inf back.
    """
    if widened(images.dtype) != FLOAT:
        return None
    if images.dtype == BFLOAT16 or (images.dtype == FLOAT16 and is_signed):  # it has no pool, or halves inexactly
        pooled = _pool_and_sums(images.to(FLOAT), window, is_signed)
        return None if pooled is None else pooled.to(images.dtype)
    channels, kernel = images.dims[1], window["kernel_shape"]
    is_blocked = len(kernel) == 2 and isinstance(channels, int)  # there, Conv stays in the layout; Mul and Neg do not

    def depthwise(x: Value, weight: float, sizes: list[int], **geometry: object) -> Value:
        return op.Conv(x, full([x.size(1), 1, *sizes], weight, x.dtype), group=channels, **geometry)

    if not is_blocked and set(window.pop("dilations", [1])) != {1}:
        return None
    if is_signed:
        images = depthwise(images, 0.5, [1, 1]) if is_blocked else images * 0.5
    maxima, terms = op.MaxPool(images, **window)[0], op.Relu(images) if is_signed else images
    if is_blocked:
        negated = depthwise(terms, -1, kernel, **window)
    else:
        negated = -op.AveragePool(terms, count_include_pad=1, **window)
    return (maxima + maxima if is_signed else maxima) + op.Relu(negated)


def _follows_convolution(value: ir.Value) -> bool:
    """Where ends the search, as it is how masks write -inf."""
    node = value.producer()
    while node is not None and node.op_type not in ("Conv", "Where") and node.inputs and node.inputs[0] is not None:
        node = node.inputs[0].producer()
    return node is not None and node.op_type == "Conv"


def _is_never_negative(value: ir.Value, depth: int = _LONGEST_SEARCH) -> bool:
    if (clip := made_by(value, "Clip")) is not None:
        bounds = [number(bound) for bound in present_inputs(clip)[1:]]
        return len(bounds) == 2 and all(bound is not None and bound >= 0 for bound in bounds)
    if depth and (node := made_by(value, *_KEEP_SIGNS)) is not None:
        return all(_is_never_negative(operand, depth - 1) for operand in present_inputs(node))
    return made_by(value, *_NEVER_NEGATIVE) is not None
