"""Matrix products as `mm` and `bmm`, for versions of torch whose `matmul` fixes its sizes under autograd."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _product(left: Tensor, right: Tensor) -> Tensor:
    if left.ndim == 1:
        return _product(left.unsqueeze(0), right).squeeze(-min(right.ndim, 2))
    if right.ndim == 1:
        return _product(left, right.unsqueeze(1)).squeeze(-1)
    if right.ndim == 2:
        return left.flatten(0, -2).mm(right).unflatten(0, left.shape[:-1])
    batch = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    left, right = (one.expand(*batch, *one.shape[-2:]).flatten(0, -3) for one in (left, right))
    return left.bmm(right).unflatten(0, batch)


def _matmul(_: object, input: Tensor, other: Tensor) -> Tensor:
    return _product(input, other)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = _product(input, weight.t())
    return product if bias is None else product + bias.to(product.dtype)


PRODUCTS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), _matmul),
    F.linear: lambda _, *args, **kwargs: linear(*args, **kwargs),
}
