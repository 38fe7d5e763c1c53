"""What each op does to the size of its operands, and to their rounding errors."""

from __future__ import annotations

import onnx_ir as ir

from exporter.graph.constants import is_constant
from exporter.graph.matching import behind, made_by
from exporter.graph.origin import Origin

LARGE = 1024  # elements; a smaller constant may be stored once for each reader


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


PRODUCTS = _ops("Conv ConvTranspose Einsum Gemm MatMul")
ATTENTIONS = _ops("Attention GroupQueryAttention MultiHeadAttention")
RECURRENT = _ops("GRU LSTM RNN")
SKIP_NORMS = _ops("SkipLayerNormalization SkipSimplifiedLayerNormalization")
NORMS = SKIP_NORMS | _ops("InstanceNormalization LayerNormalization RMSNormalization")
POOLS = _ops("AveragePool GlobalAveragePool GlobalMaxPool MaxPool ReduceMax ReduceMean ReduceMin")
MOVES = _ops(
    "Compress Concat DepthToSpace Expand Flatten Gather GatherElements GatherND Identity Pad Reshape Slice "
    "SpaceToDepth Split Squeeze Tile Transpose Trilu Unsqueeze Where"
)
# f(s * x) = s * f(x), so these work on values that are stored times a power of two.
HOMOGENEOUS = (
    MOVES | POOLS | _ops("Abs Add Clip Div LeakyRelu Max Min Neg PRelu ReduceSum Relu Resize RotaryEmbedding Sub Sum")
)
ACTIVATIONS = _ops(
    "BatchNormalization BiasGelu Celu Elu Erf FastGelu Gelu HardSigmoid HardSwish Mish Selu Sigmoid Softplus Swish Tanh"
)
# A rounding error in the operand of one of these, or a small operand that became zero, can be all of the result.
MAGNIFYING = _ops("Ceil Cos Exp Floor Log Mod Reciprocal Round Sin Tan")
# These read the difference between two values, which may be large and close.
COMPARING = _ops(
    "ArgMax ArgMin CumSum Equal Greater GreaterOrEqual GridSample Less LessOrEqual LogSoftmax Sign Softmax TopK"
)

_BIAS_OF = {"Attention": 3, "GroupQueryAttention": 10, "MultiHeadAttention": 5}
_OURS = ("", "com.microsoft")


def op_of(node: ir.Node) -> str:
    """Empty for an op of the user's own, whatever its name."""
    return node.op_type if node.domain in _OURS else ""


def is_float32(value: ir.Value | None) -> bool:
    return value is not None and isinstance(value.type, ir.TensorType) and value.dtype == ir.DataType.FLOAT


def float_inputs(node: ir.Node) -> dict[int, ir.Value]:
    return {index: value for index, value in enumerate(node.inputs) if value is not None and is_float32(value)}


def float_outputs(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.outputs if value.name and is_float32(value)]


def data_inputs(node: ir.Node) -> dict[int, ir.Value]:
    """The operands that a norm or a homogeneous op is homogeneous in. The others are parameters."""
    op, inputs = op_of(node), float_inputs(node)
    if op in NORMS or op in ("Div", "PRelu", "Resize", "RotaryEmbedding"):
        return {index: value for index, value in inputs.items() if index <= (op in SKIP_NORMS)}
    return inputs


def bias_index(attention: ir.Node) -> int | None:
    index = _BIAS_OF.get(op_of(attention))
    return index if index in float_inputs(attention) else None


def constant_behind(value: ir.Value | None) -> ir.Value | None:
    """The constant that a value is, or is the transpose of, as a tied embedding's product has it."""
    source = transpose.inputs[0] if (transpose := made_by(value, "Transpose")) else value
    return source if source is not None and is_constant(source) else None


def is_large(constant: ir.Value) -> bool:
    return constant.const_value is not None and constant.const_value.size >= LARGE


def is_lookup(node: ir.Node) -> bool:
    """Other tables, such as a rotary embedding's cosines, are not learned weights."""
    table = node.inputs[0] if op_of(node) == "Gather" and Origin.of(node).op.startswith("aten.embedding.") else None
    return table is not None and constant_behind(behind(table, "Cast")) is not None
