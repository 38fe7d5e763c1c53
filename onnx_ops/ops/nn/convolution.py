"""Convolutions: ONNX's own where ONNX Runtime has a kernel, else a product of the weights and the patches."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from onnx_ops.core import (
    AS_WELL,
    DOUBLE,
    Complex,
    Size,
    Tensor,
    Value,
    aten,
    lowers,
    move_axis,
    op,
    permute,
    reshape,
    volume,
)
from onnx_ops.core.complex import partwise
from onnx_ops.ops.linalg.matmul import matmul
from onnx_ops.ops.nn.padding import pad_last
from onnx_ops.ops.nn.patches import add_patches, take_patches
from onnx_ops.ops.nn.windows import Sizes, Window, along, are_static, attributes_of, batched, per_axis, windows_of
from onnx_ops.ops.reductions.sums import sum_


@lowers(aten.conv1d, aten.conv2d, aten.conv3d, aten._convolution_mode, complex=AS_WELL)
def conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: Size,
) -> Tensor:
    windows = windows_of(weight.sizes()[2:], stride, [0] if isinstance(padding, str) else padding, dilation)
    if padding == "same":
        windows = [window._replace(before=(window.extent - 1) // 2, after=window.extent // 2) for window in windows]
    return _apply(functools.partial(_forward, windows=windows, groups=groups), input, weight, bias)


@lowers(aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d, complex=AS_WELL)
def conv_transpose(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    output_padding: Sizes,
    groups: Size,
    dilation: Sizes,
) -> Tensor:
    windows = windows_of(weight.sizes()[2:], stride, padding, dilation)
    extra = per_axis(output_padding, len(windows))
    return _apply(functools.partial(_transposed, windows=windows, groups=groups, extra=extra), input, weight, bias)


@lowers(aten.convolution, aten._convolution, complex=AS_WELL)
def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: Size,
    *backend_flags: bool,
) -> Tensor:
    if transposed:
        return conv_transpose(input, weight, bias, stride, padding, output_padding, groups, dilation)
    return conv(input, weight, bias, stride, padding, dilation, groups)


@lowers(aten.conv_tbc)
def conv_tbc(self: Value, weight: Value, bias: Value, pad: int) -> Tensor:
    result = conv(move_axis(self, 0, 2), permute(weight, [2, 1, 0]), bias, [1], [pad], [1], 1)
    return partwise(move_axis, result, 2, 0)


@lowers(aten.convolution_backward)
def convolution_backward(
    grad_output: Value,
    input: Value,
    weight: Value,
    bias_sizes: Sizes | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: Size,
    output_mask: Sequence[bool],
) -> list[Tensor | None]:
    windows = windows_of(weight.sizes()[2:], stride, padding, dilation)
    image, features = (grad_output, input) if transposed else (input, grad_output)
    lengths, steps = image.sizes()[2:], features.sizes()[2:]
    slack = [length - reach for length, reach in zip(lengths, _reaches(windows, steps), strict=True)]
    exact = [window._replace(after=window.after - spare) for window, spare in zip(windows, slack, strict=True)]
    patches = _in_groups(take_patches(image, exact), groups)
    if transposed:
        for_input = reshape(_filter_patches(patches, weight, groups), input.sizes())
    else:
        for_input = _transposed(features, weight, None, windows, groups, slack)
    for_weight = partwise(reshape, sum_(_in_groups(features, groups) @ move_axis(patches, -1, -2), 0), weight.sizes())
    for_bias = sum_(grad_output, [0, *range(2, grad_output.rank)])
    return [
        found if wanted else None for found, wanted in zip((for_input, for_weight, for_bias), output_mask, strict=True)
    ]


def _apply(convolve: Callable[..., Value], input: Tensor, weight: Any, bias: Any) -> Tensor:
    """Extend a convolution of real batches to complex tensors, and to inputs without a batch axis."""

    def real(image: Value, kernel: Value, shift: Value | None = None) -> Value:
        return batched(lambda batch: convolve(batch, kernel, shift), image, kernel.rank - 2)

    if not isinstance(input, Complex):
        return real(input, weight, bias)
    return Complex(
        real(input.real, weight.real, bias and bias.real) - real(input.imag, weight.imag),
        real(input.real, weight.imag, bias and bias.imag) + real(input.imag, weight.real),
    )


def _has_kernel(weight: Value, windows: Sequence[Window], groups: Size) -> bool:
    fixed = are_static([groups], *((window.stride, window.dilation) for window in windows))
    return fixed and weight.dtype.is_floating_point() and weight.dtype != DOUBLE and 0 not in weight.dims


def _native(
    convolve: Callable[..., Value], inputs: Sequence[object], windows: Sequence[Window], groups: Size, **more: object
) -> Value:
    attributes = attributes_of(windows)
    if not are_static(attributes["kernel_shape"]):
        del attributes["kernel_shape"]
    return convolve(*inputs, group=groups, **attributes, **more)


def _forward(input: Value, weight: Value, bias: Value | None, windows: Sequence[Window], groups: Size) -> Value:
    if _has_kernel(weight, windows, groups):
        before, after = [window.before for window in windows], [window.after for window in windows]
        if not are_static(before, after):
            input, windows = pad_last(input, before, after), _unpadded(windows)
        return _native(op.Conv, [input, weight, bias], windows, groups)
    steps = [window.steps(input.size(axis)) for axis, window in enumerate(windows, start=2)]
    product = _filter_patches(_in_groups(take_patches(input, windows), groups), weight, groups)
    return _add_bias(reshape(product, [input.size(0), weight.size(0), *steps]), bias)


def _filter_patches(patches: Value, weight: Value, groups: Size) -> Value:
    filters, *footprint = weight.sizes()
    return matmul(reshape(weight, [groups, filters // groups, volume(footprint)]), patches)


def _transposed(
    input: Value, weight: Value, bias: Value | None, windows: Sequence[Window], groups: Size, extra: Sizes
) -> Value:
    if _has_kernel(weight, windows, groups):
        pairs = list(zip(windows, extra, strict=True))
        if all(are_static([window.before, more]) and more < window.stride for window, more in pairs):
            return _native(op.ConvTranspose, [input, weight, bias], windows, groups, output_padding=list(extra))
        whole = _native(op.ConvTranspose, [input, weight], _unpadded(windows), groups)
        grown = pad_last(whole, [0] * len(extra), extra)
        return _add_bias(pad_last(grown, [-window.before for window in windows], [-w.after for w in windows]), bias)
    (batch, channels, *steps), footprint = input.sizes(), volume(weight.sizes()[1:])
    matrices = move_axis(reshape(weight, [groups, channels // groups, footprint]), -1, -2)
    patches = reshape(matmul(matrices, _in_groups(input, groups)), [batch, groups * footprint, volume(steps)])
    lengths = [reach + more for reach, more in zip(_reaches(windows, steps), extra, strict=True)]
    return _add_bias(add_patches(patches, windows, lengths, steps), bias)


def _reaches(windows: Sequence[Window], steps: Sizes) -> list[Size]:
    """The shortest axes along which the windows take so many steps."""
    return [(n - 1) * w.stride + w.extent - w.before - w.after for w, n in zip(windows, steps, strict=True)]


def _unpadded(windows: Sequence[Window]) -> list[Window]:
    return [window._replace(before=0, after=0) for window in windows]


def _in_groups(features: Value, groups: Size) -> Value:
    batch, channels, *lengths = features.sizes()
    return reshape(features, [batch, groups, channels // groups, volume(lengths)])


def _add_bias(features: Value, bias: Value | None) -> Value:
    return features if bias is None else features + along(bias, 1, features)
