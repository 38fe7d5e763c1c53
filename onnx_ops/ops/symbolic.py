"""`torch.onnx.ops.symbolic`, with which a model names the ONNX node that it wants."""

from collections.abc import Sequence
from typing import Any

from onnx_ops.core import DType, Value, lowers
from onnx_ops.core.recorder import active

_POOLS = {"i": "attr_ints", "f": "attr_floats", "s": "attr_strs"}


@lowers("onnx_symbolic._symbolic_multi_out")
def symbolic(inputs: Sequence[Value | None], op_type: str, dtypes: Sequence[int], **node: Any) -> Sequence[Value]:
    """Each attribute is a stretch of one of three lists. Its kind is "i", "f" or "s", with an "s" added for a list."""
    attributes = {}
    for name, kind, (start, stop) in zip(node["attr_keys"], node["attr_types"], node["attr_pos"], strict=True):
        items = node[_POOLS[kind[0]]][start:stop]
        attributes[name] = items if len(kind) > 1 else items[0]
    active().opset_imports.setdefault(node["domain"], node["version"] or 1)
    return active().emit_foreign(node["domain"], op_type, inputs, attributes, list(map(DType, dtypes)))


@lowers("onnx_symbolic._symbolic")
def symbolic_with_one_output(inputs: Sequence[Value | None], op_type: str, dtype: int, **node: Any) -> Value:
    return symbolic(inputs, op_type, [dtype], **node)[0]
