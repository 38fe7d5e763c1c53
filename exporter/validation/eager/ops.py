"""Reading the calls of ATen ops that a dispatch mode sees."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch

from onnx_ops.core.arguments import leaves, map_leaves
from onnx_ops.torch_internals import OpOverload

Result = TypeVar("Result")
# Runs one op: (op, args, kwargs) -> result.
Arithmetic = Callable[[OpOverload, tuple[object, ...], dict[str, object]], Any]


def as_written(op: OpOverload, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    return op(*args, **kwargs)


def name_of(op: OpOverload) -> str:
    """The op without namespace and overload: "add_"."""
    return op.__name__.partition(".")[0]


def call_with(
    convert: Callable[[object], object], op: Callable[..., Result], args: Sequence[object], kwargs: Mapping[str, object]
) -> Result:
    return op(*map_leaves(convert, args), **map_leaves(convert, kwargs))


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    return (leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor))


def storages_of(value: object) -> list[torch.UntypedStorage]:
    return [tensor.untyped_storage() for tensor in tensors_in(value) if tensor.layout == torch.strided]
