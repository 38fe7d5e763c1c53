"""Choosing for each weight its levels and the ops that read it."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Sequence

import onnx_ir as ir

from exporter.graph.matching import made_by, present_inputs
from exporter.graph.origin import Origin
from exporter.passes.quantize.rounding import Grid
from exporter.passes.quantize.weights import WeightMatrix
from exporter.passes.target import Target

_BLOCKS = (128, 64, 32, 16)  # the longest allowed one that divides a row is taken
_MEAN_BITS = 5  # of an int4 model, scales included: what plain blocks of 32 with a float32 scale take
_WIDE_SHARE_FOR_SPEED = 0.025  # of a CPU decoder's weights, which it reads anew for every token
_MINOR_SHARE = 0.02  # of all the weights; a table this small costs little at 8 bits


class Ops(enum.Enum):
    PACKED = enum.auto()  # MatMulNBits and GatherBlockQuantized
    DEQUANTIZED = enum.auto()  # DequantizeLinear by blocks, before the float op
    INTEGER = enum.auto()  # a scale for each row; the inputs of products are rounded too, each row by its own scale
    STATIC = enum.auto()  # the same, with those inputs rounded to a fixed, symmetric range

    @property
    def rounds_inputs(self) -> bool:
        return self in (Ops.INTEGER, Ops.STATIC)


@dataclasses.dataclass(frozen=True)
class WeightForm:
    grid: Grid
    ops: Ops


def choose_forms(
    weights: Sequence[WeightMatrix], bits: int, target: Target, *, is_decoder: bool, is_static: bool
) -> dict[WeightMatrix, WeightForm]:
    """A weight whose rows no block divides is left out. With `is_static`, there are samples to find ranges on."""
    total = sum(map(_size, weights))
    for_speed = is_decoder and target.provider == "cpu" and bits == 4  # zero points would cost it a tenth of its speed
    forms = {}
    for weight in weights:
        columns, products = weight.shape[1], weight.read_by("Gemm", "MatMul")
        is_minor_table = not products and (bits == 8 or _size(weight) < _MINOR_SHARE * total)
        is_float32 = all(node.outputs[0].dtype == ir.DataType.FLOAT for node in products)
        # A decoder's activations have outliers, which one scale for a whole tensor does not survive.
        is_fixed = is_static and target.has_symmetric_ranges
        has_integer_products = bits == 8 and (target.has_integer_products or is_fixed) and not is_decoder and is_float32
        if bits == 4 and products and weight.read_by("Gather"):  # a tied embedding, whose errors count twice
            longest = 32
        else:
            longest = 128 if for_speed and columns > weight.shape[0] else 64
        block = next((size for size in _BLOCKS if size <= longest and columns % size == 0), None)
        if weight.read_by("Conv") or is_minor_table or has_integer_products:
            is_multiplied = products or (is_static and weight.read_by("Conv"))
            taps = math.prod(weight.parts[0].shape[2:]) if is_multiplied and target.has_integer_products else 0
            forms[weight] = WeightForm(Grid(8, columns, taps=taps), Ops.STATIC if is_fixed else Ops.INTEGER)
        elif block is not None:
            # A lookup's zero points fill whole bytes, so that no kernel can differ on where a row's start.
            has_zero_points = bits == 4 and not for_speed and not (weight.read_by("Gather") and columns // block % 2)
            ops = Ops.PACKED if target.has_runtime_ops else Ops.DEQUANTIZED
            forms[weight] = WeightForm(Grid(bits, block, has_zero_points), ops)
    if bits == 4:
        _widen_value_projections(forms, _WIDE_SHARE_FOR_SPEED * total if for_speed else total)
    return forms


def _widen_value_projections(forms: dict[WeightMatrix, WeightForm], most_weights: float) -> None:
    """For their size, these lose the most by rounding. They get 8 bits, first layer first, while there is room."""
    room = sum(_size(weight) * (_MEAN_BITS - form.grid.stored_bits) for weight, form in forms.items())
    for weight, form in forms.items():
        wide = Grid(8, form.grid.block)
        cost = _size(weight) * (wide.stored_bits - form.grid.stored_bits)
        fits = cost <= room and _size(weight) <= most_weights
        if form.grid.bits == 4 and fits and any(map(_makes_values, weight.read_by("Gemm", "MatMul"))):
            forms[weight] = WeightForm(wide, form.ops)
            room -= cost
            most_weights -= _size(weight)


def _makes_values(node: ir.Node) -> bool:
    """Whether its result, rearranged, is what an attention takes weighted means of."""
    for reader, index in (use for result in node.outputs for use in result.uses()):
        match reader.op_type:
            case "GroupQueryAttention" | "MultiHeadAttention" if index == 2 or reader.inputs[2] is None:
                return True
            case "MatMul" if index == 1 and Origin.of(reader).op.startswith("aten.scaled_dot_product_attention"):
                return made_by(reader.inputs[0], "Softmax") is not None
            case "Add" if any(term.is_initializer() for term in present_inputs(reader)) and _makes_values(reader):
                return True
            case "Cast" | "Concat" | "Reshape" | "Split" | "Transpose" if _makes_values(reader):
                return True
    return False


def _size(weight: WeightMatrix) -> int:
    return math.prod(weight.shape)
