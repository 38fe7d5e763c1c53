import pytest
import torch
import torch.nn.functional as F

import exporter
from models import zoo
from tests.support import assert_exports

R = torch.randn


def many_ops(x):
    first, second = F.hardswish(F.layer_norm(x, [6])).chunk(2, -1)
    scores = (F.mish(first) @ second.mT).tril(1).softmax(1)
    image = F.interpolate(F.pad(x[None], (1, 2, 0, 1), mode="reflect"), scale_factor=2.0, mode="bilinear")
    counts = (x >= 0).sum((0, 2)).clamp(1, 4)
    head, rest = x.split([1, x.shape[1] - 1], 1)
    return scores, image, counts, head.squeeze(1).amax(0), rest.mean(1), x if x.shape[1] > 4 else -x


@pytest.mark.parametrize("opset", [11, 12, 13, 14, 17])
def test_newer_ops_are_written_with_older_ones(opset):
    exported = assert_exports(many_ops, R(2, 5, 6), dynamic=[[0, 1]], more=[(R(3, 4, 6),)], opset_version=opset)
    assert exported.model.opset_imports[""] == opset


def test_the_lowest_opset_that_would_do_is_named():
    with pytest.raises(exporter.UnsupportedError, match="opset 12 has no GridSample; opset_version=16 is the lowest"):
        assert_exports(
            lambda x, grid: F.grid_sample(x, grid, align_corners=False), R(1, 1, 3, 3), R(1, 2, 2, 2), opset_version=12
        )


@pytest.mark.parametrize("name", ["resnet50", "bert"])
def test_a_model_validates_at_opset_13(name):
    example = zoo.load(name, tiny=True)
    exported = exporter.export(
        example.model, kwargs=example.kwargs, dynamic_shapes=example.dynamic_shapes, opset_version=13
    )
    assert exported.report.validation.passed


def test_sorting_at_the_oldest_opset():
    special = torch.tensor([[1.0, torch.nan, -torch.inf, 0.5, torch.inf, 3.0]])
    assert_exports(lambda x: (x.topk(2), x.sort()), torch.randn(1, 6), more=[(special,)], opset_version=11)
