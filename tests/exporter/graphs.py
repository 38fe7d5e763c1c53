"""Small ONNX models, built by hand."""

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir import tensor_adapters

from exporter.graph.origin import Origin

ORIGIN = Origin("aten.example.default", "example", "", "net.py:7: y = example(x)")


def placeholder(name, dtype, shape=None):
    return ir.Value(name=name, type=ir.TensorType(dtype), shape=None if shape is None else ir.Shape(shape))


def constant(name, elements):
    tensor = ir.tensor(np.asarray(elements), name=name)
    return ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=tensor.shape, const_value=tensor)


def apply(op, inputs, dtype, name="y", **attributes):
    output = placeholder(name, dtype)
    ir.node(op, inputs, attributes, outputs=[output], metadata_props=ORIGIN.as_metadata())
    return output


def graph_of(inputs, outputs):
    """A graph of all that the outputs need and that no other graph holds."""
    nodes, initializers = {}, {}

    def visit(value):
        if value is None or value.graph is not None:
            return
        if value.const_value is not None:
            initializers[value] = None
        elif (node := value.producer()) is not None and node not in nodes:
            for operand in node.inputs:
                visit(operand)
            nodes[node] = None

    for output in outputs:
        visit(output)
    return ir.Graph(inputs, outputs, nodes=list(nodes), initializers=list(initializers), name="graph")


def model_of(inputs, outputs, opset=21):
    graph = graph_of(inputs, outputs)
    graph.opset_imports[""] = opset
    return ir.Model(graph, ir_version=10)


def one_node(op, tensors, result_dtype, *constants, opset=21, **attributes):
    inputs = [placeholder(f"x{index}", onnx_dtype(x.dtype), x.shape) for index, x in enumerate(tensors)]
    extra = [constant(f"c{index}", elements) for index, elements in enumerate(constants)]
    return model_of(inputs, [apply(op, inputs + extra, onnx_dtype(result_dtype), **attributes)], opset)


def onnx_dtype(dtype):
    return tensor_adapters.from_torch_dtype(dtype) if isinstance(dtype, torch.dtype) else dtype


def op_types(model):
    return [node.op_type for node in ir.traversal.RecursiveGraphIterator(model.graph)]
