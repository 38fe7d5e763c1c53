"""Small ONNX models written as text, for tests that need no export."""

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.tensor_adapters import TorchTensor


def model_from(text, interface=None, **weights):
    """A graph in ONNX's text syntax. A weight may also be a graph input, whose default it then is."""
    model = ir.from_proto(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21, "local": 1]>\n{text}'))
    values = {value.name: value for node in model.graph for value in node.inputs if value is not None}
    for name, weight in weights.items():
        values[name].const_value = (ir.Tensor if isinstance(weight, np.ndarray) else TorchTensor)(weight, name=name)
        model.graph.register_initializer(values[name])
    if interface:
        interface.store_in(model)
    return model


def adder(amount, size=2048):
    """Adds a weight that is large enough to be streamed, or to go to a data file."""
    text = f"add (float[{size}] x) => (float[{size}] y) {{ y = Add(x, weight) }}"
    return model_from(text, weight=np.full(size, amount, np.float32))


def holder(weight):
    """Returns its weight."""
    return model_from(f"hold () => (float{list(weight.shape)} y) {{ y = Cast<to = 1>(weight) }}", weight=weight)
