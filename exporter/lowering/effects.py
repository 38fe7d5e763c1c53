"""Calls that do more than compute a result: they write, change a tensor's geometry, or depend on its layout."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Mapping
from typing import TYPE_CHECKING, Any

import torch

from exporter.capture.symbols import expression_of
from exporter.lowering import geometry
from exporter.lowering.functional_variants import Twin, twin_of, written_by
from exporter.lowering.memory.addressing import strided_view
from exporter.lowering.memory.aliases import Alias
from exporter.lowering.results import conform
from exporter.torch_internals import computing_fakes
from onnx_ops.core import Unsupported, cast, full
from onnx_ops.core.arguments import bind, formals_of, leaves
from onnx_ops.core.dtypes import PART_OF, from_torch
from onnx_ops.torch_internals import OpOverload

if TYPE_CHECKING:
    from exporter.lowering.context import Calls

aten, prims = torch.ops.aten, torch.ops.prims
Named = Mapping[str, Any]
Handler = Callable[["Calls", OpOverload, Named, Any], Any]

_FILLS = (aten.fill_, aten.zero_)


def handler_for(target: OpOverload, named: Named, overridden: Container[Any]) -> Handler | None:
    if named.get("running_mean") is not None and (named.get("training") or named.get("use_input_stats")):
        return _STATISTICS.get(target.overloadpacket)
    return None if target in overridden and not written_by(target) else _handler_for(target)


@functools.cache
def _handler_for(target: OpOverload) -> Handler | None:
    if target.overloadpacket in _BY_OP:
        return _BY_OP[target.overloadpacket]
    if not written_by(target):
        return None
    if twin_of(target) is None:
        return _decomposed
    return _change_geometry if torch.Tag.inplace_view in target.tags else _write


def _write(calls: Calls, target: OpOverload, named: Named, expected: Any) -> Any:
    twin = twin_of(target)
    assert twin is not None
    destinations = [alias for name in twin.destinations for alias in leaves(named[name])]
    results = list(leaves(calls.compute(twin.target, _arguments_of(twin, named, destinations[0]))))
    fakes = [leaf for leaf in leaves(expected) if leaf is not None] or [alias.fake for alias in destinations]
    written = []
    for destination, result, fake in zip(destinations, results, fakes, strict=True):
        value = conform(cast(result.read(), from_torch(fake.dtype)), fake, calls.sizes, calls.captured.symbols)
        if twin.is_out_form and not geometry.same_shape(destination.fake, fake):
            destination = Alias.fresh(value, fake)  # `out=` gives it new memory of the right size
        else:
            writable = (
                destination if destination.can_be_undone() else strided_view(destination, fake, calls.sizes.number)
            )
            writable.write(value, is_uniform=target.overloadpacket in _FILLS)
        written.append(destination)
    return written if isinstance(expected, (list, tuple)) else None if expected is None else written[0]


def _arguments_of(twin: Twin, named: Named, destination: Alias) -> dict[str, Any]:
    arguments = bind(twin.target, (), {theirs: named[ours] for ours, theirs in twin.arguments.items()})
    reads_complex = any(isinstance(leaf, Alias) and leaf.fake.is_complex() for leaf in leaves(arguments))
    is_open = "dtype" in arguments and ("dtype" not in twin.arguments or named["dtype"] is None)
    if is_open and twin.is_out_form and not reads_complex:
        arguments["dtype"] = destination.fake.dtype
    return arguments


def _change_geometry(calls: Calls, target: OpOverload, named: Named, expected: Any) -> Any:
    """`t_` and its like. Later nodes use the result, so it is the plain view."""
    twin = twin_of(target)
    assert twin is not None
    return calls.compute(twin.target, _arguments_of(twin, named, named["self"]), expected)


def _decomposed(calls: Calls, target: OpOverload, named: Named, expected: Any) -> Any:
    return calls.decompose(target, named)


def _unchanged(calls: Calls, target: OpOverload, named: Named, expected: Any) -> Any:
    return next(iter(named.values()))


def _squeeze(calls: Calls, target: OpOverload, named: Named, expected: Any) -> Any:
    """A graph's ranks are fixed, so a dynamic axis stays even when eager would drop it."""
    sizes, dims = named["self"].fake.shape, named.get("dim")
    for axis in range(len(sizes)) if dims is None else leaves(dims) if sizes else ():
        if not expression_of(sizes[axis]).is_number and not calls.captured.symbols.assume_not_one(
            sizes[axis], calls.source
        ):
            raise Unsupported("it drops a dynamic axis that has size 1 in the example, so its rank depends on the size")
    return calls.compute(target, named, expected)


def _as_strided(calls: Calls, target: OpOverload, named: Named, expected: Any) -> Alias:
    return strided_view(next(iter(named.values())), expected, calls.sizes.number)


def _window(calls: Calls, tensor: Alias, named: Named) -> torch.Tensor:
    with computing_fakes(calls.captured.fake_mode):
        return tensor.fake.as_strided(named["size"], named["stride"], named["storage_offset"])


def _as_strided_copy(calls: Calls, target: OpOverload, named: Named, expected: Any) -> Any:
    if written_by(target):
        return _write(calls, target, named, expected)
    window = strided_view(named["self"], _window(calls, named["self"], named), calls.sizes.number)
    return Alias.fresh(window.read(), expected)


def _as_strided_scatter(calls: Calls, target: OpOverload, named: Named, expected: Any) -> Alias:
    """Eager copies the whole storage, so the result keeps the strides and the offset of `self`."""
    source, number = named["self"], calls.sizes.number
    source.storage.is_addressed = True
    if geometry.is_expanded(source.fake):
        copy = result = Alias.fresh(source.read(), expected)
    else:
        copy = Alias.fresh(source.root.read(), source.root.fake)
        result = copy if source.parent is None else strided_view(copy, source.fake, number)
    window = strided_view(copy, _window(calls, result, named), number)
    window.write(cast(named["src"].read(), from_torch(expected.dtype)))
    return (
        result.viewed(expected)
        if geometry.same_geometry(result.fake, expected)
        else Alias.fresh(result.read(), expected)
    )


def _resize(calls: Calls, target: OpOverload, named: Named, expected: Any) -> Alias:
    source = named["self"]
    if geometry.extent(expected)[1] <= geometry.extent(source.root.fake)[1]:
        return strided_view(source, expected, calls.sizes.number)
    if 0 not in geometry.at_example(source.root.fake.shape):
        raise Unsupported("it grows a storage that holds elements, which leaves the rest undefined")
    dtype = from_torch(expected.dtype)
    zeros = full([calls.sizes.number(size) for size in expected.shape], 0, PART_OF.get(dtype, dtype))
    return Alias.fresh(cast(zeros, dtype), expected)


def _set(calls: Calls, target: OpOverload, named: Named, expected: Any) -> Alias:
    if not isinstance(source := named.get("source"), Alias):
        raise Unsupported("it points a tensor at a raw storage")
    return source.viewed(expected) if "size" not in named else strided_view(source, expected, calls.sizes.number)


def _device_put(calls: Calls, target: OpOverload, named: Named, expected: Any) -> Alias:
    """On the same device eager returns the tensor itself, though the fake result looks new."""
    source, result = named["a"], calls.compute(target, named, expected)
    return source.viewed(expected, value=result.read()) if source.fake.device == expected.device else result


def _copy_to(calls: Calls, target: OpOverload, named: Named, expected: Any) -> Any:
    return calls.lower(aten.copy_.default, list(named.values()), {}, expected)


def _batch_norm(calls: Calls, target: OpOverload, named: Named, expected: Any) -> Any:
    """In training it updates its running statistics, whatever its schema says."""
    functional = aten._native_batch_norm_legit_functional.default
    *results, mean, variance = calls.compute(functional, {f.name: named[f.name] for f in formals_of(functional)})
    for statistic, update in ((named["running_mean"], mean), (named["running_var"], variance)):
        statistic.write(cast(update.read(), from_torch(statistic.fake.dtype)))
    aliases = [
        Alias.fresh(
            conform(cast(result.read(), from_torch(fake.dtype)), fake, calls.sizes, calls.captured.symbols), fake
        )
        for result, fake in zip(results, leaves(expected), strict=False)
    ]
    return aliases if isinstance(expected, (list, tuple)) else aliases[0]


_STATISTICS: dict[Any, Handler] = {
    **dict.fromkeys((aten.batch_norm, aten.native_batch_norm, aten._native_batch_norm_legit), _batch_norm),
    **dict.fromkeys((aten.instance_norm, aten._batch_norm_impl_index, aten.cudnn_batch_norm), _decomposed),
}
_BY_OP: dict[Any, Handler] = {
    **dict.fromkeys((aten.as_strided, aten.as_strided_, prims.as_strided), _as_strided),
    **dict.fromkeys((aten.as_strided_scatter, prims.as_strided_scatter), _as_strided_scatter),
    **dict.fromkeys((aten.resize_, aten.resize_as_), _resize),
    **dict.fromkeys((aten.detach_, aten.requires_grad_), _unchanged),
    aten.as_strided_copy: _as_strided_copy,
    aten.set_: _set,
    aten.squeeze: _squeeze,
    prims.device_put: _device_put,
    prims.copy_to: _copy_to,
}
