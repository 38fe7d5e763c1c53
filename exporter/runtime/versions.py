"""Which release of ONNX Runtime a model needs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

Release = tuple[int, int]

_OF_OPSET: dict[int, Release] = {22: (1, 21), 23: (1, 23), 24: (1, 24)}
# For each op, the first release that takes more than so many inputs, or has an attribute.
_OF_INPUTS: dict[str, dict[int, Release]] = {
    "GroupQueryAttention": {9: (1, 22), 11: (1, 23), 16: (1, 32)},
    "MultiHeadAttention": {8: (1, 22)},
}
_OF_ATTRIBUTE: dict[tuple[str, str], Release] = {("GroupQueryAttention", "causal"): (1, 30)}


class Requirement(NamedTuple):
    release: Release
    reason: str

    def __str__(self) -> str:
        return "the file needs ONNX Runtime {}.{} or later, for {}".format(*self.release, self.reason)

    def is_met_by(self, version: str) -> bool:
        return tuple(map(int, version.split(".")[:2])) >= self.release


def requirement_of(model: ir.Model) -> Requirement | None:
    """None if release 1.20 will do."""
    return max(_requirements(model), default=None)


def _requirements(model: ir.Model) -> Iterator[Requirement]:
    if (opset := model.opset_imports.get("")) in _OF_OPSET:
        yield Requirement(_OF_OPSET[opset], f"opset {opset}")
    if "com.microsoft" not in model.opset_imports:
        return
    for node in model.graph.all_nodes():
        op, count = node.op_type, len(node.inputs)
        for most, release in _OF_INPUTS.get(op, {}).items():
            if count > most:
                yield Requirement(release, f"{op} with {count} inputs")
        for name in node.attributes:
            if (op, name) in _OF_ATTRIBUTE:
                yield Requirement(_OF_ATTRIBUTE[op, name], f"{op} with the attribute {name!r}")
