"""Where an ONNX node came from, as stored in its metadata."""

from __future__ import annotations

import dataclasses

import onnx_ir as ir

from exporter.errors import Problem

PREFIX = "onnx_ops."
SOURCE = "onnx_ops.source"  # a node's `meta`, which is never saved, has the whole of it once its metadata is cut
_FIELDS = ("op", "step", "module", "source")


@dataclasses.dataclass(frozen=True)
class Origin:
    op: str = ""  # "aten.linear.default"
    step: str = ""  # the name of that call in the captured program: "linear_3"
    module: str = ""  # "encoder.layer.0.output.dense"
    source: str = ""  # "package/model.py:12: return self.dense(x)"

    @classmethod
    def of(cls, node: ir.Node) -> Origin:
        """The origin of a node; its fields are empty for a node that another exporter wrote."""
        op, step, module, source = (node.metadata_props.get(PREFIX + name, "") for name in _FIELDS)
        return cls(op, step, module, node.meta.get(SOURCE, source))

    def as_metadata(self) -> dict[str, str]:
        return {PREFIX + name: text for name, text in vars(self).items() if text}


def problem_at(node: ir.Node, cause: str) -> Problem:
    origin = Origin.of(node)
    return Problem(origin.op or node.op_type, cause, origin.source)
