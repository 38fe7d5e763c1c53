"""Finding a graph's weights, and the nodes that multiply by them or look rows up in them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from exporter.graph.derived import Joined
from exporter.graph.matching import attribute
from exporter.passes.precision.roles import is_lookup
from onnx_ops.core.dtypes import HALVES

_SMALLEST = 1024  # elements; the scales and nodes of a smaller weight cost what it saves
_DTYPES = (ir.DataType.FLOAT, *HALVES)
_TAKES_WEIGHTS = ("Conv", "ConvTranspose", "Einsum", "Gemm", "GRU", "LSTM", "MatMul", "RNN")


@dataclasses.dataclass(frozen=True)
class WeightMatrix:
    """A constant, read as a matrix with a row for each output of a layer, or for each entry of an embedding."""

    value: ir.Value
    is_transposed: bool  # whether the constant has those as its columns
    readers: tuple[ir.Node, ...]  # MatMul, Gemm, Gather or Conv, behind any Cast and Transpose

    @property
    def name(self) -> str:
        return str(self.value.name)

    @property
    def parts(self) -> list[np.ndarray]:
        """The rows in order, as views of the model's own tensors where the constant is made of those."""
        tensor = self.value.const_value
        assert tensor is not None
        arrays = tensor.parts if isinstance(tensor, Joined) else [tensor.numpy()]
        return [array.T if self.is_transposed else array for array in arrays]

    @property
    def shape(self) -> tuple[int, int]:
        return sum(map(len, self.parts)), self.parts[0][0].size

    def matrix(self) -> np.ndarray:
        first, *others = self.parts
        return (np.concatenate([first, *others]) if others else first).reshape(self.shape)

    def read_by(self, *op_types: str) -> list[ir.Node]:
        return [node for node in self.readers if node.op_type in op_types]


def find_weights(graph: ir.Graph) -> tuple[list[WeightMatrix], dict[str, str]]:
    """The weights that can be quantized; and by name, why each of the others cannot."""
    weights, kept = [], {}
    for value in graph.initializers.values():
        tensor = value.const_value
        if tensor is None or len(tensor.shape) < 2 or not tensor.size or not tensor.dtype.is_floating_point():
            continue
        uses = list(_uses(value))
        if not any(is_lookup(node) or node.op_type in _TAKES_WEIGHTS for node, _, _ in uses):
            continue
        layouts = {_is_transposed(*use) for use in uses}
        weight = WeightMatrix(value, True in layouts, tuple(node for node, _, _ in uses))
        if value.is_graph_input():
            kept[weight.name] = "mutated state"
        elif tensor.dtype not in _DTYPES or any(node.outputs[0].dtype == ir.DataType.DOUBLE for node in weight.readers):
            kept[weight.name] = "not float32, float16 or bfloat16"
        elif tensor.size < _SMALLEST:
            kept[weight.name] = "too small to gain"
        elif layouts not in ({True}, {False}) or (len(tensor.shape) > 2 and not weight.read_by("Conv")):
            kept[weight.name] = "read in a way that has no quantized op"
        elif not all(np.isfinite(part).all() for part in weight.parts):
            kept[weight.name] = "NaN or infinite values"
        else:
            weights.append(weight)
    return weights, kept


def _uses(value: ir.Value, is_flipped: bool = False) -> Iterator[tuple[ir.Node, int, bool]]:
    for node, index in value.uses():
        result = node.outputs[0]
        is_flip = node.op_type == "Transpose" and tuple(attribute(node, "perm", ())) == (1, 0)
        is_cast = node.op_type == "Cast" and result.dtype in _DTYPES
        if (is_flip or is_cast) and not result.is_graph_output():
            yield from _uses(result, is_flipped != is_flip)
        else:
            yield node, index, is_flipped


def _is_transposed(node: ir.Node, index: int, is_flipped: bool) -> bool | None:
    """None where the node reads the constant in no way that can be quantized."""
    match node.domain, node.op_type, index:
        case "", "MatMul", 1:
            return not is_flipped
        case "", "Gemm", 1:
            is_plain = [attribute(node, name, usual) == usual for name, usual in _PLAIN_GEMM.items()]
            return is_flipped == bool(attribute(node, "transB")) if all(is_plain) else None
        case "", "Conv", 1:
            return False
        case "", "Gather", 0 if is_lookup(node) and not attribute(node, "axis"):
            return is_flipped
    return None


_PLAIN_GEMM = {"transA": 0, "alpha": 1.0, "beta": 1.0}
