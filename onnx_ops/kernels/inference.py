"""The types and shapes of intermediate values. ONNX's inference is slow, so shapes are worked out on demand."""

import onnx
import onnx_ir as ir

from onnx_ops.kernels.signatures import signature_of

# Longer constants are data, not sizes or axes.
_LARGEST_SHAPE_ARGUMENT = 64


def infer_shape(value: ir.Value) -> ir.Shape | None:
    """The shape of a value, after inferring it for as many ancestors as need it."""
    pending, tried = [value], set()
    while pending and value.shape is None:
        node = pending[-1].producer()
        if node is None or pending[-1].shape is not None:
            pending.pop()
        elif node in tried:
            infer_outputs(node)
            pending.pop()
        else:
            tried.add(node)
            pending += [v for v in node.inputs if v is not None and v.shape is None and v.producer() not in tried]
    return value.shape


def infer_outputs(node: ir.Node) -> None:
    """Fill in whichever types and shapes of a node's outputs are missing and ONNX can tell."""
    inputs = [(f"in{index}", index, value) for index, value in enumerate(node.inputs) if value is not None]
    if node.domain or node.version is None or any(value.type is None for _, _, value in inputs):
        return
    signature = signature_of(node.op_type, node.version)
    proto = onnx.NodeProto(
        op_type=node.op_type,
        input=["" if value is None else f"in{index}" for index, value in enumerate(node.inputs)],
        output=[f"out{index}" for index in range(len(node.outputs))],
        attribute=[ir.serde.serialize_attribute(attribute) for attribute in node.attributes.values()],
    )
    types = {name: _type_proto(value, signature.input_at(index).dtypes) for name, index, value in inputs}
    data = {
        name: ir.serde.serialize_tensor(value.const_value)
        for name, _, value in inputs
        if value.const_value is not None and value.const_value.size <= _LARGEST_SHAPE_ARGUMENT
    }
    try:
        inferred = onnx.shape_inference.infer_node_outputs(signature.schema, proto, types, data)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return
    for name, output in zip(proto.output, node.outputs, strict=True):
        if name in inferred and output.type is None:
            output.type = ir.serde.deserialize_type_proto_for_type(inferred[name])
        if name in inferred and output.shape is None:
            output.shape = ir.serde.deserialize_type_proto_for_shape(inferred[name])


def _type_proto(value: ir.Value, allowed: tuple[ir.DataType, ...]) -> onnx.TypeProto:
    # Lowerings may use any dtype, as casts are added later; inference would reject one that the schema lacks.
    acceptable = not allowed or value.dtype in allowed or not isinstance(value.type, ir.TensorType)
    proto = onnx.TypeProto()
    ir.serde.serialize_type_into(proto, value.type if acceptable and value.type else ir.TensorType(allowed[0]))
    if value.shape is not None:
        ir.serde.serialize_shape_into(proto, value.shape)
    return proto
