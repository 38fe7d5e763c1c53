"""The arithmetic and the memory traffic of one call of a node, counted from its shapes."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import onnx

_PRODUCT = re.compile("Attention|Conv|Einsum|Gemm|GRU|LSTM|MatMul|RNN")
_VIEWS = frozenset({"Flatten", "Identity", "If", "Loop", "Reshape", "Scan", "Shape", "Size", "Squeeze", "Unsqueeze"})
_PICKING = ("Gather", "Slice")  # they read no more than they write
_MOVING = (*_PICKING, "Cast", "Concat", "Constant", "Expand", "Memcpy", "Pad", "Reorder", "Split", "Tile", "Transpose")


class Operand(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    bits: int  # of an element

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * self.bits // 8


def is_product(op_type: str) -> bool:
    return bool(_PRODUCT.search(op_type))


def bytes_of(node: onnx.NodeProto, inputs: Sequence[Operand], outputs: Sequence[Operand]) -> int:
    if node.op_type in _VIEWS:
        return 0
    written = sum(operand.bytes for operand in outputs)
    return written + (written if node.op_type.startswith(_PICKING) else sum(operand.bytes for operand in inputs))


def flops_of(node: onnx.NodeProto, inputs: Sequence[Operand], outputs: Sequence[Operand]) -> int:
    """Two for each multiply-add of a product, and one for each element of any other arithmetic."""
    if node.op_type in _VIEWS or node.op_type.startswith(_MOVING) or not inputs or not outputs:
        return 0
    if is_product(node.op_type):
        try:
            return 2 * _multiply_adds(node, inputs, outputs)
        except (IndexError, ZeroDivisionError):  # a custom op with a familiar name, or an empty tensor
            return 0
    return max(inputs[0].size, outputs[0].size)


def _multiply_adds(node: onnx.NodeProto, inputs: Sequence[Operand], outputs: Sequence[Operand]) -> int:
    op, first, result = node.op_type, inputs[0], outputs[0]
    settings = {attribute.name: attribute for attribute in node.attribute}
    if "Conv" in op:
        weight = inputs[3 if op.startswith("QLinear") else 1]
        return (first if "Transpose" in op else result).size * math.prod(weight.shape[1:])
    if "Attention" in op:
        return _of_attention(node, inputs, outputs)
    if op == "Einsum":
        terms = settings["equation"].s.decode().replace(" ", "").partition("->")[0].split(",")
        return math.prod(_einsum_sizes(terms, inputs).values())
    if "MatMul" in op or "Gemm" in op:
        is_transposed = "transA" in settings and settings["transA"].i
        return result.size * first.shape[-2 if is_transposed else -1]
    return math.prod(first.shape[:2]) * (inputs[1].size + inputs[2].size)  # a recurrent layer


def _of_attention(node: onnx.NodeProto, inputs: Sequence[Operand], outputs: Sequence[Operand]) -> int:
    """The scores and the weighted sum, as if no mask hid any."""
    first, result = inputs[0], outputs[0]
    projects = node.op_type in ("Attention", "QAttention") and node.domain == "com.microsoft"
    if len(outputs) > 1 and len(outputs[1].shape) > 3:  # the keys with those of the cache
        keys = outputs[1].shape[-2]
    else:
        keys = first.shape[1] if projects or len(first.shape) == 5 else inputs[1].shape[-2]
    return 2 * result.size * keys + (first.size * inputs[1].shape[-1] if projects else 0)


def _einsum_sizes(terms: Sequence[str], inputs: Sequence[Operand]) -> dict[str | int, int]:
    """By label; the axes of an ellipsis are numbered from its end."""
    sizes: dict[str | int, int] = {}
    for term, operand in zip(terms, inputs, strict=False):
        before, _, after = term.partition("...")
        labels: list[str | int] = [*before, *range(len(operand.shape) - len(before + after), 0, -1), *after]
        for label, size in zip(labels, operand.shape, strict=False):
            sizes[label] = max(size, sizes.get(label, 0))
    return sizes
