"""The quick forms of pools, extremes and TopK, on NaN, infinities and ties."""

import onnx
import onnxruntime as ort
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import exporter
from tests.support import assert_exports, op_counts

TARGETS = ["portable", "cpu", "cuda"]
LOWEST = torch.finfo(torch.float32).min


def hard_inputs(*shape):
    """With ties; then also with each special value, rare and common; then with all of them."""
    torch.manual_seed(0)
    plain, specials = torch.randn(shape).mul(2).round(), torch.tensor([torch.nan, torch.inf, -torch.inf, LOWEST])
    fills = [*((fill, share) for fill in specials for share in (0.001, 0.9)), (specials[torch.randint(4, shape)], 0.3)]
    fills.append((specials[torch.randint(1, 4, shape)], 0.9))
    return [(plain,), *((torch.where(torch.rand(shape) < share, fill, plain),) for fill, share in fills)]


def network(*between):
    first, last = nn.Conv2d(16, 16, 1, groups=16, bias=False), nn.Conv2d(16, 16, 1, groups=16, bias=False)
    nn.init.ones_(first.weight)
    return nn.Sequential(first, *between, nn.MaxPool2d(3, 2, 1, ceil_mode=True), nn.MaxPool2d(2, 1, dilation=2), last)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("between", [[], [nn.ReLU()], [nn.ReLU6()], [nn.Hardtanh()]], ids=str)
def test_a_pool_after_a_convolution_keeps_nan_and_infinity(between, target):
    first, *more = hard_inputs(2, 16, 9, 10)
    assert_exports(network(*between), *first, dynamic=[[0, 2, 3]], more=more, target=target)


@pytest.mark.parametrize("between", [[], [nn.ReLU()]], ids=str)
def test_a_network_with_pools_stays_in_the_blocked_layout(between, tmp_path):
    exporter.export(network(*between).eval(), (torch.randn(1, 16, 9, 9),), tmp_path / "model.onnx", verify=False)
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "optimized.onnx"), 3
    ort.InferenceSession(tmp_path / "model.onnx", options, providers=["CPUExecutionProvider"])
    ops = [node.op_type for node in onnx.load(tmp_path / "optimized.onnx").graph.node]
    assert ops.count("ReorderOutput") <= 1
    assert "Where" not in ops


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
def test_pools_of_each_rank(dtype, target):
    def pools(x):
        return F.max_pool1d(x[0], 2, dilation=2), F.max_pool1d(x[0], 3, 2, 1), F.max_pool2d(x, 2), F.max_pool3d(x, 2)

    first, *more = ((x.to(dtype),) for (x,) in hard_inputs(2, 4, 6, 9))
    exported = assert_exports(pools, *first, dynamic=[[0, 3]], more=more, target=target, tolerance=0)
    assert op_counts(exported)["If"] == (4 if target == "cpu" and dtype != torch.float16 else 0)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("length", [40, 2048, 2053])
def test_extremes_and_their_places(length, target):
    def extremes(x):
        return x.amax(1), x.amin(0), x.amax(), x.argmax(1), x.argmin(-1, keepdim=True), x.argmax(0), x.min(1)

    first, *more = hard_inputs(5, length)
    more.append((torch.full((2, length), -torch.inf),))
    exported = assert_exports(extremes, *first, dynamic=[[0]], more=more, target=target, tolerance=0)
    assert ("If" in op_counts(exported)) == (target == "cpu")


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("length", [40, 2048, 2053])
def test_topk_is_the_start_of_a_stable_sort(length, target):
    inputs = [x for (x,) in hard_inputs(5, length)] + [torch.full((2, length), -torch.inf), torch.empty(0, length)]
    settings = {"dynamic_shapes": [{0: "rows"}], "target": target, "verify": False}
    exported = exporter.export(lambda x: (*x.topk(3), *x.topk(3, largest=False)), (inputs[0],), **settings)
    for x in inputs:
        expected = [part[:, :3] for descending in (True, False) for part in x.sort(descending=descending, stable=True)]
        torch.testing.assert_close(list(exported(x)), expected, rtol=0, atol=0, equal_nan=True)


def test_no_form_for_cuda_copies_from_the_device():
    def program(x):
        pooled = F.max_pool2d(x, 2).flatten(1)
        return pooled.topk(2), pooled.argmax(1), pooled.amax(1)

    exported = exporter.export(program, (torch.randn(2, 16, 16, 18),), target="cuda", verify=False)
    assert not exported.report.placement.copies


@pytest.mark.parametrize("size", [1, 2, 3])
def test_windows_that_tile_a_row_need_no_pool(size):
    first, *more = hard_inputs(2, 4, 11)
    exported = assert_exports(lambda x: F.max_pool1d(x, size), *first, dynamic=[[0, 1]], more=more, tolerance=0)
    assert "MaxPool" not in op_counts(exported)


@pytest.mark.parametrize("function", [torch.erf, lambda x: x.amin(1), lambda x: x.argmin(0), lambda x: x.argmax(1)])
def test_on_the_cpu_only_a_tensor_with_nan_takes_the_exact_form(function):
    first, *more = hard_inputs(5, 7)
    graph = assert_exports(function, *first, dynamic=[[0]], more=more, target="cpu").model.graph
    (branch,) = (node for node in graph if node.op_type == "If")
    assert len(branch.attributes["then_branch"].value) == 1
