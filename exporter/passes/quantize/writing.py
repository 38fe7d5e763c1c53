"""Replacing the readers of a weight by ops on its integers."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from exporter.graph.constants import new_constant
from exporter.graph.editing import Builder, Editor
from exporter.graph.matching import dims_of
from exporter.passes.quantize.activations import MIDDLE, ROUNDS_ACTIVATIONS, Range, in_range, rounded_by_rows
from exporter.passes.quantize.forms import Ops
from exporter.passes.quantize.rounding import Rounded, pack
from exporter.passes.quantize.weights import WeightMatrix
from exporter.passes.target import Target

T = ir.DataType

_INT8_ACTIVATIONS = 4  # MatMulNBits' accuracy level, at which it rounds its input by blocks too


def write_weight(
    editor: Editor,
    weight: WeightMatrix,
    rounded: Rounded,
    ops: Ops,
    target: Target,
    input_ranges: Mapping[str, Range],
    *,
    static: bool,
) -> None:
    """`static` is for a convolution whose activations are quantized."""
    kinds: dict[Ops, type[_Packed | _Dequantized | _Integer]]
    kinds = {Ops.PACKED: _Packed, Ops.DEQUANTIZED: _Dequantized, Ops.INTEGER: _Integer, Ops.STATIC: _Integer}
    writer = kinds[ops](weight, rounded, target)
    for node in weight.readers:
        build, result, (first, second, *rest) = Builder(editor, node), node.outputs[0], node.inputs
        assert first is not None and second is not None
        if node.op_type == "Conv":
            assert isinstance(writer, _Integer)
            node.replace_input_with(1, writer.kernel(build, result.dtype, static=static))
        elif node.op_type == "Gather":
            editor.take_over(result, build.cast(writer.lookup(build, second), result.dtype))
        else:
            if isinstance(writer, _Integer) and ops is Ops.STATIC:
                product = writer.static_product(build, first, input_ranges.get(str(result.name)))
            else:
                product = writer.product(build, first)
            editor.take_over(result, build("Add", product, rest[0]) if any(rest) else product)


class _Stored:
    """A weight's constants. Each is made once, so a tied embedding is stored once."""

    def __init__(self, weight: WeightMatrix, rounded: Rounded, target: Target) -> None:
        self.weight, self.rounded, self.grid, self.target = weight, rounded, rounded.grid, target
        self.rows, self.columns = weight.shape
        # A product takes the transpose. A table has to keep its rows, and its product then gets a Transpose node.
        self.by_rows = bool(weight.read_by("Conv", "Gather"))

    def constant(self, role: str, array: np.ndarray, dtype: T | None) -> ir.Value:
        assert dtype is not None
        return new_constant(array.astype(dtype.numpy(), order="C", copy=False), f"{self.weight.name}.{role}", dtype)

    def oriented(self, array: np.ndarray) -> np.ndarray:
        return array if self.by_rows else array.T

    def transposed(self, build: Builder, matrix: ir.Value) -> ir.Value:
        return build("Transpose", matrix, perm=(1, 0)) if self.by_rows else matrix


class _Packed(_Stored):
    @functools.cached_property
    def constants(self) -> tuple[ir.Value, ir.Value, ir.Value | None]:
        rounded, zeros = self.rounded, pack(self.rounded.zeros, self.grid.bits)
        return (
            self.constant("codes", rounded.packed.reshape(*rounded.scales.shape, -1), T.UINT8),
            self.constant("scales", rounded.scales, self.weight.value.dtype),
            self.constant("zero_points", zeros, T.UINT8) if self.grid.has_zero_points else None,
        )

    @functools.cached_property
    def middle_zero_points(self) -> ir.Value:
        """Older CUDA builds take a lookup's missing zero points for 0. These are the same in every half of a byte."""
        middles = pack(np.full((1, 2), self.grid.middle, np.uint8), self.grid.bits)
        shape = pack(self.rounded.zeros, self.grid.bits).shape
        return self.constant("zero_points", np.full(shape, middles[0, 0]), T.UINT8)

    def product(self, build: Builder, x: ir.Value) -> ir.Value:
        codes, scales, zeros = self.constants
        settings = {"K": self.columns, "N": self.rows, "bits": self.grid.bits, "block_size": self.grid.block}
        product = build("com.microsoft::MatMulNBits", x, codes, build.cast(scales, x.dtype), zeros, **settings)
        if self.target.provider == "cpu":
            build.nodes[-1].attributes.add(ir.AttrInt64("accuracy_level", _INT8_ACTIVATIONS))
            build.nodes[-1].metadata_props[ROUNDS_ACTIVATIONS] = "1"
        return product

    def lookup(self, build: Builder, indices: ir.Value) -> ir.Value:
        codes, scales, zeros = self.constants
        if self.target.provider == "cpu":  # the op gives zeros for an index out of range, where Gather raises
            indices = build("Gather", build("Range", build.editor.constant(0, T.INT64), self.rows, 1), indices)
        if self.target.provider == "cuda" and zeros is None:
            zeros = self.middle_zero_points
        table, rows = build("Reshape", codes, [self.rows, -1]), build.editor.value(scales.dtype)
        settings = {"bits": self.grid.bits, "block_size": self.grid.block, "gather_axis": 0, "quantize_axis": 1}
        build.add("com.microsoft::GatherBlockQuantized", [table, indices, scales, zeros], [rows], **settings)
        return rows


class _Dequantized(_Stored):
    @functools.cached_property
    def constants(self) -> list[ir.Value]:
        rounded, dtype = self.rounded, T.UINT4 if self.grid.bits == 4 else T.UINT8
        return [
            self.constant("codes", self.oriented(rounded.codes()), dtype),
            self.constant("scales", self.oriented(rounded.scales), self.weight.value.dtype),
            self.constant("zero_points", self.oriented(rounded.zeros), dtype),
        ]

    def matrix(self, build: Builder) -> ir.Value:
        matrix = build.editor.value(self.weight.value.dtype)
        build.add("DequantizeLinear", self.constants, [matrix], axis=int(self.by_rows), block_size=self.grid.block)
        return matrix

    def product(self, build: Builder, x: ir.Value) -> ir.Value:
        product = build("MatMul", x, build.cast(self.transposed(build, self.matrix(build)), x.dtype))
        build.nodes[-1].metadata_props[ROUNDS_ACTIVATIONS] = "1"  # once ONNX Runtime has fused it into MatMulNBits
        return product

    def lookup(self, build: Builder, indices: ir.Value) -> ir.Value:
        return build("Gather", self.matrix(build), indices)


class _Integer(_Stored):
    @functools.cached_property
    def constants(self) -> tuple[ir.Value, ir.Value]:
        codes = (self.rounded.codes() ^ np.uint8(self.grid.middle)).view(np.int8)
        codes = self.oriented(codes.reshape(self.rows, *self.weight.parts[0].shape[1:]))
        scales = self.rounded.scales[:, 0]
        return self.constant("codes", codes, T.INT8), self.constant("scales", scales, self.weight.value.dtype)

    def product(self, build: Builder, x: ir.Value) -> ir.Value:
        codes, scales = self.constants
        rows, row_scales = rounded_by_rows(build, self._smoothed(build, x), self.columns)
        total, middle = build.editor.value(T.INT32), build.editor.constant(MIDDLE, T.UINT8)
        build.add("MatMulInteger", [rows, self.transposed(build, codes), middle], [total])
        build.nodes[-1].metadata_props[ROUNDS_ACTIVATIONS] = "1"
        # ONNX Runtime fuses the cast and the weights' scales into the product only beside a factor that it cannot fold.
        is_nan = build("IsNaN", build("ReduceSum", row_scales, keepdims=0))
        unit = build.cast(build("Equal", is_nan, is_nan), T.FLOAT)
        product = build("Mul", build.cast(total, T.FLOAT), build("Mul", unit, build.cast(scales, T.FLOAT)))
        return build("Mul", product, row_scales)

    def static_product(self, build: Builder, x: ir.Value, found: Range | None) -> ir.Value:
        x, matrix = self._smoothed(build, x), self._dequantized(build, axis=int(not self.by_rows))
        product = build("MatMul", x if found is None else in_range(build, x, found), self.transposed(build, matrix))
        build.nodes[-1].metadata_props[ROUNDS_ACTIVATIONS] = "1"
        return product

    def _smoothed(self, build: Builder, x: ir.Value) -> ir.Value:
        return x if self.rounded.input_scales is None else build("Mul", x, self.rounded.input_scales)

    def _dequantized(self, build: Builder, axis: int) -> ir.Value:
        (codes, scales), result = self.constants, build.editor.value(T.FLOAT)
        zeros = build.editor.constant(np.zeros(self.rows), T.INT8)
        build.add("DequantizeLinear", [codes, build.cast(scales, T.FLOAT), zeros], [result], axis=axis)
        return result

    def lookup(self, build: Builder, indices: ir.Value) -> ir.Value:
        codes, scales = self.constants
        rows = build.cast(build("Gather", codes, indices), T.FLOAT)
        return build("Mul", rows, build("Unsqueeze", build.cast(build("Gather", scales, indices), T.FLOAT), [-1]))

    def kernel(self, build: Builder, dtype: T | None, *, static: bool) -> ir.Value:
        if static:
            return self._dequantized(build, axis=0)
        codes, scales = self.constants[0], build.cast(self.constants[1], T.FLOAT)
        # ONNX Runtime folds this as it loads the file. It would run DequantizeLinear in every call.
        per_channel = build("Unsqueeze", scales, list(range(1, len(dims_of(codes)))))
        return build.cast(build("Mul", build.cast(codes, T.FLOAT), per_channel), dtype)
