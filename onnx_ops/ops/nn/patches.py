"""Moving image patches into channels and back: unfold, fold and the shuffles."""

from collections.abc import Sequence

from onnx_ops.core import (
    INT64,
    PARTWISE,
    Size,
    Value,
    arange,
    aten,
    constant,
    flatten,
    full,
    lowers,
    op,
    permute,
    reshape,
    unsqueeze,
    volume,
)
from onnx_ops.ops.indexing.scattering import scatter_slices
from onnx_ops.ops.nn.padding import pad_last
from onnx_ops.ops.nn.windows import Sizes, Window, per_axis, windows_of


def take_patches(image: Value, windows: Sequence[Window]) -> Value:
    """[..., channels, *lengths] to [..., channels * window elements, steps]."""
    *batch, channels = image.sizes()[: -len(windows)]
    lengths = image.sizes()[-len(windows) :]
    steps = [window.steps(length) for window, length in zip(windows, lengths, strict=True)]
    lengths = _with_padding(lengths, windows)
    padded = pad_last(image, [window.before for window in windows], [window.after for window in windows])
    taken = op.Gather(reshape(padded, [*batch, channels, volume(lengths)]), _places(windows, lengths, steps), axis=-1)
    return reshape(taken, [*batch, channels * volume([window.size for window in windows]), volume(steps)])


def add_patches(patches: Value, windows: Sequence[Window], lengths: Sizes, steps: Sizes) -> Value:
    """The reverse of `take_patches`, adding up where patches overlap."""
    *batch, rows, columns = patches.sizes()
    elements, lengths = volume([window.size for window in windows]), _with_padding(lengths, windows)
    leading = [*batch, rows // elements]
    blank = full([*leading, volume(lengths)], 0, patches.dtype)
    terms = reshape(patches, [*leading, elements * columns])
    padded = reshape(scatter_slices(blank, -1, _places(windows, lengths, steps), terms, "add"), [*leading, *lengths])
    return pad_last(padded, [-window.before for window in windows], [-window.after for window in windows])


def _with_padding(lengths: Sizes, windows: Sequence[Window]) -> list[Size]:
    return [length + (window.before + window.after) for length, window in zip(lengths, windows, strict=True)]


def _places(windows: Sequence[Window], lengths: Sizes, steps: Sizes) -> Value:
    """Where each element of the window lies in the flattened image, at each step."""
    offsets = starts = constant(0, INT64)
    for window, length, count in zip(windows, lengths, steps, strict=True):
        offsets = unsqueeze(offsets * length, [-1]) + arange(window.size) * window.dilation
        starts = unsqueeze(starts * length, [-1]) + window.starts(count)
    return flatten(reshape(offsets, [-1, 1]) + flatten(starts))


@lowers(aten.im2col, complex=PARTWISE)
def im2col(self: Value, kernel_size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> Value:
    return take_patches(self, windows_of(per_axis(kernel_size, 2), stride, padding, dilation))


@lowers(aten.col2im, complex=PARTWISE)
def col2im(
    self: Value, output_size: Sizes, kernel_size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes
) -> Value:
    """By a scatter, as Col2Im takes only float32 and has no CUDA kernel."""
    windows, lengths = windows_of(per_axis(kernel_size, 2), stride, padding, dilation), per_axis(output_size, 2)
    steps = [window.steps(length) for window, length in zip(windows, lengths, strict=True)]
    return add_patches(self, windows, lengths, steps)


@lowers(aten.pixel_shuffle, complex=PARTWISE)
def pixel_shuffle(self: Value, upscale_factor: int) -> Value:
    if self.rank == 4 and self.dtype.is_floating_point():
        return op.DepthToSpace(self, blocksize=upscale_factor, mode="CRD")
    *batch, channels, height, width = self.sizes()
    planes, factor = [*batch, channels // upscale_factor**2], upscale_factor
    blocks = permute(reshape(self, [volume(planes), factor, factor, height, width]), [0, 3, 1, 4, 2])
    return reshape(blocks, [*planes, height * factor, width * factor])


@lowers(aten.pixel_unshuffle, complex=PARTWISE)
def pixel_unshuffle(self: Value, downscale_factor: int) -> Value:
    """SpaceToDepth orders the channels differently."""
    *batch, channels, height, width = self.sizes()
    factor, rows, columns = downscale_factor, height // downscale_factor, width // downscale_factor
    blocks = permute(reshape(self, [volume([*batch, channels]), rows, factor, columns, factor]), [0, 2, 4, 1, 3])
    return reshape(blocks, [*batch, channels * factor**2, rows, columns])


@lowers(aten.channel_shuffle, aten.native_channel_shuffle, complex=PARTWISE)
def channel_shuffle(self: Value, groups: Size) -> Value:
    batch, channels, *lengths = self.sizes()
    grouped = reshape(self, [batch, groups, channels // groups, volume(lengths)])
    return reshape(permute(grouped, [0, 2, 1, 3]), self.sizes())
