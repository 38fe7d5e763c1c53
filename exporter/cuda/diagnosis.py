"""Why a node leaves the CUDA device, and what would avoid it."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from exporter.cuda.partitioning import Copy, Place, Support, attribute_against_cuda
from onnx_ops.kernels.registry import Binding, Operator, dtype_name, find_operator, tensor_dtypes
from onnx_ops.kernels.widening import Form

DECOMPOSED_FOR_CUDA = frozenset(
    {"Acos", "Acosh", "ArgMax", "ArgMin", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Pad", "Sinh", "Tan"}
)
_OPSETS_BY_PREFERENCE = (21, 22, 23, 24, 20, 19, 18)
_FOR_CUDA = 'export with target="cuda"'
_OUTSIDE = "compute it before or after the model, where it costs no copy in between"


class Diagnosis(NamedTuple):
    kind: str
    reason: str
    remedy: str


def diagnose_node(node: ir.Node, support: Support, opset: int) -> Diagnosis:
    op, operator, binding = node.op_type, support.operator, support.binding
    if operator is None:
        reason = f"ONNX Runtime knows no op {op} in version {opset} of the domain {node.domain or 'ai.onnx'}"
        return Diagnosis("op", reason, "register the library that implements it with the session")
    if not support.is_valid:
        given = dict.fromkeys(tensor_dtypes(node.inputs))
        dtypes = " and ".join(dtype_name(dtype) for dtype in given if dtype is not None)
        reason = f"{op} is not defined for {dtypes} in opset {opset}"
        return Diagnosis("dtype", reason, f"cast its inputs to one dtype that it takes, or {_FOR_CUDA}")
    other_form = _FOR_CUDA if op in DECOMPOSED_FOR_CUDA else None
    if support.cuda:
        setting = attribute_against_cuda(node)
        if setting is None:
            reason = f"it computes on sizes, so it is moved to the CPU, which has no {op} for {_listed(binding)}"
            return Diagnosis("dtype", reason, "compute it in int64 or float32")
        return Diagnosis("attribute", f"CUDA has no {op} with {setting}", f"write it without {setting}")
    for other in _OPSETS_BY_PREFERENCE:
        if _runs_in(operator, binding, other):
            reason = f"CUDA has no {op} for {_listed(binding)} in opset {opset}"
            return Diagnosis("opset", reason, f"export with opset_version={other}")
    if not operator.kernels("cuda"):
        return Diagnosis("op", f"CUDA has no kernel for {op}", other_form or _OUTSIDE)
    form = Form(operator)
    exact = form.choose(binding, ["cuda"], exact=True)
    nearest = exact or form.choose(binding, ["cuda"], exact=False) or binding
    lacking = {variable: dtype for variable, dtype in binding.items() if nearest[variable] != dtype}
    cast = f"cast to {_listed({variable: nearest[variable] for variable in lacking})} first" if lacking else _OUTSIDE
    remedy = f"{cast}, or {_FOR_CUDA}" if exact else other_form or cast
    return Diagnosis("dtype", f"CUDA has no {op} for {_listed(lacking or binding)}", remedy)


def diagnose_copy(copy: Copy, blamed: Place) -> Diagnosis:
    name = copy.value.name
    if blamed is Place.SHAPES:
        return Diagnosis("transfer", "it joins an input with a size, so it is moved to the CPU", _FOR_CUDA)
    if not copy.to_device:
        reason = "it needs a size, an axis or a condition on the host that is computed on the device"
        return Diagnosis("transfer", reason, "derive it from shapes or constants, not from a tensor's elements")
    if copy.value.producer() is None:
        reason = f"{name} is read on the device here, and on the host elsewhere"
        return Diagnosis("transfer", reason, "pass it as two inputs")
    return Diagnosis("transfer", "it computes on the device with a size, which is on the host", _FOR_CUDA)


def _runs_in(operator: Operator, binding: Binding, opset: int) -> bool:
    other = find_operator("", operator.name, opset)
    return other is not None and other.accepts(binding) and other.runs_on("cuda", binding)


def _listed(binding: Binding) -> str:
    """The dtypes that tell kernels apart: those of the schema's type variables."""
    dtypes = [dtype for variable, dtype in binding.items() if not variable.startswith("tensor(")] or binding.values()
    return " and ".join(map(dtype_name, dict.fromkeys(dtypes)))
