"""The functions of the translation table. Each records one call, and hands the nodes to PyTorch's exporter."""

import functools
import itertools
from collections.abc import Callable, Iterator

import onnx_ir as ir
import torch
from onnxscript import evaluator
from onnxscript import opset18 as op

from onnx_ops.core import BOOL, Complex, Unsupported, Value
from onnx_ops.core.arguments import Named, bind, leaves, map_leaves
from onnx_ops.core.dtypes import from_torch
from onnx_ops.core.recorder import OPSETS, Recorder
from onnx_ops.core.registry import find_lowering, is_complex_call, registered
from onnx_ops.table.handover import Handover
from onnx_ops.torch_internals import (
    OpOverload,
    OpOverloadPacket,
    is_decomposable,
    is_dispatched,
    schema_of,
    torchlib_functions,
)

# `torch.onnx.export` cannot use the decompositions of these.
_KEPT_WHOLE = frozenset(
    f"aten::{name}"
    for names in (
        "linalg_cholesky linalg_inv linalg_ldl_factor linalg_lu_factor linalg_solve linalg_tensorinv",  # may raise
        "adaptive_max_pool2d adaptive_max_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d",  # decline or fix sizes
        "as_strided_scatter diagonal_scatter",  # mutate
        "fft_ihfft fft_ihfft2 fft_ihfftn fft_rfft fft_rfft2 fft_rfftn",  # make complex calls, but never are one
    )
    for name in names.split()
)


def build_table() -> dict[Callable[..., object], Callable[..., object]]:
    names = (f"onnx_ops_{number}" for number in itertools.count())
    return {target: _translation(target, names) for target in _targets() if _is_ours(target)}


def _targets() -> Iterator[OpOverload]:
    for name, _ in registered():
        found: object = torch.ops
        for part in name.split("."):
            found = getattr(found, part, None)
        if isinstance(found, OpOverloadPacket):
            yield from (getattr(found, overload) for overload in found.overloads())
        elif isinstance(found, OpOverload):
            yield found


@functools.cache
def _is_ours(target: OpOverload) -> bool:
    """An entry stops an op from being decomposed, yet is never offered its complex calls; so those ops get none."""
    if not is_dispatched(target) or not schema_of(target).returns or schema_of(target).is_mutable:
        return False
    return target.name() in _KEPT_WHOLE or target.name() in torchlib_functions(OPSETS[0]) or not is_decomposable(target)


def _translation(target: OpOverload, names: Iterator[str]) -> Callable[..., object]:
    def translate(*args: object, **kwargs: object) -> object:
        tracer = evaluator.default()
        try:
            nodes, results = _lower(target, bind(target, args, kwargs), tracer.opset.version, names)
        except Unsupported:
            if (fallback := torchlib_functions(tracer.opset.version).get(target.name())) is None:
                raise
            return fallback(*args, **kwargs)
        tracer.nodes.extend(nodes)
        return map_leaves(op.Identity, results)  # the exporter renames results, and expects its own class of value

    translate.__name__ = str(target).replace(".", "_")
    return translate


def _lower(target: OpOverload, named: Named, opset: int, names: Iterator[str]) -> tuple[list[ir.Node], object]:
    if opset not in OPSETS:
        raise Unsupported(f"onnx_ops writes opsets {OPSETS[0]} to {OPSETS[-1]}, not {opset}")
    if target is torch.ops.aten.as_strided_scatter.default and not _is_its_storage(_example_of(named["self"])):
        raise Unsupported("as_strided_scatter needs a contiguous tensor that starts its storage")
    recorder = Recorder(opset)
    stand_ins = {value: _stand_in(recorder, value) for value in leaves(named) if isinstance(value, ir.Value)}

    def convert(leaf: object) -> object:
        if isinstance(leaf, torch.dtype):
            return from_torch(leaf)
        return stand_ins[leaf] if isinstance(leaf, ir.Value) else leaf

    def as_value(result: object) -> Value:
        if isinstance(result, Complex):
            return result.to_pairs()
        return recorder.constant([], BOOL) if result is None else recorder.value(result)

    named = map_leaves(convert, {**named, "dtype": None} if named.get("dtype") == -1 else named)
    lowering = find_lowering(target, complex=is_complex_call(named))
    if lowering is None:
        raise Unsupported(f"onnx_ops cannot lower this call of {target}")
    with recorder.recording():
        results = map_leaves(as_value, lowering(target, named))
    handover = Handover({stand_in: value for value, stand_in in stand_ins.items()}, opset, names)
    nodes, results = handover.copy(recorder.nodes), map_leaves(handover.value_for, results)
    return [*handover.constants, *nodes], results


def _stand_in(recorder: Recorder, value: ir.Value) -> Value:
    if not isinstance(value.type, ir.TensorType) or value.shape is None:
        raise Unsupported("an input is not a tensor of known dtype and rank")
    stand_in = recorder.new_value(value.dtype, value.shape)
    is_number = isinstance(_example_of(value), (torch.SymInt, torch.SymFloat, torch.SymBool, int))
    return stand_in.as_number() if is_number else stand_in


def _example_of(value: ir.Value) -> object:
    """As PyTorch's program has it."""
    step = (value.producer() or value).meta.get("node")
    return None if step is None else step.meta.get("val")


def _is_its_storage(tensor: object) -> bool:
    return isinstance(tensor, torch.Tensor) and tensor.is_contiguous() and bool(tensor.storage_offset() == 0)
