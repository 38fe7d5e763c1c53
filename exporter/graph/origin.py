"""Where an ONNX node came from, as stored in its metadata."""

from __future__ import annotations

import dataclasses

import onnx_ir as ir

from exporter.errors import Problem

_PREFIX = "onnx_ops."


@dataclasses.dataclass(frozen=True)
class Origin:
    op: str = ""  # "aten.linear.default"
    step: str = ""  # the name of that call in the captured program: "linear_3"
    module: str = ""  # "encoder.layer.0.output.dense"
    source: str = ""  # "package/model.py:12: return self.dense(x)"

    @classmethod
    def of(cls, node: ir.Node) -> Origin:
        """The origin of a node; its fields are empty for a node that another exporter wrote."""
        return cls(*(node.metadata_props.get(_PREFIX + field.name, "") for field in dataclasses.fields(cls)))

    def as_metadata(self) -> dict[str, str]:
        return {_PREFIX + name: text for name, text in vars(self).items() if text}


def problem_at(node: ir.Node, cause: str) -> Problem:
    origin = Origin.of(node)
    return Problem(origin.op or node.op_type, cause, origin.source)
