"""From a call's nested arguments to a graph's inputs, and from its outputs back to nested results."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from exporter.errors import InvalidInputError, ModelFileError
from exporter.interface import caches, objects
from exporter.interface.digests import digest_of, is_digest, texts_of, with_texts
from exporter.interface.metadata import METADATA_KEY, Interface, Tree, children_of, ports_in
from exporter.interface.pytree import PyTree
from exporter.runtime.signature import listed
from exporter.torch_internals import pytree


class _OtherStructure(InvalidInputError):
    """The call is not nested like the example. It may still be a flat one."""


def check_trees(interface: Interface) -> None:
    try:
        forms = [form for form in (interface.arguments, *interface.other_arguments) if form is not None]
        for form in forms:
            _positional, _keywords = children_of(form)
        trees = [(interface.results, interface.outputs), (interface.patch, interface.assigned)]
        for tree, ports in (*((form, interface.inputs) for form in forms), *trees):
            if unknown := set(ports_in(tree)) - {port.name for port in ports}:
                raise ValueError(f"there is no port {listed(unknown)}")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ModelFileError(f"the model's metadata {METADATA_KEY!r} is damaged: {error!r}") from error


class Binding(NamedTuple):
    values: dict[str, Any]  # of the inputs
    form: Tree | None  # that the call is nested like; None for a flat one


def bind_arguments(interface: Interface, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, Any]:
    return bind(interface, args, kwargs).values


def bind(interface: Interface, args: Sequence[object], kwargs: Mapping[str, object]) -> Binding:
    """For a call that is nested like an example, or flat, or by input name."""
    errors: list[InvalidInputError] = []
    for form in filter(None, (interface.arguments, *interface.other_arguments)):
        positional, keywords = children_of(form).values()
        try:
            return Binding(dict([*_match(positional, args, "args"), *_match(keywords, kwargs, "kwargs")]), form)
        except _OtherStructure as error:
            count, names = len(children_of(positional)), listed(children_of(keywords))
            errors.append(_OtherStructure(f"{error} (the export had {count} by position, and by keyword {names})"))
        except InvalidInputError as error:
            errors.append(error)
    if fixed := [error for error in errors if not isinstance(error, _OtherStructure)]:
        raise fixed[0]
    if errors and not all(isinstance(value, _FLAT) for value in (*args, *kwargs.values())):
        hint = "; to serve later calls too, pass one in more_inputs" if interface.patch and len(errors) == 1 else ""
        raise InvalidInputError(f"{errors[0]}{hint}")
    return Binding(_bind_flat([port.name for port in interface.inputs], args, kwargs), None)


def build_results(tree: Tree, outputs: Mapping[str, Any], arguments: object = None) -> object:
    """A text that the model took from its `arguments` is not in the file, and is taken from them again."""
    if "port" in tree:
        return outputs[tree["port"]]
    if "constant" in tree:
        return with_texts(tree["constant"], arguments)
    if "sequence" in tree:
        names = ports_in(tree)
        rows = (dict(zip(names, row, strict=True)) for row in zip(*(outputs[name] for name in names), strict=True))
        return [build_results(tree["sequence"], row, arguments) for row in rows]
    children: dict[Any, object] = {
        key: build_results(child, outputs, arguments) for key, child in children_of(tree).items()
    }
    if "layout" in tree:
        return objects.sparse_tensor(objects.SPARSE_LAYOUTS[tree["layout"]], children)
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
        if value is None or isinstance(value, list | tuple | Mapping):
            raise _OtherStructure(f"{where} must be a tensor, as in the export, not a {type(value).__name__}")
        yield tree["port"], value
    elif "sequence" in tree:
        if not isinstance(value, list | tuple):
            raise _OtherStructure(f"{where} must be a list of tensors, as in the export, not a {type(value).__name__}")
        yield tree["sequence"]["port"], value
    elif "constant" in tree:
        _check_constant(tree["constant"], value, where)
    else:
        wanted, given = children_of(tree), _parts(value, tree, where)
        if extra := [key for key in given if key not in wanted]:
            raise _OtherStructure(f"{where}[{extra[0]!r}] was not among the arguments of the export")
        for key, child in wanted.items():
            if key in given:
                yield from _match(child, given[key], f"{where}[{key!r}]")
            elif ports_in(child):
                raise _OtherStructure(f"{where}[{key!r}] is missing")


def _check_constant(constant: object, value: object, where: str) -> None:
    fixed = f"{where} was fixed to {'another value' if is_digest(constant) else repr(constant)} by the export"
    if isinstance(value, torch.Tensor | np.ndarray) or (constant is None and objects.holds_tensor(value)):
        raise _OtherStructure(f"{fixed}, and cannot be a tensor")
    texts = [] if isinstance(value, _FLAT) and not isinstance(value, str) else texts_of(value)
    # JSON has no NaN that equals itself, and holds a dtype or a device as its text.
    if value != constant and repr(value) != repr(constant) and constant not in (*texts, *map(digest_of, texts)):
        raise InvalidInputError(f"{fixed}, but this call has {value!r}; export again to change it")


def _parts(value: object, tree: Tree, where: str) -> Mapping[Any, object]:
    """The members of a container, under the keys that `tree` has for them."""
    keys = children_of(tree)
    if caches.is_cache(value):
        return caches.members_of(value)
    if "dict" in tree and (fields := objects.fields_of_known(value)):
        return fields.members
    if "dict" in tree and isinstance(value, Mapping):
        return value
    if "dict" not in tree and isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        declared = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if "dict" not in tree:
            return dict(enumerate(declared.values()))
        others = {name: member for name, member in objects.attributes_of(value).items() if name in keys}
        return {name: member for name, member in declared.items() if member is not None} | others
    if "dict" in tree and (held := PyTree.of(value)).is_keyed:
        return {key: member.value for key, member in (held.members or {}).items()}
    members = pytree.tree_leaves(value, is_leaf=lambda node: node is not value)
    if isinstance(value, Mapping) or len(members) != len(keys) or any(member is value for member in members):
        raise _OtherStructure(f"{where} must be a {next(iter(tree))} of {len(keys)}, as in the export")
    return dict(zip(keys, members, strict=True))
