"""What target="cuda" writes is run here on the CPU provider, and placed by the prediction."""

import pytest
import torch

import exporter
from exporter.cuda.diagnosis import DECOMPOSED_FOR_CUDA
from exporter.passes.legalize.cuda_decompositions import CUDA_DECOMPOSITIONS
from tests.support import assert_exports, ramp

EDGES = [0, 1e-30, 1e-4, 0.3, 0.999, 1, 1.001, 1.5707, 7, 88, 1e10, 3e38, torch.inf, torch.nan]


def assert_on_device(function, *args, **options):
    assert exporter.placement(exporter.export(function, args, verify=False).model).copies
    exported = assert_exports(function, *args, target="cuda", **options)
    assert exporter.placement(exported.model).findings == ()
    return exported


@pytest.mark.parametrize("name", ["tan", "atan", "asin", "acos", "sinh", "cosh", "asinh", "acosh", "atanh"])
def test_trigonometry(name):
    def function(x):
        return getattr(torch, name)(-x).neg()

    x = torch.tensor(EDGES + [-edge for edge in EDGES])
    exported = assert_on_device(function, x)
    torch.testing.assert_close(exported(x), function(x), rtol=3e-7, atol=0, equal_nan=True)


@pytest.mark.parametrize("function", [torch.sinh, torch.cosh])
def test_a_hyperbolic_function_is_finite_where_exp_is_not(function):
    x = torch.tensor([89.3, -89.3])
    exported = exporter.export(function, (x,), target="cuda", verify=False)
    expected = function(x.double()).float()  # in float32, torch 2.11 itself overflows
    torch.testing.assert_close(exported(x), expected, rtol=3e-7, atol=0)


def test_atan_keeps_the_precision_of_float64():
    x = torch.logspace(-20, 20, 801, dtype=torch.float64)
    exported = assert_on_device(torch.atan, x)
    torch.testing.assert_close(exported(x), x.atan(), rtol=1e-15, atol=0)


def test_int64_keeps_every_bit():
    def function(x):
        return (x - 1).argmax(1) + 1, (x - 1).argmin(0) + 1, torch.nn.functional.pad(x - 1, (1, 2), value=-7) + 1

    top, bottom = 2**63 - 1, 1 - 2**63
    assert_on_device(function, torch.tensor([[top - 1, top, top, 3], [bottom + 1, -1, 2**31, 7], [bottom, -2, -2, 3]]))


def test_sizes_reach_the_device_without_a_copy():
    def function(x):
        return x / x.shape[0] ** 0.5 + torch.arange(x.shape[1]) * (x.shape[0] - 4), x * x.shape[1]

    exported = assert_exports(function, ramp(3, 4), dynamic=[[0, 1]], more=[(ramp(6, 2),)])
    assert exporter.placement(exported.model).copies
    exported = assert_exports(function, ramp(3, 4), dynamic=[[0, 1]], more=[(ramp(6, 2),)], target="cuda")
    assert exporter.placement(exported.model).findings == ()


@pytest.mark.parametrize(
    ("after", "requested", "opset"),
    [(torch.nn.ReLU(), None, 22), (torch.nn.ReLU(), 21, 21), (torch.nn.MaxPool2d(2), None, 21)],
)
def test_the_opset_rises_for_bfloat16_kernels_unless_it_loses_others(after, requested, opset):
    model = torch.nn.Sequential(torch.nn.Conv2d(2, 2, 1), after).bfloat16().eval()
    exported = exporter.export(model, (ramp(1, 2, 4, 4).bfloat16(),), target="cuda", opset_version=requested)
    assert exported.model.opset_imports[""] == opset
    assert exporter.placement(exported.model).findings == ()
    assert exported.report.validation.status != "failed"


def test_spelled_out_norms_load_in_any_mix_of_dtypes(real_placements, tmp_path):
    def norm(x, weight, *, centred):
        y = x.float()
        y = y - y.mean(-1, keepdim=True) if centred else y
        y = (y / torch.sqrt(y.pow(2).mean(-1, keepdim=True) + 1e-6)).to(weight.dtype) * weight
        return y + weight.flip(0) if centred else y

    dtypes = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    pairs = [(ramp(2, 8).sin().to(one), ramp(8).cos().to(other)) for one in dtypes for other in dtypes]

    def norms(*inputs):
        return [norm(x + c, w, centred=c) for x, (_, w) in zip(inputs, pairs, strict=True) for c in (False, True)]

    inputs = tuple(x for x, _ in pairs)
    assert_exports(norms, *inputs, tolerance=2e-2).save(tmp_path / "portable.onnx")
    exporter.export(norms, inputs, tmp_path / "cuda.onnx", target="cuda", verify=False)
    assert [result.get("copies") for result in real_placements(tmp_path.iterdir()).values()] == [0, 0]


def test_placement_knows_which_ops_have_another_form():
    assert {op for rule in CUDA_DECOMPOSITIONS for op in rule.ops} == DECOMPOSED_FOR_CUDA
