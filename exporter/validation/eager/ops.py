"""Reading the calls of ATen ops that a dispatch mode sees."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from onnx_ops.torch_internals import OpOverload, schema_of

# Runs one op: (op, args, kwargs) -> result.
Arithmetic = Callable[[OpOverload, tuple[Any, ...], dict[str, Any]], Any]


def as_written(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return op(*args, **kwargs)


def name_of(op: OpOverload) -> str:
    """The op without namespace and overload: "add_"."""
    return op.__name__.partition(".")[0]


def arguments_by_name(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    formals = schema_of(op).arguments
    defaults = {formal.name: formal.default_value for formal in formals if formal.has_default_value()}
    return defaults | dict(zip((formal.name for formal in formals), args, strict=False)) | kwargs


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from tensors_in(item)


def storages_of(value: object) -> list[torch.UntypedStorage]:
    return [tensor.untyped_storage() for tensor in tensors_in(value) if tensor.layout == torch.strided]
