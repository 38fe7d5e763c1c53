"""Layers in plain ops, for a step that differentiates twice. PyTorch's second derivatives of these fix the batch."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from exporter.capture.overrides.cuda_kernels import per_channel
from exporter.capture.overrides.layers import batch_norm
from exporter.capture.overrides.signatures import Overrides, ToTensor
from exporter.torch_internals import below_autograd

Optional = Tensor | None


def _standardized(x: Tensor, axes: list[int], eps: float) -> Tensor:
    centred = x - x.mean(axes, keepdim=True)
    return centred * (centred.square().mean(axes, keepdim=True) + eps).rsqrt()


def _affine(x: Tensor, weight: Optional, bias: Optional) -> Tensor:
    x = x if weight is None else x * per_channel(weight, x)
    return x if bias is None else x + per_channel(bias, x)


def _norm(function: ToTensor, input: Tensor, *args: Any, **options: Any) -> Tensor:
    """A batch or instance norm."""
    options = dict(zip(("running_mean", "running_var"), args, strict=False)) | options
    is_batch = function is F.batch_norm
    with torch.no_grad(), below_autograd():  # for its running statistics alone
        batch_norm(function, input, **options) if is_batch else function(input, **options)
    if options["training" if is_batch else "use_input_stats"]:
        result = _standardized(input, [0] * is_batch + [*range(2, input.ndim)], options["eps"])
    else:
        mean, variance = (per_channel(options[name], input) for name in ("running_mean", "running_var"))
        result = (input - mean) * (variance + options["eps"]).rsqrt()
    return _affine(result, options["weight"], options["bias"])


def _group_norm(_: object, input: Tensor, num_groups: int, weight: Optional, bias: Optional, eps: float) -> Tensor:
    groups = input.unflatten(1, (num_groups, -1))
    return _affine(_standardized(groups, [*range(2, groups.ndim)], eps).flatten(1, 2), weight, bias)


def _convolution(function: ToTensor, input: Tensor, weight: Tensor, *args: Any, **options: Any) -> Tensor:
    """One for each group."""
    is_transposed = "transpose" in function.__name__
    last = ("output_padding", "groups", "dilation") if is_transposed else ("dilation", "groups")
    options = dict(zip(("bias", "stride", "padding", *last), args, strict=False)) | options
    groups, bias, axis = options.pop("groups", 1), options.pop("bias", None), 1 - weight.ndim
    biases = [None] * groups if bias is None else bias.chunk(groups)
    parts = zip(input.chunk(groups, axis), weight.chunk(groups), biases, strict=True)
    return torch.cat([function(*part, **options) for part in parts], axis)


TWICE_DIFFERENTIABLE: Overrides = {
    **dict.fromkeys((F.batch_norm, F.instance_norm), _norm),
    F.group_norm: _group_norm,
    **{getattr(F, f"{kind}{rank}d"): _convolution for kind in ("conv", "conv_transpose") for rank in (1, 2, 3)},
}
