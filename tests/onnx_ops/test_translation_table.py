import onnx
import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import onnx_ops
from onnx_ops.core import Unsupported, registry
from tests.conformance.torch_internals import speed_up_peer
from tests.support import assert_same


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def assert_translates(function, x, *more, axes=(), **options):
    speed_up_peer()
    program = torch.onnx.export(
        Function(function).eval(),
        (x,),
        dynamic_shapes=[dict.fromkeys(axes, Dim.DYNAMIC)],
        custom_translation_table=onnx_ops.translation_table(),
        verbose=False,
        **options,
    )
    onnx.checker.check_model(program.model_proto, full_check=True)
    for tensor in (x, *more):
        assert_same(program(tensor), function(tensor))
    return program


@pytest.mark.parametrize("options", [{}, {"opset_version": 18, "optimize": False}, {"opset_version": 23}])
def test_ops_that_the_peer_lacks_with_loops_and_dynamic_sizes(options):
    def run(x):
        return torch.linalg.inv(x), torch.linalg.inv(x.mT), x.median(-1), x.cummax(1), x.reshape(x.shape[0] * 5, -1)

    assert_translates(run, torch.randn(2, 5, 5), torch.randn(3, 5, 5), axes=[0], **options)


@pytest.mark.parametrize("opset", [18, 23])
def test_a_model_with_dynamic_batch_and_length(opset):
    layers = torch.nn.Embedding(9, 8), torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, tokens = torch.nn.Sequential(*layers), [torch.randint(9, shape) for shape in [(2, 5), (3, 7)]]
    assert_translates(model, *tokens, axes=[0, 1], opset_version=opset)


def test_convolution_and_batch_norm_still_fuse():
    model = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 3), torch.nn.BatchNorm2d(3), torch.nn.ReLU())
    assert [node.op_type for node in assert_translates(model, torch.randn(1, 2, 5, 5)).model.graph] == ["Conv", "Relu"]


def test_dtypes_without_a_kernel_are_cast_around():
    def run(x):
        return (
            torch.where(x > 0, x > 1, x < -1),
            F.softmax(x.bfloat16(), 0).float(),
            (x > 0).tril(),
            (x * 3).long().relu(),
        )

    assert_translates(run, torch.tensor([[-2.0, 0.0], [-2.0, 200.0]]))


def test_complex_calls_stay_with_the_peer():
    assert_translates(lambda x: (torch.fft.rfft(x) * 2).abs() + torch.fft.fft(x).real[:, :4], torch.randn(2, 6))


def test_a_histogram_of_several_axes():
    def run(x):
        counts, edges = torch.histogramdd(x, bins=[2, 3])
        return counts, *edges

    assert_translates(run, torch.randn(9, 2), torch.randn(9, 2))


def test_a_strided_scatter_needs_a_contiguous_tensor():
    def scatter(x):
        return torch.as_strided_scatter(x, -torch.ones(2, 2), (2, 2), (1, 4), 1)

    assert_translates(scatter, torch.randn(3, 4))
    with pytest.raises(torch.onnx.OnnxExporterError, match="needs a contiguous tensor"):
        assert_translates(lambda x: scatter(x.T), torch.randn(3, 4))


def test_inside_a_branch():
    def run(x):
        return torch.cond(x.sum() > 0, lambda t: t.cummax(0).values + 1, lambda t: t.cummin(0).values + 1, (x,))

    assert_translates(run, torch.rand(4), -torch.rand(4))


def test_a_call_that_our_lowering_declines_goes_to_the_peer(monkeypatch):
    def decline(*arguments):
        raise Unsupported("declined")

    monkeypatch.setattr(registry.Lowering, "__call__", decline)
    assert_translates(torch.sin, torch.randn(3))
    with pytest.raises(torch.onnx.OnnxExporterError, match="declined"):
        assert_translates(torch.linalg.inv, torch.randn(3, 3))
