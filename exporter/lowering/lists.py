"""Lists of tensors with a dynamic length."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import onnx_ir as ir

from onnx_ops.core import INT64, Size, Value, constant, op, permute, reshape
from onnx_ops.core.dtypes import DType
from onnx_ops.core.recorder import active


@dataclasses.dataclass(frozen=True)
class Items:
    """Either a sequence, or runs of tensors of one shape, each stacked.

    A run is what a Loop gathers in linear time. ONNX Runtime copies a sequence's entries at each insertion.
    """

    dtype: DType
    sequence: Value | None = None
    runs: tuple[Value, ...] = ()

    def extended(self, run: Value) -> Items:
        return dataclasses.replace(self, runs=(*self.runs, run))

    def inserted(self, item: Value, index: Size | None, *, is_uniform: bool) -> Items:
        """At the end, without an index."""
        if index is not None:
            return Items(self.dtype, self._typed("SequenceInsert", self.as_sequence(), item, constant(index, INT64)))
        if is_uniform and self.sequence is None:
            return self.extended(op.Unsqueeze(item, [0]))
        return Items(self.dtype, self._typed("SequenceInsert", self.as_sequence(), item))

    def without(self, index: Size) -> Items:
        return Items(self.dtype, self._typed("SequenceErase", self.as_sequence(), constant(index, INT64)))

    def as_sequence(self) -> Value:
        if self.sequence is not None:
            return self.sequence
        if not self.runs:
            return self._typed("SequenceEmpty", dtype=int(self.dtype))
        return self._typed("SplitToSequence", _joined(self.runs), axis=0, keepdims=0)

    def item(self, index: Size) -> Value:
        position = constant(index, INT64)
        if self.sequence is None:
            return op.Gather(_joined(self.runs), position, axis=0)
        return active().emit_foreign("", "SequenceAt", [self.sequence, position], {}, [self.dtype])[0]

    def joined(self, dim: int, stack: bool, shape: Sequence[Size]) -> Value:
        if self.sequence is not None:
            attributes = {"axis": dim, "new_axis": int(stack)}
            return active().emit_foreign("", "ConcatFromSequence", [self.sequence], attributes, [self.dtype])[0]
        whole = _joined(self.runs)
        moved = permute(whole, [*range(1, dim + 1), 0, *range(dim + 1, whole.rank)])
        return moved if stack else reshape(moved, shape)

    def _typed(self, op_type: str, *operands: Value, **attributes: int) -> Value:
        (sequence,) = active().emit_foreign("", op_type, operands, attributes, [None])
        sequence.type = sequence_type(self.dtype)
        return sequence


def sequence_type(dtype: DType) -> ir.SequenceType:
    return ir.SequenceType(ir.TensorType(dtype))


def _joined(runs: Sequence[Value]) -> Value:
    return runs[0] if len(runs) == 1 else op.Concat(*runs, axis=0).shaped([None, *runs[0].dims[1:]])
