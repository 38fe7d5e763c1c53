"""The geometry of a window that slides over the last axes of a tensor, shared by convolutions and pools."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from onnx_ops.core import Size, Value, arange, smallest, squeeze, unsqueeze

Sizes = Sequence[Size]


class Window(NamedTuple):
    """A window along one axis, which is padded `before` and `after`."""

    size: Size
    stride: Size
    before: Size
    after: Size
    dilation: Size

    @property
    def extent(self) -> Size:
        return (self.size - 1) * self.dilation + 1

    def steps(self, length: Size) -> Size:
        """How many times it fits along an axis."""
        return (length + (self.before + self.after - self.extent)) // self.stride + 1

    def starts(self, steps: Size) -> Value:
        """Where it begins at each step, counted from the start of the padding."""
        return arange(steps) * self.stride


def per_axis(sizes: Sizes, rank: int) -> list[Size]:
    """A lone size stands for every axis."""
    return list(sizes) * rank if len(sizes) == 1 else list(sizes)


def windows_of(kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes = (1,)) -> list[Window]:
    """No stride at all means that the windows lie side by side."""
    fields = (per_axis(field, len(kernel)) for field in (kernel, stride or kernel, padding, padding, dilation))
    return [Window(*axis) for axis in zip(*fields, strict=True)]


def pool_windows(
    input: Value, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> list[Window]:
    """Ceil mode becomes more padding at the end, as ONNX's own has changed its meaning between opsets."""
    windows = windows_of(kernel, stride, padding, dilation)
    if not ceil_mode:
        return windows
    return [_rounded_up(window, input.dims[axis]) for axis, window in enumerate(windows, start=-len(windows))]


def _rounded_up(window: Window, length: Any) -> Window:
    # Any step that fits in part counts, unless it would begin in the padding.
    longer = window._replace(after=smallest(window.after + window.stride, window.extent) - 1)
    return window if are_static([length], window) and longer.steps(length) == window.steps(length) else longer


def even_windows(input: Value, counts: Sizes) -> list[Window] | None:
    """The windows of an adaptive pool, if they are known to be all alike."""
    pairs: list[Any] = list(zip(input.dims[-len(counts) :], counts, strict=True))
    if not are_static(*pairs) or any(0 in (length, count) or length % count for length, count in pairs):
        return None
    return windows_of([length // count for length, count in pairs], [], [0])


def attributes_of(windows: Sequence[Window]) -> dict[str, list[Size]]:
    sizes, strides, before, after, dilations = map(list, zip(*windows, strict=True))
    return {"kernel_shape": sizes, "strides": strides, "pads": before + after, "dilations": dilations}


def are_static(*groups: Sequence[object]) -> bool:
    return all(isinstance(size, int) for group in groups for size in group)


def batched(function: Callable[[Value], Value], input: Value, spatial_rank: int) -> Value:
    """Call a function of a batch, also on an input that has no batch axis."""
    missing = range(spatial_rank + 2 - input.rank)
    return squeeze(function(unsqueeze(input, missing)), missing)


def along(vector: Value, axis: int, tensor: Value) -> Value:
    """Shape a vector, or a table, to broadcast against a tensor from this axis on."""
    return unsqueeze(vector, range(vector.rank, tensor.rank - axis % tensor.rank))
