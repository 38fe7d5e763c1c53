"""The ops that PyTorch has only on CUDA, each as the ops of every device that compute the same.

Most have no shape function, and they return workspaces that only their own backward reads. A call from Python is
replaced above autograd, which then never asks for that backward. The attention kernels have lowerings instead.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from exporter.capture.overrides.signatures import Function, Overrides

aten = torch.ops.aten
Ints = Sequence[int]

_RECURRENT = (torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru)  # by cuDNN's mode
_BILINEAR_WITH_ZEROS = 0, 0, True  # all that cuDNN's sampler does, with the corners aligned


def _convolve(
    input: Tensor, weight: Tensor, bias: Tensor | None, stride: Ints, padding: Ints, dilation: Ints, groups: int
) -> Tensor:
    return torch.convolution(input, weight, bias, stride, padding, dilation, False, [0] * (weight.ndim - 2), groups)


def _convolution(
    input: Tensor, weight: Tensor, padding: Ints, stride: Ints, dilation: Ints, groups: int, *_: bool
) -> Tensor:
    return _convolve(input, weight, None, stride, padding, dilation, groups)


def _transposed(
    input: Tensor, weight: Tensor, padding: Ints, extra: Ints, stride: Ints, dilation: Ints, groups: int, *_: bool
) -> Tensor:
    return torch.convolution(input, weight, None, stride, padding, dilation, True, extra, groups)


def _convolution_add_relu(
    input: Tensor,
    weight: Tensor,
    addend: Tensor,
    alpha: float | None,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    groups: int,
) -> Tensor:
    convolved = _convolve(input, weight, bias, stride, padding, dilation, groups)
    return convolved.add(addend, alpha=1 if alpha is None else alpha).relu()


def _depthwise(
    input: Tensor, weight: Tensor, _: Ints, bias: Tensor | None, stride: Ints, padding: Ints, dilation: Ints
) -> Tensor:
    return _convolve(input, weight, bias, stride, padding, dilation, input.shape[1])


def _recurrent(
    input: Tensor,
    weights: Sequence[Tensor],
    weights_per_layer: int,
    _flat: Tensor | None,
    hidden: Tensor,
    memory: Tensor | None,
    mode: int,
    _width: int,
    projection: int,
    layers: int,
    batch_first: bool,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_sizes: Ints,
    _dropout_state: Tensor | None,
) -> tuple[Tensor, ...]:
    state = hidden if memory is None else [hidden, memory]
    network = weights, weights_per_layer - bool(projection) == 4, layers, dropout, train, bidirectional
    packed = input, torch.tensor(batch_sizes, device="cpu"), state, *network
    output, hidden, *rest = _RECURRENT[mode](*(packed if batch_sizes else (input, state, *network, batch_first)))
    memory = rest[0] if rest else input.new_empty(0)
    return output, hidden, memory, input.new_empty(0, dtype=torch.uint8), input.new_empty(0)


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(
    given: Tensor, recalled: Tensor, memory: Tensor, input_bias: Tensor | None = None, hidden_bias: Tensor | None = None
) -> tuple[Tensor, ...]:
    admit, forget, candidate, emit = (_biased(given, input_bias) + _biased(recalled, hidden_bias)).chunk(4, 1)
    gates = admit, forget, candidate, emit = admit.sigmoid(), forget.sigmoid(), candidate.tanh(), emit.sigmoid()
    memory = forget * memory + admit * candidate
    return emit * memory.tanh(), memory, torch.cat(gates, 1)


def _gru_cell(
    given: Tensor, recalled: Tensor, hidden: Tensor, input_bias: Tensor | None = None, hidden_bias: Tensor | None = None
) -> tuple[Tensor, ...]:
    new, old = _biased(given, input_bias).chunk(3, 1), _biased(recalled, hidden_bias).chunk(3, 1)
    reset, keep = (new[0] + old[0]).sigmoid(), (new[1] + old[1]).sigmoid()
    candidate = (new[2] + reset * old[2]).tanh()
    return candidate + keep * (hidden - candidate), torch.cat([reset, keep, candidate, hidden, old[2]], 1)


def _fused_dropout(input: Tensor, kept_share: float, generator: torch.Generator | None = None) -> tuple[Tensor, Tensor]:
    kept = torch.empty_like(input).bernoulli_(kept_share, generator=generator)
    return input * kept / kept_share, kept.to(torch.uint8)


def per_channel(vector: Tensor, like: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (like.ndim - 2))


def _batch_statistics(input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    wide = input.to(torch.promote_types(input.dtype, torch.float32))
    variance, mean = torch.var_mean(wide, [0, *range(2, input.ndim)], correction=0)
    return mean, (variance + eps).rsqrt()


def _normalized(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, scale: Tensor, _eps: float
) -> Tensor:
    result = (input - per_channel(mean, input)) * per_channel(scale if weight is None else scale * weight, input)
    return (result if bias is None else result + per_channel(bias, input)).to(input.dtype)


def _wide_product(left: Tensor, right: Tensor, out_dtype: torch.dtype) -> Tensor:
    return left.to(out_dtype) @ right.to(out_dtype)


_BY_NAME: dict[str, Function] = {
    "cudnn_convolution": _convolution,
    "cudnn_convolution_transpose": _transposed,
    "cudnn_convolution_relu": lambda *operands: _convolve(*operands).relu(),
    "cudnn_convolution_add_relu": _convolution_add_relu,
    "_conv_depthwise2d": _depthwise,
    "conv_depthwise3d": _depthwise,
    "cudnn_grid_sampler": lambda input, grid: torch.grid_sampler_2d(input, grid, *_BILINEAR_WITH_ZEROS),
    "cudnn_grid_sampler_backward": lambda input, grid, grad: aten.grid_sampler_2d_backward(
        grad, input, grid, *_BILINEAR_WITH_ZEROS, [True, True]
    ),
    "cudnn_affine_grid_generator": lambda theta, *size: F.affine_grid(theta, list(size), align_corners=True),
    "_cudnn_rnn": _recurrent,
    "_cudnn_rnn_flatten_weight": lambda weights, *_: weights[0].new_empty(0),  # it moves them, and keeps their values
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_gru_cell": _gru_cell,
    "_fused_dropout": _fused_dropout,
    "_masked_scale": lambda input, mask, scale: input * mask * scale,
    "batch_norm_stats": _batch_statistics,
    "batch_norm_elemt": _normalized,
    "record_stream": lambda *_: None,
}

# By every name that a call can have: the function, the op, and its overload.
CUDA_KERNELS: Overrides = {
    aten.mm.dtype: _wide_product,
    aten.bmm.dtype: _wide_product,
    torch.Tensor.record_stream: _BY_NAME["record_stream"],
    **{
        function: equivalent
        for name, equivalent in _BY_NAME.items()
        for function in (getattr(torch, name, None), getattr(aten, name), getattr(aten, name).default)
        if function is not None
    },
}
