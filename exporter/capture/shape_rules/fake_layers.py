"""The shapes of layers whose usual fake implementations fix a dynamic size, or read one out of a tensor."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch

from onnx_ops.core.arguments import bind
from onnx_ops.torch_internals import OpOverload

aten = torch.ops.aten


def _rnn(input: torch.Tensor, hx: torch.Tensor | Sequence[torch.Tensor], *options: object) -> tuple[torch.Tensor, ...]:
    *_, bidirectional, batch_first = options
    batch, time = input.shape[:2] if batch_first else input.shape[1::-1]
    output, *state = _recurrent_results(input, (time, batch), hx, bidirectional)
    return output.transpose(0, 1) if batch_first else output, *state


def _packed_rnn(
    data: torch.Tensor, batch_sizes: torch.Tensor, hx: torch.Tensor | Sequence[torch.Tensor], *options: object
) -> tuple[torch.Tensor, ...]:
    return _recurrent_results(data, data.shape[:1], hx, bidirectional=options[-1])


def _recurrent_results(
    input: torch.Tensor, steps: Sequence[int], hx: torch.Tensor | Sequence[torch.Tensor], bidirectional: object
) -> tuple[torch.Tensor, ...]:
    state = [hx] if isinstance(hx, torch.Tensor) else hx
    output = input.new_empty((*steps, state[0].shape[-1] * (2 if bidirectional else 1)))
    return output, *(part.new_empty(part.shape) for part in state)


def _ctc_loss(*args: object, **kwargs: object) -> torch.Tensor:
    named = bind(aten.ctc_loss.Tensor, args, kwargs)
    return named["log_probs"].new_empty(() if named["reduction"] else named["log_probs"].shape[1:-1])


def _cross_entropy(*args: object, **kwargs: object) -> torch.Tensor:
    logits, target, weight, reduction, *_ = bind(aten.cross_entropy_loss.default, args, kwargs).values()
    dtypes = [tensor.dtype for tensor in (logits, target, weight) if tensor is not None and tensor.is_floating_point()]
    shape = () if reduction or logits.ndim == 1 else (logits.shape[0], *logits.shape[2:])
    return logits.new_empty(shape, dtype=functools.reduce(torch.promote_types, dtypes))


def _max_pool1d(*args: object, **kwargs: object) -> torch.Tensor:
    return aten.max_pool1d_with_indices(*args, **kwargs)[0]


def _affine_grid(theta: torch.Tensor, size: Sequence[int], align_corners: bool) -> torch.Tensor:
    return theta.new_empty((size[0], *size[2:], len(size) - 2))


def _cdist(x1: torch.Tensor, x2: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
    return x1.new_empty((*torch.broadcast_shapes(x1.shape[:-2], x2.shape[:-2]), x1.shape[-2], x2.shape[-2]))


LAYER_SHAPES: dict[OpOverload, Callable[..., object]] = {
    **dict.fromkeys((aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input), _rnn),
    **dict.fromkeys((aten.lstm.data, aten.gru.data, aten.rnn_tanh.data, aten.rnn_relu.data), _packed_rnn),
    aten._convolution.default: lambda *args: aten.convolution(*args[:9]),  # torch 2.11 takes only static sizes
    aten.cdist.default: _cdist,
    aten.pdist.default: lambda self, *_: self.new_empty(self.shape[0] * (self.shape[0] - 1) // 2),
    aten.cross_entropy_loss.default: _cross_entropy,
    aten.ctc_loss.Tensor: _ctc_loss,
    aten.max_pool1d.default: _max_pool1d,
    aten.affine_grid_generator.default: _affine_grid,
    **{
        getattr(aten, f"{name}_backward").default: lambda grad, _, input_size, *__, **___: grad.new_empty(input_size)
        for name in ("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d")
    },
}
