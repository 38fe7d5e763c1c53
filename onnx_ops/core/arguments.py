"""The arguments of an ATen call, lined up with its schema."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch

from onnx_ops.torch_internals import OpOverload, schema_of

Named: TypeAlias = Mapping[str, Any]  # a call's arguments by name; the schema gives their types


@dataclasses.dataclass(frozen=True)
class Formal:
    """A parameter of an op's schema."""

    name: str
    default: object
    keyword_only: bool
    is_operand: bool  # takes part in type promotion unless the lowering says otherwise
    is_written: bool
    list_length: int | None  # for a list of ints, how many a lone int stands for


@functools.cache
def formals_of(target: OpOverload) -> tuple[Formal, ...]:
    return tuple(map(_formal, schema_of(target).arguments))


def _formal(argument: Any) -> Formal:  # the stubs of torch.Argument lack `N`
    kind = str(argument.type).removeprefix("Optional[")
    default = argument.default_value if argument.has_default_value() else None
    if default is not None and any(enum in str(argument.real_type) for enum in _ENUMS):
        default = _enum_default(argument)
    numeric = kind.startswith(("Tensor", "List[Tensor", "number"))
    return Formal(
        name=argument.name,
        default=default,
        keyword_only=argument.kwarg_only,
        is_operand=numeric and default is None and not argument.kwarg_only,
        is_written=argument.alias_info is not None and argument.alias_info.is_write,
        list_length=(argument.N or 1) if kind.startswith("List[int") else None,
    )


# A schema gives defaults of these types as bare numbers.
_ENUMS: dict[str, dict[object, object]] = {
    "ScalarType": {4: torch.int64, 6: torch.float32},
    "MemoryFormat": {0: torch.contiguous_format, 1: torch.preserve_format},
    "Layout": {0: torch.strided},
}


def _enum_default(argument: torch.Argument) -> object:
    members = next(members for enum, members in _ENUMS.items() if enum in str(argument.real_type))
    return members.get(argument.default_value, argument.default_value)


def bind(target: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, Any]:
    """Every argument by name, in the schema's order, with defaults filled in."""
    named = {}
    for index, formal in enumerate(formals_of(target)):
        argument = args[index] if index < len(args) else kwargs.get(formal.name, formal.default)
        lone = formal.list_length is not None and argument is not None and not isinstance(argument, (list, tuple))
        named[formal.name] = [argument] * (formal.list_length or 1) if lone else argument
    return named


def unbind(target: OpOverload, named: Named) -> tuple[list[Any], dict[str, Any]]:
    formals = formals_of(target)
    return (
        [named[formal.name] for formal in formals if not formal.keyword_only],
        {formal.name: named[formal.name] for formal in formals if formal.keyword_only},
    )


def leaves(nest: object) -> Iterator[Any]:
    """The items of nested lists, tuples and dicts; several times quicker than pytree."""
    if isinstance(nest, (list, tuple, dict)):
        for item in nest.values() if isinstance(nest, dict) else nest:
            yield from leaves(item)
    else:
        yield nest


def map_leaves(function: Callable[[Any], object], nest: object, *, keep_tuples: bool = False) -> Any:
    """Tuples become lists, as ATen takes either, unless `keep_tuples`."""
    if isinstance(nest, (list, tuple)):
        items = [map_leaves(function, item, keep_tuples=keep_tuples) for item in nest]
        return tuple(items) if keep_tuples and isinstance(nest, tuple) else items
    if isinstance(nest, dict):
        return {name: map_leaves(function, item, keep_tuples=keep_tuples) for name, item in nest.items()}
    return function(nest)
