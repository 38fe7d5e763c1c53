"""The `g` and the values that a symbolic function gets, as in PyTorch's TorchScript exporter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir
import torch
from torch import Tensor

from exporter.capture.overrides.torch_internals import script_tensor_type
from onnx_ops.core import Value
from onnx_ops.core.dtypes import from_torch
from onnx_ops.core.recorder import Recorder

_TO_TORCH = {
    from_torch(dtype): dtype
    for dtype in (
        *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
        *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    )
}


class GraphValue:
    def __init__(self, value: Value) -> None:
        self.value = value

    def type(self) -> _Type:
        sizes = [size if isinstance(size, int) else None for size in self.value.dims]
        return _Type(script_tensor_type(_TO_TORCH[self.value.dtype], sizes), self.value.shape)

    def setType(self, kind: Any) -> GraphValue:
        """Only the dtype and a whole shape taken from another value; sizes given by number are the example's."""
        self.value.dtype = from_torch(kind.dtype())
        self.value.shape = kind.shape if isinstance(kind, _Type) else self.value.shape
        return self


class _Type:
    """A TorchScript type that remembers which dynamic sizes it has."""

    def __init__(self, kind: object, shape: ir.Shape | None) -> None:
        self._kind, self.shape = kind, shape

    def __getattr__(self, name: str) -> object:
        return getattr(self._kind, name)


class Graph:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self.opset = recorder, recorder.opset

    def op(self, name: str, *args: object, outputs: int = 1, **typed: object) -> GraphValue | tuple[GraphValue, ...]:
        """The name of an attribute ends in its type, as in `axis_i`."""
        domain, _, op_type = name.rpartition("::")
        inputs = [arg.value if isinstance(arg, GraphValue) else _plain(arg) for arg in args]
        attributes = {key.rpartition("_")[0]: _attribute(key[-1], value) for key, value in typed.items()}
        if domain in ("", "onnx"):
            results = self._standard(op_type, inputs, attributes, outputs)
        else:
            self._recorder.opset_imports.setdefault(domain, 1)
            results = self._recorder.emit_foreign(domain, op_type, inputs, attributes, [None] * outputs)
        return GraphValue(results[0]) if outputs == 1 else tuple(map(GraphValue, results[:outputs]))

    def _standard(
        self, op_type: str, inputs: list[object], attributes: dict[str, object], outputs: int
    ) -> Sequence[Value]:
        """What was an attribute in the opset that the function was written for may be an input by now."""
        schema = onnx.defs.get_schema(op_type, self.opset)
        for place, formal in enumerate(schema.inputs):
            if formal.name in attributes and formal.name not in schema.attributes:
                inputs += [None] * (place - len(inputs)) + [attributes.pop(formal.name)]
        if op_type == "Split":
            attributes["num_outputs"] = outputs
        if any(isinstance(given, Value) and given.type is None for given in inputs):  # the result of a custom node
            return self._recorder.emit_foreign("", op_type, inputs, attributes, [None] * outputs)
        return self._recorder.emit(op_type, inputs, attributes)


def _plain(given: object) -> Any:
    return given.detach().cpu().numpy() if isinstance(given, Tensor) else given


def _attribute(kind: str, given: Any) -> object:
    if kind == "t":
        return ir.tensor(_plain(given))
    convert = {"i": int, "f": float, "s": str}[kind]
    return list(map(convert, given)) if isinstance(given, (list, tuple)) else convert(given)
