"""Fitting each node to the schema that its op had in an older opset."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from exporter.errors import UnsupportedError
from exporter.graph.cleanup import remove_dead_nodes
from exporter.graph.constants import elements
from exporter.graph.matching import attribute
from exporter.graph.naming import register_constants
from exporter.graph.origin import problem_at
from exporter.graph.rewriting import apply_rules
from exporter.passes.older_opsets.rules import RULES
from onnx_ops.core.recorder import OPSETS

OLDER_OPSETS = range(11, OPSETS[0])
_IR_VERSIONS = {11: 6, 12: 7, 13: 7, 14: 7}  # a runtime of that time refuses a later one; 8 for the rest


class _Lacks(Exception):
    """What the older op does not have."""


def convert_to_opset(model: ir.Model, opset: int) -> None:
    apply_rules(model, [rule for since, rules in RULES.items() if opset < since for rule in rules], keep_inputs=True)
    problems = []
    graphs: list[ir.Graph | ir.Function] = [model.graph, *model.functions.values()]
    for graph in graphs:
        for node in [node for node in graph.all_nodes() if not node.domain]:
            try:
                input_count, attributes = _form_in(opset, node)
            except _Lacks as lack:
                problems.append((node, str(lack)))
                continue
            node.resize_inputs(input_count)
            node.attributes.clear()
            node.attributes.update(attributes)
        graph.opset_imports[""] = opset
    if problems:
        lowest = max(_lowest_opset(node, opset) for node, _ in problems)
        remedy = f"opset_version={lowest} is the lowest that would do"
        raise UnsupportedError(list(dict.fromkeys(problem_at(n, f"opset {opset} {c}; {remedy}") for n, c in problems)))
    for node in model.graph.all_nodes():
        node.version = node.version if node.domain else opset
    model.ir_version = _IR_VERSIONS.get(opset, 8)
    remove_dead_nodes(model.graph)
    register_constants(model.graph)


def _lowest_opset(node: ir.Node, failed: int) -> int:
    for opset in range(failed + 1, OPSETS[0]):
        try:
            _form_in(opset, node)
        except _Lacks:
            continue
        return opset
    return OPSETS[0]


def _form_in(opset: int, node: ir.Node) -> tuple[int, dict[str, ir.Attr]]:
    """How many inputs the node has in that opset, and which attributes."""
    op = node.op_type
    if not onnx.defs.has(op, opset):
        raise _Lacks(f"has no {op}")
    old, new = onnx.defs.get_schema(op, opset), onnx.defs.get_schema(op, OPSETS[0])
    attributes = {name: given for name, given in node.attributes.items() if name in old.attributes}
    for name in node.attributes.keys() - attributes.keys():
        if not _is_idle(node, name, new):
            raise _Lacks(f"has no {op} with {name}")
    if op == "RoiAlign" and opset < 16 and "coordinate_transformation_mode" not in node.attributes:
        raise _Lacks("has no RoiAlign with half pixels")
    if op.startswith("Scatter") and attribute(node, "reduction") in ("max", "min"):
        raise _Lacks(f"has no {op} that takes extremes")
    for formal, value in list(zip(new.inputs, node.inputs, strict=False))[old.max_input :]:
        if value is not None:
            if formal.name not in old.attributes or (constant := elements(value)) is None:
                raise _Lacks(f"has no {op} with the input {formal.name}")
            if constant.size:
                attributes[formal.name] = ir.AttrInt64s(formal.name, constant.ravel().tolist())
    _check_dtypes(node, old)
    return min(len(node.inputs), old.max_input), attributes


def _is_idle(node: ir.Node, name: str, schema: onnx.defs.OpSchema) -> bool:
    """Whether the older op, which lacks the attribute, does what it asks for."""
    value = attribute(node, name)
    match name:
        case "allowzero":  # but for some empty tensors
            return True
        case "noop_with_empty_axes" if value:
            axes = elements(node.inputs[1]) if len(node.inputs) > 1 else None
            return axes is not None and axes.size > 0
        case "coordinate_transformation_mode":
            return value == "output_half_pixel"
        case "axis" if node.op_type.lower().endswith("quantizelinear"):
            return node.inputs[1] is not None and node.inputs[1].shape == ()
    default = schema.attributes[name].default_value
    return bool(default.name) and ir.serde.deserialize_attribute(default).value == value


def _check_dtypes(node: ir.Node, schema: onnx.defs.OpSchema) -> None:
    allowed = {constraint.type_param_str: constraint.allowed_type_strs for constraint in schema.type_constraints}
    for formal, value in zip(schema.inputs, node.inputs, strict=False):
        if value is not None and value.dtype is not None:
            kind = f"tensor({value.dtype.name.lower()})"
            kind = f"seq({kind})" if isinstance(value.type, ir.SequenceType) else kind
            if kind not in allowed.get(formal.type_str, [formal.type_str]):
                raise _Lacks(f"has no {node.op_type} on {kind}")
