"""Padding. Its amounts come in pairs from the last axis on, and a negative one crops."""

from collections.abc import Sequence

from onnx_ops.core import (
    AS_WELL,
    PARTWISE,
    Scalar,
    Size,
    Tensor,
    Value,
    aten,
    cast,
    largest,
    lowers,
    narrow,
    op,
    smallest,
)
from onnx_ops.core.complex import partwise


def pad_last(
    value: Value, before: Sequence[Size], after: Sequence[Size], mode: str = "constant", fill: Value | None = None
) -> Value:
    """Pad the last axes, which the amounts follow in order."""
    if all(amount == 0 for amount in (*before, *after)):
        return value
    untouched = [0] * (value.rank - len(before))
    return op.Pad(value, [*untouched, *before, *untouched, *after], fill, mode=mode)


def _sides(pad: Sequence[Size]) -> tuple[Sequence[Size], Sequence[Size]]:
    return pad[::2][::-1], pad[1::2][::-1]


@lowers(aten.constant_pad_nd, complex=AS_WELL)
def constant_pad(self: Tensor, pad: Sequence[Size], value: Scalar) -> Tensor:
    def pad_part(part: Value, fill: Value) -> Value:
        return pad_last(part, *_sides(pad), fill=fill)

    return partwise(pad_part, self, cast(value, self.dtype))


def _pad_then_crop(value: Value, pad: Sequence[Size], mode: str) -> Value:
    """Eager copies from the whole input, where ONNX would crop it first."""
    padded = pad_last(value, *_sides([largest(amount, 0) for amount in pad]), mode)
    return pad_last(padded, *_sides([smallest(amount, 0) for amount in pad]))


@lowers(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d, complex=PARTWISE)
def reflection_pad(self: Value, padding: Sequence[Size]) -> Value:
    return _pad_then_crop(self, padding, "reflect")


@lowers(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d, complex=PARTWISE)
def replication_pad(self: Value, padding: Sequence[Size]) -> Value:
    return _pad_then_crop(self, padding, "edge")


@lowers(aten._pad_circular, complex=PARTWISE)
def circular_pad(self: Value, pad: Sequence[Size]) -> Value:
    """By slices, as Pad's "wrap" is missing from opset 18 and fails on an empty batch."""
    result = pad_last(self, *_sides([smallest(amount, 0) for amount in pad]))
    before, after = _sides([largest(amount, 0) for amount in pad])
    for axis, (head, tail) in enumerate(zip(before, after, strict=True), start=-len(before)):
        pieces = [] if head == 0 else [narrow(result, axis, result.size(axis) - head)]
        pieces += [result] if tail == 0 else [result, narrow(result, axis, 0, tail)]
        result = op.Concat(*pieces, axis=axis) if len(pieces) > 1 else result
    return result


@lowers(aten.pad, complex=AS_WELL)
def pad(self: Tensor, pad: Sequence[Size], mode: str, value: Scalar | None) -> Tensor:
    if mode == "constant":
        return constant_pad(self, pad, 0 if value is None else value)
    return partwise(
        {"reflect": reflection_pad, "replicate": replication_pad, "circular": circular_pad}[mode], self, pad
    )
