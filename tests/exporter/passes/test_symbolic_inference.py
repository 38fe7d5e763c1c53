import pytest
import torch
from onnxruntime.tools.symbolic_shape_infer import SymbolicShapeInference

import exporter
from exporter.hub.graphs.transformers_graphs import parts_of
from models import architectures


@pytest.mark.parametrize("name", ["bert", "llama"])
def test_onnx_runtimes_quantizer_can_follow_a_portable_file(name):
    (part,) = parts_of(architectures.build(name))
    exported = exporter.export(part.model, kwargs=part.kwargs, **part.options)
    logits = SymbolicShapeInference.infer_shapes(exported.model_proto).graph.output[0].type.tensor_type.shape
    assert [dim.dim_param or dim.dim_value for dim in logits.dim] == ["batch_size", "sequence_length", 128]


def test_it_follows_a_norm():
    def unit(x):
        return torch.nn.functional.normalize(x) + 1

    exported = exporter.export(unit, (torch.randn(3, 4),), dynamic_shapes=[{0: "rows"}])
    assert (
        SymbolicShapeInference.infer_shapes(exported.model_proto)
        .graph.output[0]
        .type.tensor_type.shape.dim[0]
        .dim_param
        == "rows"
    )
