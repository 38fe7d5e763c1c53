"""Finding values in a sorted sequence, or in any."""

from collections.abc import Callable, Sequence
from typing import Any

from onnx_ops.core import COMMON, INT32, INT64, Size, Value, aten, flatten, full, full_like, lowers, op, unsqueeze
from onnx_ops.ops.indexing.gathering import gather, take_slices
from onnx_ops.ops.joining import cat
from onnx_ops.ops.ordering.sorting import sort
from onnx_ops.ops.reductions.scans import doubling
from onnx_ops.ops.reductions.sums import any_

# Up to this many candidates, comparing with each takes fewer nodes than a search, and little memory.
_FEW = 64


def _bisect(sequence: Value, wanted: Value, lies_before: Callable[[Value], Value]) -> tuple[Value, Value]:
    """A binary search along the last axis: the first place whose element does not lie before, and that element."""
    length = sequence.size(-1)
    padded = cat([sequence, full([*sequence.sizes()[:-1], 1], 0, sequence.dtype)], -1)  # a search may end past it

    def element_at(place: Value) -> Value:
        return take_slices(padded, 0, place) if sequence.rank == 1 else gather(padded, -1, place)

    def halve(_: Size, start: Value, end: Value) -> Sequence[Value]:
        middle = op.Div(start + end, 2).shaped_like(wanted)
        onward = lies_before(element_at(middle)) & (middle < end)
        return [
            bound.shaped_like(wanted) for bound in (op.Where(onward, middle + 1, start), op.Where(onward, end, middle))
        ]

    place, _ = doubling(length + 1, [full_like(wanted, 0, INT64), full_like(wanted, length, INT64)], halve)
    return place, element_at(place)


@lowers(aten.searchsorted, promote=COMMON)
def searchsorted(
    sorted_sequence: Value,
    self: Value,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    sequence = sorted_sequence if sorter is None else gather(sorted_sequence, -1, sorter)
    right = right or side == "right"
    place, _ = _bisect(sequence, self, lambda element: ~(element > self if right else element >= self))  # NaN goes last
    return place.to(INT32 if out_int32 else INT64)


@lowers(aten.bucketize, promote=COMMON)
def bucketize(self: Value, boundaries: Value, **options: Any) -> Value:
    return searchsorted(boundaries, self, **options)


@lowers(aten.isin, promote=COMMON)
def isin(elements: Value, test_elements: Value, *, assume_unique: bool, invert: bool) -> Value:
    candidates = flatten(test_elements)
    count = candidates.size(0)
    if isinstance(count, int) and count <= _FEW:
        found = any_(op.Equal(unsqueeze(elements, [-1]), candidates), -1)
    else:
        place, nearest = _bisect(sort(candidates)[0], elements, lambda element: element < elements)
        found = op.Equal(nearest, elements) & (place < count)
    return ~found if invert else found
