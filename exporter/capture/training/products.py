"""Matrix products as `mm` and `bmm`, for versions of torch whose `matmul` fixes its sizes under autograd."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from exporter.capture.overrides.signatures import Overrides
from exporter.torch_internals import decompositions_of

_product = decompositions_of(torch.ops.aten.matmul.default)[0]  # the one in Python, which takes dynamic sizes


def _matmul(_: object, input: Tensor, other: Tensor) -> Tensor:
    return _product(input, other)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = _product(input, weight.t())
    return product if bias is None else product + bias.to(product.dtype)


PRODUCTS: Overrides = {
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), _matmul),
    F.linear: lambda _, *args, **kwargs: linear(*args, **kwargs),
}
