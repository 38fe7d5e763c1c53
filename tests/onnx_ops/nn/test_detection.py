import pytest
import torch

import exporter
from exporter.errors import UnsupportedError
from tests.support import assert_exports, op_counts

ops = pytest.importorskip("torchvision.ops")


def boxes(count, dtype=torch.float32):
    """Some are inverted, and some reach outside the image."""
    corners = torch.randn(count, 2, dtype=dtype) * 4 + 5
    return torch.cat([corners, corners + torch.randn(count, 2, dtype=dtype) * 4 + 5], 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_nms_with_tied_and_negative_scores(dtype):
    first, *more = ((boxes(count, dtype), torch.randn(count, dtype=dtype).round()) for count in (9, 60, 0))
    assert_exports(lambda *found: ops.nms(*found, 0.3), *first, dynamic=[[0], [0]], more=more)


def test_an_overlap_that_rounds_to_the_threshold():
    pair = torch.tensor([[0.0, 0, 10, 1], [0, 0, 3, 1]])
    assert_exports(lambda *found: (ops.nms(*found, 0.3), ops.nms(*found, 0.31)), pair, torch.tensor([2.0, 1.0]))


@pytest.mark.parametrize("opset", [21, 23])
def test_pools_of_any_number_of_regions(opset):
    def pool(image, regions):
        aligned = ops.roi_align(image, regions, (2, 3), 0.5, 2, aligned=True), ops.roi_align(image, regions, 2)
        return aligned, [
            pool(image, regions, (2, 3), 0.5) for pool in (ops.roi_pool, ops.ps_roi_pool, ops.ps_roi_align)
        ]

    first, *more = ((torch.randn(2, 12, 9, 11), torch.cat([torch.randint(2, (n, 1)), boxes(n)], 1)) for n in (4, 30, 0))
    exported = assert_exports(pool, *first, dynamic=[None, [0]], more=more, opset_version=opset)
    assert op_counts(exported)["RoiAlign"] == (3 if opset == 21 else 0)


def test_deformable_convolution_needs_opset_19():
    def convolve(image, offset, weight, mask):
        geometry = {"stride": (2, 1), "padding": (1, 0), "dilation": (1, 2)}
        return [ops.deform_conv2d(image, offset, weight, mask=given, **geometry) for given in (None, mask)]

    args = torch.randn(2, 4, 6, 7), torch.randn(2, 24, 3, 5), torch.randn(6, 2, 3, 2), torch.rand(2, 12, 3, 5)
    assert_exports(convolve, *args)
    with pytest.raises(UnsupportedError, match="DeformConv"):
        exporter.export(convolve, args, opset_version=18)
