"""Seeing what half precision does, without a GPU.

ONNX Runtime's CPU provider computes a run of float16 ops in float32, which hides their overflow. And eager PyTorch
overflows wherever a faithful file does, so the two agree on a ruined result.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence

import onnx_ir as ir
import torch

from exporter.capture.sources import current_source
from exporter.errors import ValidationError
from exporter.graph.cleanup import subgraphs_of
from exporter.graph.editing import Builder, Editor
from exporter.graph.naming import register_constants
from exporter.runtime.runner import Runner
from exporter.validation.eager.arithmetic import in_float64
from exporter.validation.eager.ops import as_written, tensors_in
from exporter.validation.eager.running import Eager
from exporter.validation.inputs.call import Inputs
from exporter.validation.report import Check, Trial, ValidationReport
from onnx_ops.core.dtypes import HALVES
from onnx_ops.torch_internals import OpOverload

ROUNDED_AS_ON_A_GPU = "half-precision values were rounded after each op, as a GPU rounds them"

_TAKE_ANY_DTYPE = ("BitCast", "Cast", "CastLike", "Constant", "Identity", "Shape", "Size")
_RUINED = 0.1  # of an output's norm


def with_gpu_rounding(model: ir.Model) -> ir.Model | None:
    """With each half-precision op in float32 between casts. None if it has none, or its dtypes are unknown."""
    nodes = list(model.graph.all_nodes())
    is_typed = all(value.type is not None for node in nodes for value in node.outputs if value.name and value.uses())
    if model.functions or not is_typed or not any(map(_computes_in_half, nodes)):
        return None
    rounded = model.clone()
    editor = Editor(rounded)
    for node in list(filter(_computes_in_half, rounded.graph.all_nodes())):
        before = Builder(editor, node)
        for index, value in enumerate(node.inputs):
            if value is not None and value.dtype in HALVES:
                node.replace_input_with(index, before.cast(value, ir.DataType.FLOAT))
        for wide in (value for value in node.outputs if value.name and value.dtype in HALVES):
            editor.take_over(wide, half := editor.value(wide.dtype))
            wide.type = ir.TensorType(ir.DataType.FLOAT)
            Builder(editor, node, after=True).add("Cast", [wide], [half], to=half.dtype)
        _widen_attributes(node)
    register_constants(rounded.graph)
    return rounded


def faithful_runner(model: ir.Model, provider: str) -> Runner:
    """It rounds as a GPU does, on the CPU too."""
    return Runner((provider == "cpu" and with_gpu_rounding(model)) or model, provider, arena=False)


def _computes_in_half(node: ir.Node) -> bool:
    values = [value for value in (*node.inputs, *node.outputs) if value is not None and value.type is not None]
    is_plain = all(isinstance(value.type, ir.TensorType) for value in values) and not subgraphs_of(node)
    is_known = node.domain in ("", "com.microsoft") and node.op_type not in _TAKE_ANY_DTYPE
    return is_plain and is_known and any(value.dtype in HALVES for value in values)


def _widen_attributes(node: ir.Node) -> None:
    for name, given in list(node.attributes.items()):
        if name in ("dtype", "output_datatype", "output_dtype") and given.value in HALVES:
            node.attributes.add(ir.AttrInt64(name, ir.DataType.FLOAT))
        elif given.type == ir.AttributeType.TENSOR and given.value.dtype in HALVES:
            node.attributes.add(ir.AttrTensor(name, ir.Tensor(given.value.numpy().astype("float32"))))


def refuse_overflow(
    eager: Eager, start: Callable[[], Runner], calls: Sequence[Inputs], report: ValidationReport
) -> None:
    """Compare the file of a float16 model with that model's wider self, on the example and the other inputs."""
    for place, inputs in enumerate(calls):
        if (check := _ruined_output(eager, start, inputs)) is not None:
            trial = Trial({}, (check,), is_example=not place, name=f"more_inputs[{place - 1}]" if place else "")
            failed = dataclasses.replace(report, status="failed", trials=(*report.trials, trial))
            advice = 'eager PyTorch does the same; export the float32 model with precision="float16"'
            raise ValidationError(
                f"the model overflows at {trial.label}:\n  {check.name}: {check.problem}\n{advice}", failed
            )


def _ruined_output(eager: Eager, start: Callable[[], Runner], inputs: Inputs) -> Check | None:
    """Many models overflow harmlessly, as in a sum of two masks."""
    given = itertools.chain(inputs.tensors.values(), eager.modules.parameters())
    if not any(tensor.dtype == torch.float16 for tensor in given):
        return None
    watch = _FirstOverflow()
    half = eager.run(inputs, watch)
    if not watch.found:
        return None
    try:
        wide = eager.run(inputs, in_float64).values
    except Exception:  # a model that cannot run this way gives no evidence
        return None
    for name, result in start().run(inputs.feeds(), warn=False).items():
        exact, values = wide.get((1, name)), result.cpu()
        if exact is None or (1, name) in half.random or exact.shape != values.shape or not exact.is_floating_point():
            continue
        fits = exact.to(values.dtype).isfinite()  # a result that float16 cannot hold is rightly infinite
        error = (values.double() - exact)[fits].norm() / exact[fits].double().norm()
        if not values[fits].isfinite().all() or error > _RUINED:
            how = f"off by {error:.0%} of its norm" if error.isfinite() else "not finite"
            return Check(name, problem=f"{how}, as {watch.found}")
    return None


class _FirstOverflow:
    """Runs ops as they are, and notes the first that makes a float16 result infinite or NaN from finite operands."""

    found = ""

    def __call__(self, op: OpOverload, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        was_finite = not self.found and not op.is_view and _are_finite([*args, *kwargs.values()])
        result = as_written(op, args, kwargs)
        halves = [tensor for tensor in tensors_in(result) if tensor.dtype == torch.float16]
        if was_finite and "empty" not in str(op) and not _are_finite(halves):
            self.found = f"{op} leaves the range of float16 at {current_source()}"
        return result


def _are_finite(operands: Sequence[object]) -> bool:
    tensors = (tensor for tensor in tensors_in(operands) if tensor.is_floating_point() and tensor.itemsize > 1)
    numbers = (operand for operand in operands if isinstance(operand, float))
    dense = (tensor for tensor in tensors if tensor.layout == torch.strided and not tensor.is_nested)
    return all(map(math.isfinite, numbers)) and all(bool(tensor.isfinite().all()) for tensor in dense)
