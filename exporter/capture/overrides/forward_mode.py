"""Functions in another form under `jvp`, as their own forward derivatives would fix the sizes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad

from exporter.capture.overrides.signatures import Function, Overrides
from exporter.torch_internals import is_in_forward_mode


def _joined(function: Function, tensors: Sequence[Tensor], *args: object, **kwargs: object) -> object:
    """PyTorch would make the missing tangents itself, from plain sizes."""

    def with_tangent(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point() or forward_ad.unpack_dual(tensor).tangent is not None:
            return tensor
        return forward_ad.make_dual(own := tensor.clone(), torch.zeros_like(own))

    return function(list(map(with_tangent, tensors)), *args, **kwargs)


def _normalized(input: Tensor, axes: list[int], eps: float) -> Tensor:
    wide = input.to(torch.promote_types(input.dtype, torch.float32))
    centered = wide - wide.mean(axes, keepdim=True)
    return centered * (centered.square().mean(axes, keepdim=True) + eps).rsqrt()


def _affine(normalized: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    scaled = normalized if weight is None else normalized * weight
    return scaled if bias is None else scaled + bias


def _layer_norm(
    _: Function, input: Tensor, normalized_shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    return _affine(_normalized(input, list(range(-len(normalized_shape), 0)), eps), weight, bias).to(input.dtype)


def _group_norm(
    _: Function, input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    groups = input.unflatten(1, (num_groups, -1))
    normalized = _normalized(groups, list(range(2, groups.ndim)), eps).flatten(1, 2)
    weight, bias = (None if part is None else part.view(-1, *[1] * (input.ndim - 2)) for part in (weight, bias))
    return _affine(normalized, weight, bias).to(input.dtype)


_FORMS: Overrides = {
    **dict.fromkeys((torch.cat, torch.concat, torch.concatenate, torch.stack), _joined),
    F.layer_norm: _layer_norm,
    F.group_norm: _group_norm,
}


def _either(form: Function, usual: Function | None, function: Function, /, *args: object, **kwargs: object) -> object:
    chosen = form if is_in_forward_mode() else usual
    return chosen(function, *args, **kwargs) if chosen else function(*args, **kwargs)


def with_forward_mode(others: Overrides) -> Overrides:
    return others | {key: functools.partial(_either, form, others.get(key)) for key, form in _FORMS.items()}
