"""The rounding errors that arise inside a kernel, which no change to its operands would show."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from exporter.validation.eager.ops import tensors_in

Signs = Callable[[torch.Tensor], torch.Tensor]  # 1 or -1 at random for each element

_INEXACT = (torch.float32, torch.complex64, torch.float16, torch.bfloat16)
_EPSILON = torch.finfo(torch.float32).eps  # half-precision kernels add in float32 too
_PRODUCTS = re.compile(r"(add)?(mm|mv)|b(add)?b?mm|v?dot")
_MEANS = re.compile(r"mean|_?(adaptive_)?avg_pool\dd")
_NORMS = re.compile(r"_?(native|cudnn)_(batch|group|layer)_norm(_legit)?")
_RESAMPLING = re.compile(r"_?upsample_\w*(linear|cubic|lanczos)\w*")
_TRANSFORMS = re.compile(r"_fft_\w+|_?linalg_(?!vector_norm|cross)\w+|\w*(cholesky|solve)\w*")
_SHORT = (1 << 12) - 1  # a float32 whose bits under this mask are zero was most likely computed exactly


def add_kernel_errors(name: str, args: Sequence[Any], results: Any, signs: Signs) -> None:
    """Move an op's first result, in place, by as much as another sound kernel might."""
    result = next(tensors_in(results), None)
    if result is None or not result.numel() or result.dtype not in _INEXACT or result.layout != torch.strided:
        return
    if name == "_euclidean_dist" or (name == "_cdist_forward" and _uses_a_product(*args)):
        squares = args[0].square().sum(-1, keepdim=True) + args[1].square().sum(-1).unsqueeze(-2)
        result.square_().add_(signs(result) * squares, alpha=_EPSILON).clamp_(min=0).sqrt_()
        return
    if _PRODUCTS.fullmatch(name):
        error = _inexact(result) * max(4, math.sqrt(args[-1].shape[-min(2, args[-1].dim())]) / 8)
    elif _MEANS.fullmatch(name):
        error = _inexact(result) * max(4, math.sqrt(args[0].numel() / result.numel()) / 8)
    elif name == "_softmax_backward_data":  # each gradient less their weighted mean, which cancels
        error = 2 * args[1] * (args[0] * args[1]).abs().sum(args[2], keepdim=True)
    elif name == "_log_softmax_backward_data":
        error = 2 * args[1].exp() * args[0].abs().sum(args[2], keepdim=True)
    elif _NORMS.fullmatch(name) and results[1].numel():
        error = _error_of_statistics(name, result, *results[1:3])
    elif _RESAMPLING.fullmatch(name):
        slopes = (
            _slope(result, axis) * max(args[0].shape[axis], result.shape[axis]) for axis in range(2, result.dim())
        )
        error = torch.as_tensor(sum(slopes)) / 4
    elif _TRANSFORMS.fullmatch(name) and result.dim():  # every element is a sum over all of a signal or a matrix
        error = result.abs().mean(-1, keepdim=True)
    else:
        return
    result.add_(signs(result) * error.nan_to_num(nan=0, posinf=0), alpha=_EPSILON)


def _uses_a_product(first: torch.Tensor, second: torch.Tensor, p: float, mode: int | None) -> bool:
    return p == 2 and (mode == 1 or (not mode and max(first.shape[-2], second.shape[-2]) > 25))


def _inexact(result: torch.Tensor) -> torch.Tensor:
    """The magnitudes, but zero for counts and other short numbers."""
    if result.dtype != torch.float32:
        return result.abs()
    return result.abs() * (result.view(torch.int32) & _SHORT != 0)


def _error_of_statistics(name: str, result: torch.Tensor, mean: torch.Tensor, rstd: torch.Tensor) -> torch.Tensor:
    """A sum of n terms is off by about the root of n roundings. On a flat image that is all that a norm gives."""
    offset = (mean.float() * rstd.float()).abs()
    if "group" in name:
        offset = offset.repeat_interleave(result.shape[1] // offset.shape[1], 1)
    if "layer" not in name:
        offset = offset.view(*offset.shape, *[1] * (result.dim() - 2))
    return (offset + result.abs() / 4) * math.sqrt(result.numel() / mean.numel()) / 2


def _slope(result: torch.Tensor, axis: int) -> torch.Tensor:
    """A sample's place is rounded in proportion to the axis's length, and its value follows the image's slope."""
    wide = result.float()
    return torch.maximum((wide - wide.roll(1, axis)).abs(), (wide - wide.roll(-1, axis)).abs())
