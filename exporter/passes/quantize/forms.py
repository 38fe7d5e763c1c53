"""Choosing for each weight its levels and the ops that read it."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Sequence

import onnx_ir as ir

from exporter.passes.quantize.rounding import Grid
from exporter.passes.quantize.weights import Weight

_BLOCKS = (64, 32, 16)  # the first that divides a row is taken
_MINOR_SHARE = 0.02  # of all the weights; a table this small costs little at 8 bits


class Ops(enum.Enum):
    PACKED = enum.auto()  # MatMulNBits and GatherBlockQuantized
    DEQUANTIZED = enum.auto()  # DequantizeLinear by blocks, before the float op
    INTEGER = enum.auto()  # a scale for each row; the inputs of products are rounded too


@dataclasses.dataclass(frozen=True)
class Form:
    grid: Grid
    ops: Ops


def choose_forms(weights: Sequence[Weight], bits: int, target: str, *, is_decoder: bool) -> dict[Weight, Form]:
    """A weight whose rows no block divides is left out."""
    total = sum(weight.shape[0] * weight.shape[1] for weight in weights)
    forms = {}
    for weight in weights:
        (rows, columns), products = weight.shape, weight.read_by("Gemm", "MatMul")
        is_minor_table = not products and (bits == 8 or rows * columns < _MINOR_SHARE * total)
        # A decoder's activations have outliers, which one scale for a whole tensor does not survive.
        has_integer_products = bits == 8 and target != "cuda" and not is_decoder and all(map(_is_float32, products))
        is_tied = bool(products and weight.read_by("Gather"))
        block = next((size for size in _BLOCKS[is_tied and bits == 4 :] if columns % size == 0), None)
        if weight.read_by("Conv") or is_minor_table or has_integer_products:
            forms[weight] = Form(Grid(8, columns), Ops.INTEGER)
        elif block is not None:
            # A lookup's zero points fill whole bytes, so that no kernel can differ on where a row's start.
            has_zero_points = bits == 4 and not (weight.read_by("Gather") and columns // block % 2)
            ops = Ops.DEQUANTIZED if target == "portable" else Ops.PACKED
            forms[weight] = Form(Grid(bits, block, has_zero_points), ops)
    return forms


def _is_float32(node: ir.Node) -> bool:
    return node.outputs[0].dtype == ir.DataType.FLOAT
