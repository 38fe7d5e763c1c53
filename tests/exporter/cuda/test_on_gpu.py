"""The zoo and the layout cases on the CUDA provider. With a GPU, that is where `export` validates."""

import pytest
import torch

import exporter
from models import zoo
from tests.exporter.lowering.test_aliasing import WRITES
from tests.support import ramp

pytestmark = pytest.mark.gpu


def assert_passed_on_cuda(exported):
    validation = exported.report.validation
    assert (validation.status, validation.provider) == ("passed", "cuda")
    return validation


@pytest.mark.parametrize("name", zoo.ZOO)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("target", ["portable", "cuda"])
def test_the_zoo(name, dtype, target):
    example = zoo.load(name, tiny=True, dtype=dtype)
    options = {"kwargs": example.kwargs, "dynamic_shapes": example.dynamic_shapes, "target": target}
    assert assert_passed_on_cuda(exporter.export(example.model, **options)).placement.endswith(" 0 Memcpy")


@pytest.mark.parametrize("name", WRITES)
def test_writes_through_views(name):
    def program(x):
        y = x.clone()
        view = y.t()[1:]
        WRITES[name](y)
        return y, view

    assert_passed_on_cuda(exporter.export(program, (ramp(3, 4),), target="cuda"))
