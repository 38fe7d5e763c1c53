"""The cheap ways to put a changed view back into its parent. Other views are put back element by element."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from exporter.lowering import geometry
from exporter.lowering.memory.aliases import SAME, Put, View
from exporter.program.tensors import TensorType
from onnx_ops.core import Complex, Tensor, Value, partwise, permute, reshape
from onnx_ops.core.arguments import Named
from onnx_ops.ops.bitcast import view_dtype
from onnx_ops.ops.permuting import transpose
from onnx_ops.ops.view_scatter import select_scatter, slice_scatter
from onnx_ops.torch_internals import OpOverload

_KEEP_ORDER = {
    *("view", "_unsafe_view", "reshape", "_reshape_alias", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("collapse_view", "split_dim"),
}
_MAY_RETURN_SELF = {"to", "type_as", "contiguous", "alias", "detach", "resolve_conj", "resolve_neg", "real", "conj"}
_REINTERPRETING: dict[str, Put] = {
    "view": lambda whole, part: view_dtype(part, whole.dtype),
    "view_of_dtype": lambda whole, part: view_dtype(part, whole.dtype),
    "view_as_real": lambda _, part: Complex.from_pairs(part),
    "view_as_complex": lambda _, part: part.to_pairs(),
    "real": lambda whole, part: Complex(part, whole.imag),
    "imag": lambda whole, part: Complex(whole.real, part),
    "conj": lambda _, part: part.conj(),
    "_conj": lambda _, part: part.conj(),
    "_neg_view": lambda _, part: -part,
}


def view_of(
    target: OpOverload, operands: Named, get: Callable[[Tensor], Tensor], parent: TensorType, result: TensorType
) -> View:
    name = target.overloadpacket.__name__
    if not geometry.same_reading(parent, result):
        return View(get, _REINTERPRETING.get(name), reinterprets=True)
    if name in _MAY_RETURN_SELF or "dropout" in name or target is torch.ops.aten.view.dtype:
        return SAME
    put = _put_for(name, operands)
    return View(get, put and functools.partial(partwise, put))


def _put_for(name: str, operands: Named) -> Callable[..., Value] | None:
    if name in _KEEP_ORDER:
        return lambda whole, part: reshape(part, whole.sizes())
    match name, list(operands.values())[1:]:
        case ("permute" | "transpose", [list(order)]):
            return lambda whole, part: permute(part, sorted(range(whole.rank), key=lambda at: order[at] % whole.rank))
        case ("transpose" | "t", pair):
            return lambda _, part: transpose(part, *pair)
        case ("slice", bounds):
            return lambda whole, part: slice_scatter(whole, part, *bounds)
        case ("select", place):
            return lambda whole, part: select_scatter(whole, part, *place)
    return None
