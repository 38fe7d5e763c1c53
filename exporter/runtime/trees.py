"""From a call's nested arguments to a graph's inputs, and from its outputs back to nested results."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from exporter.errors import InvalidInputError, ModelFileError
from exporter.interface import caches
from exporter.interface.digests import digest_of, is_digest, texts_of, with_texts
from exporter.interface.metadata import METADATA_KEY, Interface, Tree
from exporter.runtime.signature import listed
from exporter.torch_internals import pytree


class _OtherStructure(InvalidInputError):
    """The call is not nested like the example. It may still be a flat one."""


def check_trees(interface: Interface) -> None:
    try:
        if interface.arguments is not None:
            _positional, _keywords = _children(interface.arguments)
        for tree, ports in ((interface.arguments, interface.inputs), (interface.results, interface.outputs)):
            if tree is not None and (unknown := set(_ports(tree)) - {port.name for port in ports}):
                raise ValueError(f"there is no port {listed(unknown)}")
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ModelFileError(f"the model's metadata {METADATA_KEY!r} is damaged: {error!r}") from error


def bind_arguments(interface: Interface, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, Any]:
    """The value of each input, from a call that is nested like the example, or flat, or by input name."""
    if interface.arguments is not None:
        positional, keywords = _children(interface.arguments).values()
        try:
            return dict([*_match(positional, args, "args"), *_match(keywords, kwargs, "kwargs")])
        except _OtherStructure as error:
            if not all(isinstance(value, _FLAT) for value in (*args, *kwargs.values())):
                count, names = len(_children(positional)), listed(_children(keywords))
                raise InvalidInputError(
                    f"{error} (the export had {count} by position, and by keyword {names})"
                ) from None
    return _bind_flat([port.name for port in interface.inputs], args, kwargs)


def build_results(tree: Tree, outputs: Mapping[str, object], arguments: object = None) -> object:
    """A text that the model took from its `arguments` is not in the file, and is taken from them again."""
    if "port" in tree:
        return outputs[tree["port"]]
    if "constant" in tree:
        return with_texts(tree["constant"], arguments)
    children = {key: build_results(child, outputs, arguments) for key, child in _children(tree).items()}
    return children if "dict" in tree else (tuple if "tuple" in tree else list)(children.values())


_FLAT = (torch.Tensor, np.ndarray, np.generic, int, float)


def _bind_flat(names: list[str], args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, object]:
    if len(args) > len(names):
        raise InvalidInputError(f"got {len(args)} inputs, but the model takes {len(names)}: {listed(names)}")
    bound = dict(zip(names, args, strict=False))
    if twice := [name for name in kwargs if name in bound]:
        raise InvalidInputError(f"input {listed(twice)} was given both by position and by name")
    return bound | dict(kwargs)


def _match(tree: Tree, value: object, where: str) -> Iterator[tuple[str, object]]:
    if "port" in tree:
        if isinstance(value, list | tuple | Mapping):
            raise _OtherStructure(f"{where} must be a tensor, as in the export, not a {type(value).__name__}")
        yield tree["port"], value
    elif "constant" in tree:
        _check_constant(tree["constant"], value, where)
    else:
        wanted, given = _children(tree), _parts(value, tree, where)
        if extra := [key for key in given if key not in wanted]:
            raise _OtherStructure(f"{where}[{extra[0]!r}] was not among the arguments of the export")
        for key, child in wanted.items():
            if key in given:
                yield from _match(child, given[key], f"{where}[{key!r}]")
            elif _ports(child):
                raise _OtherStructure(f"{where}[{key!r}] is missing")


def _check_constant(constant: object, value: object, where: str) -> None:
    fixed = f"{where} was fixed to {'another value' if is_digest(constant) else repr(constant)} by the export"
    if isinstance(value, torch.Tensor | np.ndarray):
        raise _OtherStructure(f"{fixed}, and cannot be a tensor")
    texts = [] if isinstance(value, _FLAT) and not isinstance(value, str) else texts_of(value)
    # JSON has no NaN that equals itself, and holds a dtype or a device as its text.
    if value != constant and repr(value) != repr(constant) and constant not in (*texts, *map(digest_of, texts)):
        raise InvalidInputError(f"{fixed}, but this call has {value!r}; export again to change it")


def _children(tree: Tree) -> dict[Hashable, Tree]:
    if "dict" in tree:
        return {tuple(key) if isinstance(key, list) else key: child for key, child in tree["dict"]}
    return dict(enumerate(tree["tuple"] if "tuple" in tree else tree["list"]))


def _parts(value: object, tree: Tree, where: str) -> Mapping[Any, object]:
    """The members of a container, under the keys that `tree` has for them."""
    keys = _children(tree)
    if caches.is_cache(value):
        return caches.members_of(value)
    if "dict" in tree and isinstance(value, Mapping):
        return value
    if "dict" not in tree and isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if "dict" in tree:
            return {name: member for name, member in fields.items() if member is not None or name in keys}
        return dict(enumerate(fields.values()))
    members = pytree.tree_leaves(value, is_leaf=lambda node: node is not value)
    if isinstance(value, Mapping) or len(members) != len(keys) or any(member is value for member in members):
        raise _OtherStructure(f"{where} must be a {next(iter(tree))} of {len(keys)}, as in the export")
    return dict(zip(keys, members, strict=True))


def _ports(tree: Tree) -> list[str]:
    if "port" in tree:
        return [tree["port"]]
    return [] if "constant" in tree else [name for child in _children(tree).values() for name in _ports(child)]
