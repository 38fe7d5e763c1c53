"""Objects that hold tensors, as containers of named fields. Never imports the libraries that it knows."""

from __future__ import annotations

import contextlib
import copy
import enum
import gc
import sys
import types
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch

from exporter.interface.caches import is_cache, members_of
from exporter.torch_internals import entries_of_coo, is_traceable_wrapper_subclass

SPARSE_LAYOUTS = {"coo": torch.sparse_coo, "csr": torch.sparse_csr}

_ATOMS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, enum.Enum)
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# The tensors of these are weights and their training state, whoever hands them over.
_MODELS = (torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
_CLOSED = (*_ATOMS, *_SYMBOLIC, *_MODELS, type, types.ModuleType, types.FrameType, types.CodeType)
_DEEPEST_SETTING = 8


class Fields(NamedTuple):
    members: Mapping[Any, object]
    build: Callable[[Mapping[Any, Any]], object]  # an object like the original, with other members


def tensors_within(value: object, outer: Collection[int] = ()) -> Iterator[torch.Tensor]:
    """Every tensor that it refers to, however indirectly, but not by way of the objects with these ids."""
    pending, seen = [value], dict.fromkeys(outer, value)
    while pending:
        if id(current := pending.pop()) not in seen and not issubclass(type(current), _CLOSED):
            seen[id(current)] = current
            if issubclass(type(current), torch.Tensor):
                yield current  # type: ignore[misc]
            pending += _referents(current)


def _referents(value: Any) -> list[object]:
    kind = type(value)
    if str(kind.__module__).startswith("exporter.") and not issubclass(kind, torch.Tensor):
        return list(list.__iter__(value)) if issubclass(kind, list) else []  # a stand-in refers to the whole trace
    if is_cache(value):  # its other tensors are settings
        return list(members_of(value).values())
    if issubclass(kind, torch.Tensor):
        return list(vars(value).values())
    if kind is types.FunctionType:
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
    if issubclass(kind, weakref.ref):
        return [value()]
    return [] if kind is dict and "__builtins__" in value else gc.get_referents(value)


def holds_tensor(value: object, outer: Collection[int] = ()) -> bool:
    return next(tensors_within(value, outer), None) is not None


def is_setting(value: object, depth: int = 0) -> bool:
    """Whether it is made of numbers, texts and their like alone."""
    if type(value) in (list, tuple, dict, torch.Size) and depth < _DEEPEST_SETTING:
        members: Any = value.values() if isinstance(value, dict) else value
        return all(is_setting(member, depth + 1) for member in members)
    return isinstance(value, (*_ATOMS, *_SYMBOLIC))


def fields_of_known(value: Any) -> Fields | None:
    """For the classes whose attributes are not what their users think of as their fields."""
    if isinstance(value, torch.Tensor):
        if value.is_nested:
            return None
        if value.layout in SPARSE_LAYOUTS.values():
            return _of_sparse(value)
        return _of_wrapper(value) if is_traceable_wrapper_subclass(value) else None
    if _is_a(value, "torch_geometric.data.data", "BaseData"):
        return _of_graph(value)
    if _is_a(value, "gpytorch.distributions", "MultivariateNormal") and not value.event_shape[1:]:
        moments = {"mean": value.mean, "covariance_matrix": value.covariance_matrix}  # it keeps a kernel, unevaluated
        return Fields(moments, lambda fields: type(value)(**fields))
    if _is_a(value, "tensordict", "TensorDict"):
        return _of_tensordict(value)
    if (module := sys.modules.get("tensordict")) and module.is_tensorclass(type(value)):
        inner = _of_tensordict(value.to_tensordict(retain_none=False))
        members = {name: getattr(value, name) for name in inner.members}
        return Fields(members, lambda fields: type(value).from_tensordict(inner.build(fields)))
    return None


def fields_of_plain(value: object, outer: Collection[int]) -> Fields | None:
    """The attributes that hold tensors, and the public settings. `outer` are the ids of what holds the object."""
    if isinstance(value, (*_CLOSED, types.FunctionType, torch.Tensor)) or is_cache(value):
        return None
    attributes, outer = attributes_of(value), {*outer, id(value)}
    holding = {name: member for name, member in attributes.items() if holds_tensor(member, outer)}
    if not holding and not _awaits_tensors(value, attributes):
        return None
    public = {id(member): name for name, member in holding.items() if not name.startswith("_")}
    aliases = {name: public[id(member)] for name, member in holding.items() if name[0] == "_" and id(member) in public}
    members = {
        name: member
        for name, member in attributes.items()
        if name not in aliases and (name in holding or (is_setting(member) and not name.startswith("_")))
    }

    def build(fields: Mapping[str, object]) -> object:
        settings = {name: copy.deepcopy(member) for name, member in attributes.items() if _is_mutable_setting(member)}
        twin = with_attributes(value, settings | dict(fields) | {name: fields[to] for name, to in aliases.items()})
        if isinstance(value, torch.distributions.Distribution):
            vars(twin)["_batch_shape"] = _leading_sizes(value.batch_shape, members, fields)
        return twin

    return Fields(members, build)


def attributes_of(value: object) -> dict[str, object]:
    found: dict[str, object] = {}
    for base in reversed(type(value).__mro__):
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if type(slot) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):
                    found[name] = slot.__get__(value)
    return found | (_own_dict(value) or {})


def with_attributes(value: object, attributes: Mapping[str, object]) -> Any:
    """A shallow copy, made without the class's own code where that can be done."""
    try:
        twin = object.__new__(type(value))
    except TypeError:  # it has a built-in base
        twin = copy.copy(value)
    for name, member in (attributes_of(value) | dict(attributes)).items():
        set_attribute(twin, name, member)
    return twin


def set_attribute(holder: object, name: str, member: object) -> None:
    """Also of a frozen dataclass."""
    own = _own_dict(holder)
    if own is None or type(getattr(type(holder), name, None)) is types.MemberDescriptorType:
        object.__setattr__(holder, name, member)
    else:
        own[name] = member


def is_subscripted(holder: object) -> bool:
    """Whether its fields are set as `holder[key]`."""
    return isinstance(holder, MutableMapping) or _is_a(holder, "torch_geometric.data.data", "BaseData")


def sparse_tensor(layout: torch.layout, fields: Mapping[str, Any]) -> torch.Tensor:
    if layout == torch.sparse_coo:
        return torch.sparse_coo_tensor(fields["indices"], fields["values"], fields["size"], check_invariants=True)
    parts = fields["crow_indices"], fields["col_indices"], fields["values"]
    return torch.sparse_csr_tensor(*parts, fields["size"], check_invariants=True)


def _own_dict(value: object) -> dict[str, object] | None:
    try:
        own = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None
    return own if isinstance(own, dict) else None


def _is_mutable_setting(value: object) -> bool:
    return type(value) in (list, dict) and is_setting(value)


def _awaits_tensors(value: object, attributes: Mapping[str, object]) -> bool:
    """Whether it looks like state before the first chunk: nothing but settings, of which one is still empty."""
    is_empty = (member is None or (type(member) in (list, dict) and not member) for member in attributes.values())
    is_bare = type(value).__repr__ is object.__repr__ and any(is_empty)
    return (is_bare or type(value) is types.SimpleNamespace) and all(map(is_setting, attributes.values()))


def _is_a(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _leading_sizes(sizes: torch.Size, old: Mapping[Any, object], new: Mapping[Any, Any]) -> torch.Size:
    """Sizes that an object keeps beside its tensors, such as a batch's, must follow those tensors."""
    for name, member in old.items():
        for attribute in ("shape", "batch_shape"):
            if tuple(getattr(member, attribute, ()))[: len(sizes)] == tuple(sizes) and hasattr(new[name], attribute):
                return getattr(new[name], attribute)[: len(sizes)]
    return sizes


def _of_sparse(tensor: torch.Tensor) -> Fields:
    if tensor.layout == torch.sparse_coo:
        parts = dict(zip(("indices", "values"), entries_of_coo(tensor), strict=True))
    else:
        parts = {"crow_indices": tensor.crow_indices(), "col_indices": tensor.col_indices(), "values": tensor.values()}
    layout, is_coalesced = tensor.layout, tensor.layout == torch.sparse_coo and tensor.is_coalesced()

    def build(fields: Mapping[str, object]) -> torch.Tensor:
        built = sparse_tensor(layout, fields)
        return built.coalesce() if is_coalesced else built

    return Fields({**parts, "size": tuple(tensor.shape)}, build)


def _of_wrapper(tensor: Any) -> Fields:
    names, context = tensor.__tensor_flatten__()
    members = {name: getattr(tensor, name) for name in names}

    def build(fields: Mapping[str, Any]) -> object:
        sizes = _leading_sizes(tensor.shape, members, fields)
        like = next((fields[name] for name in names if members[name].stride() == tensor.stride()), tensor)
        return type(tensor).__tensor_unflatten__(dict(fields), context, sizes, like.stride())

    return Fields(members, build)


def _of_graph(graph: Any) -> Fields:
    """PyTorch Geometric's. A heterogeneous one has a dict for each type of node and of edge."""
    members = graph.to_dict()
    typed = members.keys() - {"_global_store"} if "_global_store" in members else set()
    members = {**members.pop("_global_store", {}), **members}

    def build(fields: Mapping[Any, Any]) -> object:
        twin = copy.copy(graph)
        for key, member in fields.items():
            if key in typed:
                twin[key].update(member)
            else:
                twin[key] = member
        for holder in (twin, *twin.stores) if "ptr" in twin else ():  # a batch then counts its graphs by `ptr`
            vars(holder).pop("_num_graphs", None)
        return twin

    return Fields(members, build)


def _of_tensordict(entries: Any) -> Fields:
    members = {key: entries[key] for key in entries.keys()}  # noqa: SIM118, as it iterates over its rows

    def build(fields: Mapping[str, object]) -> object:
        batch_size = _leading_sizes(entries.batch_size, members, fields)
        names = entries.names if any(entries.names) else None
        return type(entries)(dict(fields), batch_size=batch_size, device=entries.device, names=names)

    return Fields(members, build)
