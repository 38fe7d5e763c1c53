"""Which release of ONNX Runtime a model needs, and keeping it from those that would load it and answer wrongly."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from exporter.graph.matching import dims_of

Release = tuple[int, int]

_OF_OPSET: dict[int, Release] = {22: (1, 21), 23: (1, 23), 24: (1, 24)}
# For each op, the first release that takes more than so many inputs, or has an attribute.
_OF_INPUTS: dict[str, dict[int, Release]] = {
    "GroupQueryAttention": {9: (1, 22), 11: (1, 23), 16: (1, 32)},
    "MultiHeadAttention": {8: (1, 22)},
}
_OF_ATTRIBUTE: dict[tuple[str, str], Release] = {
    ("GatherBlockQuantized", "bits"): (1, 23),
    ("GroupQueryAttention", "k_quant_type"): (1, 25),
    ("GroupQueryAttention", "causal"): (1, 30),
}
_BIAS = 5  # its place among MultiHeadAttention's inputs


class Requirement(NamedTuple):
    release: Release
    reason: str

    def __str__(self) -> str:
        return "the file needs ONNX Runtime {}.{} or later, for {}".format(*self.release, self.reason)

    def is_met_by(self, version: str) -> bool:
        return tuple(map(int, version.split(".")[:2])) >= self.release


def bar_wrong_releases(model: ir.Model) -> None:
    """Give each node that an older release gets wrong something idle that this release does not know."""
    for node in model.graph.all_nodes():
        if _has_window(node):  # before 1.24, a window is one token longer
            node.attributes.add(ir.AttrString("k_quant_type", "NONE"))
        elif _has_bias_for_each_row(node) and len(node.inputs) <= 8:  # 1.20 reads another row's
            node.resize_inputs(9)


def _reads_transpose(node: ir.Node) -> bool:
    return any(source.op_type == "Transpose" for source in node.predecessors())


def _has_window(node: ir.Node) -> bool:
    return node.op_type == "GroupQueryAttention" and node.attributes.get_int("local_window_size", -1) >= 0


def _has_bias_for_each_row(node: ir.Node) -> bool:
    bias = node.inputs[_BIAS] if node.op_type == "MultiHeadAttention" and len(node.inputs) > _BIAS else None
    return bias is not None and dims_of(bias)[:1] != (1,)


def requirement_of(model: ir.Model) -> Requirement | None:
    """None if release 1.20 will do."""
    return max(_requirements(model), default=None)


def _requirements(model: ir.Model) -> Iterator[Requirement]:
    if (opset := model.opset_imports.get("")) in _OF_OPSET:
        yield Requirement(_OF_OPSET[opset], f"opset {opset}")
    for node in model.graph.all_nodes():
        op, count = node.op_type, len(node.inputs)
        if op == "Cos" and node.outputs[0].dtype == ir.DataType.DOUBLE:
            yield Requirement((1, 29), "Cos in float64")
        if op == "MatMul" and node.outputs[0].dtype == ir.DataType.DOUBLE and _reads_transpose(node):
            yield Requirement((1, 26), "a transposed MatMul in float64")
        if node.domain != "com.microsoft":
            continue
        if op == "MatMulNBits" and node.attributes.get_int("bits") == 8:
            yield Requirement((1, 22), "MatMulNBits with 8 bits")
        for most, release in _OF_INPUTS.get(op, {}).items():
            if count > most:
                cause = "a mask" if _has_bias_for_each_row(node) else f"{count} inputs"
                yield Requirement(release, f"{op} with {cause}")
        for name in node.attributes:
            if (op, name) in _OF_ATTRIBUTE:
                cause = (
                    "a sliding window" if name == "k_quant_type" and _has_window(node) else f"the attribute {name!r}"
                )
                yield Requirement(_OF_ATTRIBUTE[op, name], f"{op} with {cause}")
