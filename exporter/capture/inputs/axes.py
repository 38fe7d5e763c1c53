"""Which axes the user wants dynamic, read from `dynamic_shapes` or `dynamic_axes`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeGuard, TypeVar

import torch

from exporter.errors import InvalidInputError
from exporter.interface import objects
from exporter.interface.metadata import EACH
from exporter.interface.pytree import Path, PyTree


@dataclasses.dataclass(frozen=True)
class DynamicAxis:
    name: str | None = None
    min: int = 0
    max: int | None = None
    may_be_fixed: bool = False  # Dim.AUTO
    root: DynamicAxis | None = None  # for a size such as `2 * root + 1`
    from_root: Callable[[int], int] | None = None


Key = TypeVar("Key")
AxesOf = dict[int, DynamicAxis]  # an int argument counts as having the one axis 0


def from_dynamic_shapes(spec: object, pytree: PyTree, path: Path, where: str) -> Iterator[tuple[Path, AxesOf]]:
    """The dynamic axes of each leaf of one argument."""
    if spec is None:
        return
    if pytree.is_sequence:
        yield (*path, EACH), _axes_of_items(spec, next(pytree.leaves())[1][0], where)
    elif isinstance(pytree.value, torch.Tensor) and pytree.members is None:
        yield path, _axes_of_tensor(spec, pytree.value, where)
    elif pytree.members is None:
        if type(pytree.value) is not int:
            raise InvalidInputError(f"{where} must be None, as that argument is a {type(pytree.value).__name__}")
        if axis := _axis(spec, pytree.value, where):
            yield path, {0: axis}
    elif _is_sparse(pytree):
        own = _axes_of_tensor(spec, pytree.value, where)
        yield from (((*path, "size", index), {0: axis}) for index, axis in own.items())
        if 0 in own and "crow_indices" in pytree.members:
            yield (*path, "crow_indices"), {0: DynamicAxis(min=1)}
        if max(own, default=0) >= pytree.value.sparse_dim():
            raise InvalidInputError(f"{where} may name only the sparse axes of a sparse tensor")
    elif pytree.is_keyed and _is_for_all(spec, pytree):
        for key, member in pytree.members.items():
            for inner, tensor in member.leaves((*path, key)) if not _is_sparse(member) else ():
                if isinstance(tensor, torch.Tensor):
                    yield (
                        inner,
                        _axes_of_tensor({at: dim for at, dim in spec.items() if at < tensor.ndim}, tensor, where),
                    )
    else:
        for key, member_spec in _specs_of_members(spec, pytree, where).items():
            yield from from_dynamic_shapes(member_spec, pytree.members[key], (*path, key), f"{where}[{key!r}]")


def of_sparse_entries(pytree: PyTree, name_at: Callable[[Path], str], path: Path = ()) -> Iterator[tuple[Path, AxesOf]]:
    """The number of a sparse input's entries is always dynamic."""
    if not _is_sparse(pytree):
        for key, member in (pytree.members or {}).items():
            yield from of_sparse_entries(member, name_at, (*path, key))
        return
    entries = DynamicAxis(f"{name_at(path)}_entries")
    places = {"indices": 1, "col_indices": 0, "values": 0}
    yield from (((*path, key), {places[key]: entries}) for key in pytree.members or () if key in places)


def _is_sparse(pytree: PyTree) -> bool:
    return isinstance(pytree.value, torch.Tensor) and pytree.value.layout != torch.strided and bool(pytree.members)


def _is_for_all(spec: object, pytree: PyTree) -> TypeGuard[Mapping[int, object]]:
    """Whether it has axes for keys, as one entry for all the tensors of an object."""
    has_axes = isinstance(spec, dict) and all(type(axis) is int for axis in spec)
    return has_axes and not any(type(key) is int for key in pytree.members or ())


def _specs_of_members(spec: object, pytree: PyTree, where: str) -> Mapping[Any, object]:
    """An object's may also come in one of its own class, or as a list with an entry for each that holds tensors."""
    members = pytree.members or {}
    if pytree.is_keyed and type(spec) is type(pytree.value) and not isinstance(spec, Mapping):
        held = known.members if (known := objects.fields_of_known(spec)) else objects.attributes_of(spec)
        specs = {key: held.get(key) for key in members}
        return {key: spec for key, spec in specs.items() if spec is not members[key].value}
    holding = [key for key, member in members.items() if objects.holds_tensor(member.value)]
    is_short = pytree.is_keyed and isinstance(spec, (list, tuple)) and len(spec) == len(holding)
    return specs_by_key(spec, holding if is_short else list(members), where)


def _axes_of_items(spec: object, item: torch.Tensor, where: str) -> AxesOf:
    """From one entry for all the items of a sequence, or one for each item of the example."""
    entries: Sequence[Any] = spec if isinstance(spec, (list, tuple)) else [spec]
    if not all(entry is None or isinstance(entry, Mapping) for entry in entries):
        raise InvalidInputError(f"{where} must be a dict from axis to Dim, for all the items of that list")
    named = (pair for entry in entries if entry for pair in entry.items())
    return {_index(index, item.ndim, where): DynamicAxis() for index, dim in named if not isinstance(dim, int | None)}


def specs_by_key(spec: object, keys: Sequence[Key], where: str) -> Mapping[Key, object]:
    """The entries of a spec that is given by key or by position."""
    if dataclasses.is_dataclass(spec) and all(hasattr(spec, str(key)) for key in keys):
        return {key: getattr(spec, str(key)) for key in keys}
    if isinstance(spec, Mapping):
        if unknown := [key for key in spec if key not in keys]:
            raise InvalidInputError(f"{where} has an entry for {unknown[0]!r}, which is not among {list(keys)}")
        return spec
    if not isinstance(spec, (list, tuple)) or len(spec) != len(keys):
        given = f"{len(spec)}" if isinstance(spec, (list, tuple)) else repr(spec)
        raise InvalidInputError(f"{where} needs one entry for each of {list(keys)}, but has {given}")
    return dict(zip(keys, spec, strict=True))


def from_dynamic_axes(name: str, spec: object, rank: int) -> dict[int, str]:
    """The names that one entry of `dynamic_axes` gives to axes."""
    where = f"dynamic_axes[{name!r}]"
    if not isinstance(spec, (Mapping, list, tuple)):
        raise InvalidInputError(f"{where} must be a list of axes or a dict from axis to name, not {spec!r}")
    labels = spec if isinstance(spec, Mapping) else dict.fromkeys(spec)
    axes = {_index(axis, rank, where): label for axis, label in labels.items()}
    return {axis: str(label or f"{name}_dim{axis}") for axis, label in axes.items()}


def _axes_of_tensor(spec: object, tensor: torch.Tensor, where: str) -> AxesOf:
    if isinstance(spec, (list, tuple)):
        spec = specs_by_key(spec, range(tensor.ndim), where)
    if not isinstance(spec, Mapping):
        raise InvalidInputError(f"{where} must be a dict from axis to Dim, a list of Dims or None, not {spec!r}")
    dims = {_index(index, tensor.ndim, where): dim for index, dim in spec.items()}
    axes = {index: _axis(dim, tensor.shape[index], f"{where}[{index}]") for index, dim in dims.items()}
    return {index: axis for index, axis in axes.items() if axis}


def _index(axis: object, rank: int, where: str) -> int:
    if type(axis) is not int or not -rank <= axis < rank:
        raise InvalidInputError(f"{where} names the axis {axis!r}, but the tensor has {rank} axes")
    return axis % rank


def _axis(dim: object, size: int, where: str) -> DynamicAxis | None:
    if isinstance(dim, int) and dim != size:
        raise InvalidInputError(f"{where} is {dim}, but the example has size {size} there")
    if dim is None or isinstance(dim, int):
        return None
    if isinstance(dim, str) and dim:
        return DynamicAxis(dim)
    if isinstance(dim, torch.export.Dim):
        axis = _named(dim)
    elif isinstance(dim, type(torch.export.Dim.AUTO)):
        if dim.type.name == "STATIC":
            return None
        axis = DynamicAxis(None, dim.min or 0, dim.max, may_be_fixed=dim.type.name == "AUTO")
    else:
        raise InvalidInputError(f"{where} must be a Dim, a name or None, not {dim!r}")
    if size < axis.min or (axis.max is not None and size > axis.max):
        raise InvalidInputError(f"{where} allows sizes from {axis.min} to {axis.max}, but the example has {size}")
    if axis.from_root and (size - axis.from_root(0)) % (axis.from_root(1) - axis.from_root(0)):
        raise InvalidInputError(f"{where} is {axis.name}, which the example's size of {size} cannot be")
    return axis


def _named(dim: Any) -> DynamicAxis:
    axis = DynamicAxis(dim.__name__, int(dim.min), dim.max if isinstance(dim.max, int) else None)
    return dataclasses.replace(axis, root=_named(dim.root), from_root=dim.fn) if hasattr(dim, "root") else axis
