import itertools

import pytest
import torch
import torch.nn.functional as F

from tests.support import assert_exports, op_counts


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_fractional_factors_of_a_dynamic_image(mode):
    def resize(x):
        factors = 0.7, 1.1, 1.5, (2.1, 3)
        return [F.interpolate(x, scale_factor=factor, mode=mode) for factor in factors], F.interpolate(x, 1, mode=mode)

    more = [(torch.rand(1, 2, height, width),) for height, width in [(10, 30), (5, 7), (6, 130)]]
    assert_exports(resize, torch.rand(1, 2, 12, 23), dynamic=[[2, 3]], more=more)


def test_nearest_rounds_as_eager_does_at_every_size():
    more = [
        (torch.randn(1, 1, length), torch.empty(size)) for length, size in itertools.product(range(2, 30), [46, 82])
    ]
    args = torch.randn(1, 1, 5), torch.empty(9)
    assert_exports(lambda x, like: F.interpolate(x, like.shape), *args, dynamic=[[2], [0]], more=more)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.uint8])
def test_filters_with_and_without_antialiasing(dtype):
    def resize(x):
        options = itertools.product(["bilinear", "bicubic"], [False, True], [False, True])
        return [F.interpolate(x, (4, 13), mode=mode, align_corners=ends, antialias=aa) for mode, ends, aa in options]

    assert_exports(
        resize, (torch.rand(1, 3, 11, 9) * 255).to(dtype), tolerance=1e-3 if dtype == torch.float32 else None
    )


def test_common_resizes_are_one_node_each():
    def resize(x):
        return F.interpolate(F.interpolate(x, scale_factor=2), (5, 7), mode="bilinear", antialias=True)

    assert op_counts(assert_exports(resize, torch.randn(1, 2, 4, 6))) == {"Resize": 2}


def test_nan_stays_in_its_channel():
    x = torch.randn(2, 2, 4)
    x[1, 1] = torch.nan
    assert_exports(lambda x: F.interpolate(x, 7, mode="linear"), x)


@pytest.mark.parametrize(
    ("rank", "dtype", "opset"), [(2, torch.float32, 18), (2, torch.float64, 21), (3, torch.float32, 18)]
)
def test_warping_by_an_affine_grid(rank, dtype, opset):
    def warp(x, theta):
        modes = ["bilinear", "nearest", "bicubic" if rank == 2 else "bilinear"]
        options = zip(modes * 2, ["zeros", "border", "reflection", "reflection", "zeros", "border"], strict=True)
        grids = [F.affine_grid(theta, x.shape, ends) for ends in (False, True)]
        return [F.grid_sample(x, grids[at % 2], *option, bool(at % 2)) for at, option in enumerate(options)]

    def inputs(batch, *lengths):
        return torch.randn(batch, 2, *lengths[:rank], dtype=dtype), torch.randn(batch, rank, rank + 1, dtype=dtype)

    more = [inputs(3, 6, 3, 2)]
    assert_exports(warp, *inputs(2, 4, 5, 3), dynamic=[[0, *range(2, 2 + rank)], [0]], more=more, opset_version=opset)


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_a_large_image_is_sampled_where_eager_samples_it(mode, align_corners):
    def shrink(x):
        return F.interpolate(x, (5, 1333), mode=mode, align_corners=align_corners)

    wide = torch.rand(1, 2, 8, 3840)
    assert_exports(shrink, wide, tolerance=1e-5)
    assert_exports(shrink, torch.rand(1, 2, 8, 9), dynamic=[[3]], more=[(wide,)], tolerance=1e-5)
