"""The ways to lower a call by way of other ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from exporter.torch_internals import decompositions_of, python_kernel
from onnx_ops.torch_internals import OpOverload


def ways_to_decompose(target: OpOverload) -> Sequence[Callable[..., object]]:
    name = target.overloadpacket.__name__.removeprefix("_foreach_")
    name = "linalg_vector_norm" if target.overloadpacket is torch.ops.aten._foreach_norm else name
    if name == target.overloadpacket.__name__ or not hasattr(torch.ops.aten, name):
        body = None if target.namespace in ("aten", "prims") else python_kernel(target)
        return decompositions_of(target) or ([body] if body else [])

    def one_by_one(*args: object, **kwargs: object) -> list[object]:
        count = len(next(argument for argument in args if isinstance(argument, list)))
        columns = [argument if isinstance(argument, list) else [argument] * count for argument in args]
        if name == "linalg_vector_norm":  # its dtype goes by keyword
            columns, kwargs = columns[:2], kwargs | dict(zip(["dtype"], args[2:], strict=False))
        return [getattr(torch.ops.aten, name)(*row, **kwargs) for row in zip(*columns, strict=True)]

    return [one_by_one]
