"""Calls that do more than compute a result: they write, change a tensor's geometry, or depend on its layout."""

from __future__ import annotations

import collections
import functools
from collections.abc import Container

import torch

from exporter.lowering import geometry
from exporter.lowering.context import Handler, LoweringContext, Results
from exporter.lowering.functional_variants import Variant, variant_of
from exporter.lowering.memory.addressing import strided_view
from exporter.lowering.memory.aliases import Alias
from exporter.lowering.results import conform
from exporter.program.expressions import Expr
from exporter.program.tensors import Variable
from exporter.torch_internals import recursive_filter_op, written_formals
from onnx_ops.core import Unsupported, cast, full
from onnx_ops.core.arguments import Named, bind, formals_of, leaves
from onnx_ops.core.dtypes import PART_OF, from_torch
from onnx_ops.ops.nn.filters import recursive_filter
from onnx_ops.torch_internals import OpOverload, OpOverloadPacket

aten, prims = torch.ops.aten, torch.ops.prims
_FILLS = (aten.fill_, aten.zero_)


def handler_for(target: OpOverload, named: Named, overridden: Container[object]) -> Handler | None:
    if named.get("running_mean") is not None and (named.get("training") or named.get("use_input_stats")):
        return _STATISTICS.get(target.overloadpacket)
    return None if target in overridden and not written_formals(target) else _handler_for(target)


@functools.cache
def _handler_for(target: OpOverload) -> Handler | None:
    if target.overloadpacket in _BY_OP:
        return _BY_OP[target.overloadpacket]
    if target.namespace == "torchaudio" and target.overloadpacket is recursive_filter_op():
        return _recursive_filter
    if not written_formals(target):
        return None
    if variant_of(target) is None:
        return _decomposed
    return _change_geometry if torch.Tag.inplace_view in target.tags else _write


def _write(context: LoweringContext, target: OpOverload, named: Named, expected: object) -> Results:
    variant = variant_of(target)
    assert variant is not None
    destinations = [alias for name in variant.destinations for alias in leaves(named[name])]
    if target.__name__.startswith("_foreach") and len(destinations) > 1 and _may_overlap(context, named, destinations):
        for place in range(len(destinations)):
            _write(context, target, {k: v[place : place + 1] if type(v) is list else v for k, v in named.items()}, None)
        return None
    results = list(leaves(context.compute(variant.target, _arguments_of(variant, named, destinations[0]))))
    variables = [leaf for leaf in leaves(expected) if leaf is not None] or [alias.variable for alias in destinations]
    written = []
    for destination, result, variable in zip(destinations, results, variables, strict=True):
        value = conform(cast(result.read(), from_torch(variable.dtype)), variable, context.sizes, context.symbols)
        if variant.is_out_form and variable.storage is not destination.variable.storage:
            destination = Alias.fresh(value, variable)  # `out=` gives it new memory of the right size
        else:
            writable = (
                destination
                if destination.can_be_undone()
                else strided_view(destination, variable, context.sizes.number)
            )
            writable.write(value, is_uniform=target.overloadpacket in _FILLS)
        written.append(destination)
    return written if isinstance(expected, (list, tuple)) else None if expected is None else written[0]


def _may_overlap(context: LoweringContext, named: Named, destinations: list[Alias]) -> bool:
    """Then it matters that eager goes through the lists in order."""
    uses = collections.Counter(leaf.variable.storage for leaf in leaves(named) if isinstance(leaf, Alias))
    return any(uses[alias.variable.storage] > 1 or context.heap_of(alias.variable) for alias in destinations)


def _arguments_of(variant: Variant, named: Named, destination: Alias) -> Named:
    arguments = bind(variant.target, (), {theirs: named[ours] for ours, theirs in variant.arguments.items()})
    reads_complex = any(isinstance(leaf, Alias) and leaf.type.dtype.is_complex for leaf in leaves(arguments))
    is_open = "dtype" in arguments and ("dtype" not in variant.arguments or named["dtype"] is None)
    if is_open and variant.is_out_form and not reads_complex:
        arguments["dtype"] = destination.type.dtype
    return arguments


def _change_geometry(context: LoweringContext, target: OpOverload, named: Named, expected: object) -> Results:
    """`t_` and its like. Later nodes use the result, so it is the plain view."""
    variant = variant_of(target)
    assert variant is not None
    return context.compute(variant.target, _arguments_of(variant, named, named["self"]), expected)


def _decomposed(context: LoweringContext, target: OpOverload, named: Named, expected: object) -> Results:
    return context.decompose(target, named)


def _recursive_filter(context: LoweringContext, target: OpOverload, named: Named, expected: object) -> Results:
    signal, feedback, padded = named.values()
    padded.write(recursive_filter(signal.read(), feedback.read(), padded.read()).shaped_like(padded.read()))
    return None


def _unchanged(context: LoweringContext, target: OpOverload, named: Named, expected: object) -> Results:
    return next(iter(named.values()))


def _squeeze(context: LoweringContext, target: OpOverload, named: Named, expected: Variable) -> Results:
    """The library leaves every dynamic axis, but the program may guard that one has size 1."""
    source = named["self"]
    before, after = (sum(isinstance(size, Expr) for size in shape) for shape in (source.type.shape, expected.shape))
    if before == after:
        return context.compute(target, named, expected)
    return context.compute(aten.view.default, {"self": source, "size": list(expected.shape)}, expected)


def _broadcast_tensors(context: LoweringContext, target: OpOverload, named: Named, expected: list[Variable]) -> Results:
    """PyTorch's decomposition takes two dynamic sizes for equal."""
    pairs = zip(named["tensors"], expected, strict=True)
    return [
        context.compute(aten.expand.default, bind(aten.expand.default, [source, list(like.shape)], {}), like)
        for source, like in pairs
    ]


def _as_strided(context: LoweringContext, target: OpOverload, named: Named, expected: Variable) -> Alias:
    return strided_view(next(iter(named.values())), expected, context.sizes.number)


def _window(tensor: Alias, named: Named) -> Variable:
    offset = named["storage_offset"]
    return tensor.variable.viewed(named["size"], named["stride"], 0 if offset is None else offset - tensor.type.offset)


def _as_strided_copy(context: LoweringContext, target: OpOverload, named: Named, expected: Variable) -> Results:
    if written_formals(target):
        return _write(context, target, named, expected)
    window = strided_view(named["self"], _window(named["self"], named), context.sizes.number)
    return Alias.fresh(window.read(), expected)


def _as_strided_scatter(context: LoweringContext, target: OpOverload, named: Named, expected: Variable) -> Alias:
    """Eager copies the whole storage, so the result keeps the strides and the offset of `self`."""
    source, number = named["self"], context.sizes.number
    source.storage.is_addressed = True
    if geometry.is_expanded(source.type):
        copy = result = Alias.fresh(source.read(), expected)
    else:
        copy = Alias.fresh(source.root.read(), source.root.variable)
        result = copy if source.parent is None else strided_view(copy, source.variable, number)
    window = strided_view(copy, _window(result, named), number)
    window.write(cast(named["src"].read(), from_torch(expected.dtype)))
    return (
        result.viewed(expected)
        if geometry.same_geometry(result.type, expected.type)
        else Alias.fresh(result.read(), expected)
    )


def _resize(context: LoweringContext, target: OpOverload, named: Named, expected: Variable) -> Alias:
    source = named["self"]
    if geometry.extent(expected.type)[1] <= geometry.extent(source.root.type)[1]:
        return strided_view(source, expected, context.sizes.number)
    if 0 not in source.root.type.shape:
        raise Unsupported("it grows a storage that holds elements, which leaves the rest undefined")
    dtype = from_torch(expected.dtype)
    zeros = full([context.sizes.number(size) for size in expected.shape], 0, PART_OF.get(dtype, dtype))
    return Alias.fresh(cast(zeros, dtype), expected)


def _set(context: LoweringContext, target: OpOverload, named: Named, expected: Variable) -> Alias:
    if not isinstance(source := named.get("source"), Alias):
        raise Unsupported("it points a tensor at a raw storage")
    return source.viewed(expected) if "size" not in named else strided_view(source, expected, context.sizes.number)


def _device_put(context: LoweringContext, target: OpOverload, named: Named, expected: Variable) -> Alias:
    """On the same device eager returns the tensor itself, though its shape function makes a new one."""
    source, result = named["a"], context.compute(target, named, expected)
    return source.viewed(expected, value=result.read()) if source.type.device == expected.type.device else result


def _copy_to(context: LoweringContext, target: OpOverload, named: Named, expected: object) -> Results:
    return context.lower(aten.copy_.default, list(named.values()), {}, expected)


def _batch_norm(context: LoweringContext, target: OpOverload, named: Named, expected: object) -> Results:
    """In training it updates its running statistics, whatever its schema says."""
    functional = aten._native_batch_norm_legit_functional.default
    *results, mean, variance = context.compute(functional, {f.name: named[f.name] for f in formals_of(functional)})
    for statistic, update in ((named["running_mean"], mean), (named["running_var"], variance)):
        statistic.write(cast(update.read(), from_torch(statistic.type.dtype)))
    aliases = [
        Alias.fresh(conform(cast(result.read(), from_torch(like.dtype)), like, context.sizes, context.symbols), like)
        for result, like in zip(results, leaves(expected), strict=False)
    ]
    return aliases if isinstance(expected, (list, tuple)) else aliases[0]


_STATISTICS: dict[OpOverloadPacket, Handler] = {
    **dict.fromkeys((aten.batch_norm, aten.native_batch_norm, aten._native_batch_norm_legit), _batch_norm),
    **dict.fromkeys((aten.instance_norm, aten._batch_norm_impl_index, aten.cudnn_batch_norm), _decomposed),
}
_BY_OP: dict[OpOverloadPacket, Handler] = {
    **dict.fromkeys((aten.as_strided, aten.as_strided_, prims.as_strided), _as_strided),
    **dict.fromkeys((aten.as_strided_scatter, prims.as_strided_scatter), _as_strided_scatter),
    **dict.fromkeys((aten.resize_, aten.resize_as_), _resize),
    **dict.fromkeys((aten.detach_, aten.requires_grad_), _unchanged),
    aten.as_strided_copy: _as_strided_copy,
    aten.broadcast_tensors: _broadcast_tensors,
    aten.set_: _set,
    aten.squeeze: _squeeze,
    prims.device_put: _device_put,
    prims.copy_to: _copy_to,
}
