"""Reading the calls of ATen ops that a dispatch mode sees."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from onnx_ops.torch_internals import OpOverload, schema_of

# Runs one op: (op, args, kwargs) -> result.
Arithmetic = Callable[[OpOverload, tuple[Any, ...], dict[str, Any]], Any]

_STATISTICS = ("running_mean", "running_var")  # batch norm writes these without saying so in its schema


def as_written(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return op(*args, **kwargs)


def name_of(op: OpOverload) -> str:
    """The op without namespace and overload: "add_"."""
    return op.__name__.partition(".")[0]


def arguments_by_name(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    formals = schema_of(op).arguments
    defaults = {formal.name: formal.default_value for formal in formals if formal.has_default_value()}
    return defaults | dict(zip((formal.name for formal in formals), args, strict=False)) | kwargs


def written_by(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[torch.Tensor]:
    schema = schema_of(op)
    if not (schema.is_mutable or "batch_norm" in schema.name):
        return
    given = arguments_by_name(op, args, kwargs)
    for parameter in schema.arguments:
        declared = parameter.alias_info is not None and parameter.alias_info.is_write
        if declared or (parameter.name in _STATISTICS and given.get("training")):
            yield from tensors_in(given.get(parameter.name))


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from tensors_in(item)


def storages_of(value: object) -> list[torch.UntypedStorage]:
    return [tensor.untyped_storage() for tensor in tensors_in(value) if tensor.layout == torch.strided]
