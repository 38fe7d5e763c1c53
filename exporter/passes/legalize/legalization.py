"""Making every node loadable on the target's providers, by casting around the dtypes that have no kernel."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping

import onnx_ir as ir

from exporter.errors import Problem, UnsupportedError
from exporter.graph.cleanup import is_read
from exporter.graph.constants import elements
from exporter.graph.editing import Builder, Editor
from exporter.graph.matching import attribute
from exporter.graph.naming import register_constants
from exporter.graph.origin import problem_at
from exporter.graph.rewriting import Rule, apply_rules
from exporter.passes.legalize.decompositions import DECOMPOSITIONS
from exporter.passes.ort_workarounds.load_failures import hide_mixed_norm
from exporter.passes.ort_workarounds.wrong_results import WORKAROUNDS
from exporter.passes.target import DEFAULT_OPSET, Target
from onnx_ops.kernels.registry import Binding, Operator, Provider, dtype_name, find_operator, tensor_dtypes
from onnx_ops.kernels.widening import SELECTING, Form

_ANY_DTYPE = frozenset({"Constant", "If", "Loop", "Scan"})
_DTYPE_FROM_ATTRIBUTE = {
    **dict.fromkeys(["Bernoulli", "EyeLike", "Multinomial"], "dtype"),
    **dict.fromkeys(["RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"], "dtype"),
    **dict.fromkeys(["BlackmanWindow", "HammingWindow", "HannWindow", "MelWeightMatrix"], "output_datatype"),
}

DTypes = tuple[ir.DataType | None, ...]


def raise_opset_if_it_gains(model: ir.Model, target: Target) -> None:
    """The ops of a target's later opset differ in their dtypes alone, so the graph stays as it is."""
    now, later, own = model.opset_imports[""], target.later_opset, target.provider
    if later is None or own is None or model.functions:
        return
    forms = {
        (n.op_type, tensor_dtypes(n.inputs), tensor_dtypes(n.outputs)) for n in model.graph.all_nodes() if not n.domain
    }

    def runnable(opset: int, provider: Provider) -> set[object]:
        operators = ((form, find_operator("", form[0], opset)) for form in forms)
        return {form for form, op in operators if op and Form(op).runs_on([provider], op.bind(*form[1:]))}

    def known(opset: int, provider: Provider) -> set[str]:
        return {op for op, *_ in forms if (operator := find_operator("", op, opset)) and operator.kernels(provider)}

    loses_none = all(known(later, provider) >= known(now, provider) for tier in target.kernels for provider in tier)
    if loses_none and runnable(later, own) > runnable(now, own):
        model.opset_imports[""] = later
        for node in model.graph.all_nodes():
            node.version = node.version if node.domain else later


def legalize(model: ir.Model, target: Target) -> None:
    """Change a model in place so that it loads on the target. A node never runs in a dtype that loses precision.

    Every value keeps its name and dtype, though another `ir.Value` may now bear them.
    """
    legalizer = _Legalizer(model, target)
    apply_rules(model, legalizer.rules(model.graph), keep_inputs=True)
    if legalizer.problems:
        raise UnsupportedError(legalizer.problems)
    apply_rules(model, [hide_mixed_norm, *target.late_rules], keep_inputs=True)
    register_constants(model.graph)


@dataclasses.dataclass(frozen=True)
class _Plan:
    operator: Operator
    given: Binding
    chosen: Binding | None  # None if nothing runs
    is_best_case: bool = False

    @functools.cached_property
    def changes(self) -> Mapping[str, ir.DataType]:
        return {variable: dtype for variable, dtype in (self.chosen or {}).items() if dtype != self.given[variable]}


@functools.cache
def _plan(target: Target, opset: int, domain: str, op: str, reduction: str, ins: DTypes, outs: DTypes) -> _Plan | None:
    """How to run a node, or None if it is best as it is. Ops that ONNX Runtime does not know are the user's own."""
    operator = find_operator(domain, op, opset)
    if operator is None or op in _ANY_DTYPE or "Sequence" in op.removeprefix("ReverseSequence"):
        return None
    form, given, tiers = Form(operator, reduction), operator.bind(ins, outs), target.kernels
    if op == "CastLike":
        return _Plan(operator, given, given if None in ins else None)  # becomes a Cast
    if op == "Cast":
        return None if form.runs_on(["cpu"], given) else _Plan(operator, given, None)
    if form.runs_on(tiers[0], given) and None not in outs:
        return None
    for providers in tiers:
        if (chosen := form.choose(given, providers)) is not None:
            return _Plan(operator, given, chosen, providers is tiers[0])
    return _Plan(operator, given, None)


class _Legalizer:
    def __init__(self, model: ir.Model, target: Target) -> None:
        self.target = target
        self.opsets = model.opset_imports
        self.problems: list[Problem] = []

    def rules(self, graph: ir.Graph) -> list[Rule]:
        return [
            *self.target.workarounds(graph),
            *WORKAROUNDS,
            *(entry.only_if(self._falls_back) for entry in self.target.decompositions),
            *(entry.only_if(self._lacks_kernel) for entry in DECOMPOSITIONS),
            Rule((), self._cast_around),
        ]

    def _plan(self, node: ir.Node) -> _Plan | None:
        """Also types the results that ONNX's inference could not."""
        op = node.op_type
        reduction = attribute(node, "reduction", "") if op.startswith("Scatter") else ""
        dtypes = tensor_dtypes(node.inputs), tensor_dtypes(node.outputs)
        plan = _plan(self.target, self.opsets.get(node.domain, 1), node.domain, op, reduction, *dtypes)
        if plan is not None:
            for index, value in enumerate(node.outputs):
                if value.type is None and (dtype := plan.given.get(plan.operator.output_variable(index))) is not None:
                    value.dtype = dtype
        return plan

    def _falls_back(self, node: ir.Node) -> bool:
        return (plan := self._plan(node)) is not None and not plan.is_best_case

    def _lacks_kernel(self, node: ir.Node) -> bool:
        return (plan := self._plan(node)) is not None and plan.chosen != plan.given

    def _cast_around(self, build: Builder, node: ir.Node, *_: ir.Value | None) -> None:
        plan = self._plan(node)
        if plan is None or plan.chosen == plan.given:
            return
        if plan.chosen is None:
            self.problems.append(problem_at(node, _why_no_kernel(plan, self.opsets[node.domain])))
            return
        _cast_inputs(build, node, plan)
        _cast_outputs(build.editor, node, plan)


def _cast_inputs(build: Builder, node: ir.Node, plan: _Plan) -> None:
    casts = build.editor.in_scope
    for index, value in enumerate(node.inputs):
        dtype = plan.changes.get(plan.operator.input_variable(index))
        if value is None or dtype is None:
            continue
        if not any(map(is_read, casts.get((value, dtype), ()))):  # another rule may have replaced the last one
            # Weights stay narrow in the file; ONNX Runtime folds their casts when it loads them.
            array = elements(value) if value.const_value is not None and value.const_value.size == 1 else None
            casts[value, dtype] = [build.cast(value, dtype) if array is None else build.editor.constant(array, dtype)]
        build.editor.rewire(node, index, *casts[value, dtype])


def _cast_outputs(editor: Editor, node: ir.Node, plan: _Plan) -> None:
    for index, wide in enumerate(node.outputs):
        dtype, narrow = plan.changes.get(plan.operator.output_variable(index)), wide.dtype
        if dtype is None or narrow is None:
            continue
        if is_read(wide):
            result = editor.value(narrow)
            editor.take_over(wide, result)
            _cast_back(Builder(editor, node, after=True), wide, dtype, result)
            if node.op_type in SELECTING:
                editor.in_scope[result, dtype] = [wide]
        wide.type = ir.TensorType(dtype)
        if name := _DTYPE_FROM_ATTRIBUTE.get(node.op_type):
            node.attributes.add(ir.AttrInt64(name, dtype))
        elif node.op_type == "ConstantOfShape":
            fill = attribute(node, "value").numpy().astype(dtype.numpy())
            node.attributes.add(ir.AttrTensor("value", ir.Tensor(fill)))


def _cast_back(build: Builder, wide: ir.Value, dtype: ir.DataType, result: ir.Value) -> None:
    narrow = result.dtype
    assert narrow is not None
    may_overflow = narrow.is_integer() and narrow.bitwidth < 64 and build.anchor.op_type not in SELECTING
    if dtype.is_floating_point() and may_overflow:  # only a cast between integers wraps
        wide = build("Cast", wide, to=ir.DataType.INT64, dims=wide.shape)
    saturate = 0 if narrow.is_floating_point() and narrow.bitwidth == 8 else None  # keeps infinities
    build.add("Cast", [wide], [result], to=narrow, saturate=saturate)


def _why_no_kernel(plan: _Plan, opset: int) -> str:
    operator = plan.operator
    dtypes = " and ".join(map(dtype_name, dict.fromkeys(plan.given.values())))
    cause = f"ONNX Runtime has no kernel for {operator.name} on {dtypes} in opset {opset}"
    usual = find_operator("", operator.name, DEFAULT_OPSET)
    if usual is not None and Form(usual).choose(plan.given, ["cpu"]) and opset != DEFAULT_OPSET:
        return f"{cause}; export with opset_version={DEFAULT_OPSET}"
    return cause
