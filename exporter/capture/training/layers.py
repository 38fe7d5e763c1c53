"""Layers in another form where they are differentiated, as autograd would fix a size or lean on a kernel's ways."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from exporter.capture.overrides.signatures import Function, Overrides, ToTensor
from exporter.capture.training import ctc, recurrent
from exporter.capture.training.products import PRODUCTS
from exporter.capture.training.second_order import TWICE_DIFFERENTIABLE
from exporter.torch_internals import FIXES_SIZES_OF_DIFFERENTIATED_PRODUCTS, LINEAR_CROSS_ENTROPY, below_autograd
from onnx_ops.core.arguments import leaves

_UPSAMPLERS = {"nearest": "upsample_nearest", "nearest-exact": "_upsample_nearest_exact"}


def _interpolate(
    function: ToTensor, input: Tensor, size: object = None, scale_factor: object = None, **options: object
) -> Tensor:
    mode, rank = options["mode"], input.ndim - 2
    if mode == "area":
        return function(input, size, scale_factor, **options)
    with below_autograd():
        sizes = function(input, size, scale_factor, **options).shape[2:]
    factor = None if options["recompute_scale_factor"] else scale_factor
    factors = factor if isinstance(factor, (list, tuple)) else [factor] * rank
    if mode in _UPSAMPLERS:
        return getattr(torch.ops.aten, f"{_UPSAMPLERS[mode]}{rank}d").default(input, sizes, *factors)
    name = f"_upsample_{mode}{rank}d_aa" if options["antialias"] else f"upsample_{mode}{rank}d"
    return getattr(torch.ops.aten, name).default(input, sizes, bool(options["align_corners"]), *factors)


def _of_columns(function: Function, *args: Tensor, **kwargs: Tensor) -> object:
    """For a contiguous matrix, a determinant's backward expects the LU factors of its transpose."""
    [matrix] = *args, *kwargs.values()
    return function(matrix.mT.contiguous().mT)


def _dense(function: ToTensor, *args: object, **kwargs: object) -> Tensor:
    return function(*args, **kwargs | {"sparse": False})


def _unchunked(function: ToTensor, *args: Tensor, weight: Tensor | None, **kwargs: object) -> Tensor:
    """The chunked op computes its gradients along with the loss, only to save memory."""
    if weight is not None and not args[2].is_floating_point():  # with labels, the classes' weights have no gradient
        weight = weight.detach()
    return function(*args, weight=weight, **kwargs | {"options": None})


def _unfused_on_gpu(function: Function, *args: object, **kwargs: object) -> object:
    """CUDA's kernels draw their dropout again in the backward pass, and pad a mask by the remainder of its size."""
    is_on_gpu = any(isinstance(leaf, Tensor) and leaf.is_cuda for leaf in leaves([args, kwargs]))
    with sdpa_kernel(SDPBackend.MATH) if is_on_gpu else contextlib.nullcontext():
        return function(*args, **kwargs)


def _where_differentiated(override: Function, usual: Function | None) -> Function:
    def choose(function: Function, *args: object, **kwargs: object) -> object:
        needs_gradient = (getattr(leaf, "requires_grad", False) for leaf in leaves([args, kwargs]))
        chosen = override if torch.is_grad_enabled() and any(needs_gradient) else usual
        return chosen(function, *args, **kwargs) if chosen else function(*args, **kwargs)

    return choose


_OVERRIDES: Overrides = {
    **(PRODUCTS if FIXES_SIZES_OF_DIFFERENTIATED_PRODUCTS else {}),
    F.interpolate: _interpolate,
    F.ctc_loss: ctc.ctc_loss,
    **dict.fromkeys((F.embedding, F.embedding_bag), _dense),
    LINEAR_CROSS_ENTROPY: _unchunked,
    **dict.fromkeys((torch.linalg.det, torch.linalg.slogdet), _of_columns),
    **{getattr(owner, name): _of_columns for owner in (torch, Tensor) for name in ("det", "logdet", "slogdet")},
    **{getattr(torch, name): functools.partial(recurrent.layers, cell) for name, cell in recurrent.CELLS.items()},
    **{
        getattr(torch, f"{name}_cell"): functools.partial(recurrent.one_step, cell)
        for name, cell in recurrent.CELLS.items()
    },
}


def differentiable(usual: Mapping[object, Function], *, twice: bool) -> Overrides:
    """The overrides that take the place of the usual ones."""
    attention = {
        function: functools.partial(_unfused_on_gpu, usual[function]) if function in usual else _unfused_on_gpu
        for function in (F.scaled_dot_product_attention, F.multi_head_attention_forward)
    }
    overrides = _OVERRIDES | attention | (TWICE_DIFFERENTIABLE if twice else {})
    return {function: _where_differentiated(override, usual.get(function)) for function, override in overrides.items()}
