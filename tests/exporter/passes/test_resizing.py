import math

import onnx
import onnxruntime as ort
import pytest
import torch
import torch.nn.functional as F
from torchvision.transforms import v2

import exporter
from tests.support import assert_exports, op_counts


def image(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


@pytest.mark.parametrize("target", ["portable", "cpu"])
@pytest.mark.parametrize("size", [(37, 50), (200, 131), (16, 16)])
def test_resize_and_center_crop_give_eagers_bytes(size, target):
    transform = v2.Compose([v2.Resize(24), v2.CenterCrop(20)])
    exported = assert_exports(transform, image(2, 3, *size), dynamic=[[0]], more=[(image(1, 3, *size),)], target=target)
    assert op_counts(exported)["MatMul"] == 2


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_any_crop_at_any_size(mode, antialias):
    def resize(x):
        def resized(**options):
            return F.interpolate(x, mode=mode, antialias=antialias, **options)

        shared = resized(size=(9, 30))
        return (
            resized(size=(40, 19))[..., 11:30, -7:],
            resized(size=(21, 3), align_corners=True)[:, 1:, 17:],
            resized(scale_factor=0.7)[..., 1:, :-1][..., 1:, :],
            resized(size=(x.shape[2], 5))[..., 2:, ::2],
            resized(size=(1, 12))[..., 5:5],
            shared[..., 3:],
            shared,
        )

    more = [(image(1, 3, *size),) for size in [(3, 4), (40, 19), (301, 157), (10, 90), (1400, 9)]]
    assert_exports(resize, image(1, 3, 23, 31), dynamic=[[2, 3]], more=more)


@pytest.mark.parametrize("batch", [[], [2]])
def test_the_work_follows_the_crop(batch, tmp_path):
    transform = v2.Compose([v2.Resize(200), v2.CenterCrop(8)])
    assert_exports(transform, image(*batch, 3, 400, 400)).save(tmp_path / "model.onnx")
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "folded.onnx"), 3
    ort.InferenceSession(tmp_path / "model.onnx", options, providers=["CPUExecutionProvider"])
    graph = onnx.shape_inference.infer_shapes(onnx.load(tmp_path / "folded.onnx")).graph
    floats = [value.type.tensor_type for value in graph.value_info if value.type.tensor_type.elem_type == 1]
    assert 0 < max(math.prod(dim.dim_value for dim in tensor.shape.dim) for tensor in floats) < 5000


def test_on_cuda_the_tables_of_a_dynamic_image_need_no_copy_from_the_device():
    def resize(x):
        return F.interpolate(x, (24, 24), mode="bilinear", antialias=True)[..., 2:22, 2:22]

    settings = {"dynamic_shapes": [{2: "height", 3: "width"}], "target": "cuda", "verify": False}
    assert not exporter.export(resize, (image(1, 3, 37, 50),), **settings).report.placement.copies


def test_an_old_opset_takes_the_banded_form():
    transform = v2.Compose([v2.Resize(24), v2.CenterCrop(20)])
    assert op_counts(assert_exports(transform, image(3, 37, 50), opset_version=13))["MatMul"] == 2
