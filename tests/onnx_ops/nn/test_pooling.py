import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import assert_exports, op_counts

aten = torch.ops.aten


def with_special_values(*shape):
    """Ties, NaN, and windows that hold nothing but -inf."""
    x, draw = torch.randn(shape).round(), torch.rand(shape)
    return x.masked_fill(draw < 0.6, -torch.inf).masked_fill(draw > 0.92, torch.nan)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
def test_ceil_mode_at_every_remainder(dtype):
    def pool(x):
        return (
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.avg_pool2d(x, 2, 3, 1, ceil_mode=True, count_include_pad=False),
            F.avg_pool2d(x, 3, 2, ceil_mode=True, divisor_override=2),
            F.max_pool2d(x, 2, 2, 1, ceil_mode=True),
            F.max_pool2d(x, 2, 3, 1, dilation=2, ceil_mode=True),
        )

    first, *more = ((torch.randn(1, 2, n, n + 4).mul(9).to(dtype),) for n in (8, 9, 10, 11))
    assert_exports(pool, *first, dynamic=[[2, 3]], more=more)


def test_maxima_and_indices_with_ties_nan_and_infinity():
    def pool(x):
        return (
            F.max_pool1d(x[0], 2),
            F.max_pool2d(x, 3, 2, 1, return_indices=True),
            F.max_pool3d(x, 2, 1, 1, return_indices=True),
            F.adaptive_max_pool2d(x, (3, 4), return_indices=True),
            F.adaptive_max_pool2d(x, 1, return_indices=True),
        )

    more = [(with_special_values(2, 3, 11, 6),)]
    assert_exports(pool, with_special_values(2, 3, 7, 9), dynamic=[[2, 3]], more=more)


def test_masked_maxima_after_a_convolution_keep_their_infinities():
    def pool(x, weight, padding):
        return F.max_pool1d(F.conv1d(x, weight).masked_fill(padding, -torch.inf), 2)

    assert_exports(pool, torch.randn(1, 2, 6), torch.randn(2, 2, 1), torch.arange(6) > 2)


def test_average_pools_of_a_convolutional_network_are_one_node_each():
    network = nn.Sequential(nn.Conv2d(2, 3, 1), nn.AdaptiveAvgPool2d(2), nn.AdaptiveAvgPool2d(1))
    exported = assert_exports(network, torch.randn(1, 2, 8, 8))
    assert op_counts(exported) == {"Conv": 1, "AveragePool": 1, "GlobalAveragePool": 1}


def test_adaptive_windows_follow_dynamic_sizes():
    def pool(x, like):
        planes = F.adaptive_avg_pool2d(x, (3, None)), F.adaptive_avg_pool2d(x, like.shape)
        return planes, F.adaptive_avg_pool3d(x, 4), F.interpolate(x[0], scale_factor=0.5, mode="area")

    more = [(with_special_values(1, 2, 2, 13), torch.empty(5, 3))]
    assert_exports(pool, torch.randn(1, 2, 7, 9), torch.empty(2, 4), dynamic=[[2, 3], [0, 1]], more=more)


def test_a_window_as_large_as_a_dynamic_input():
    def pool(x):
        return F.max_pool1d(x[0], x.size(3)), F.avg_pool2d(x, x.shape[2:], stride=1), F.max_pool2d(x, (x.size(2), 1))

    assert_exports(pool, torch.randn(1, 2, 5, 6), dynamic=[[2, 3]], more=[(torch.randn(1, 2, 9, 4),)])


def test_unpooling_a_dynamic_image():
    def round_trip(x):
        return F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)

    assert_exports(round_trip, torch.randn(2, 3, 6, 8), dynamic=[[0, 2, 3]], more=[(torch.randn(1, 3, 9, 4),)])


def test_fractional_pools_with_given_samples():
    def pool(x, samples):
        flat = aten.fractional_max_pool2d(x[:, :, 0], [2, 3], [4, 1], samples[..., :2])
        return flat, aten.fractional_max_pool3d(x, [2, 2, 3], [2, 4, 3], samples)

    assert_exports(pool, with_special_values(2, 2, 6, 8, 9), torch.rand(2, 2, 3))


def test_gradients_of_average_pools():
    def gradients(x):
        geometry = [3, 2], [2, 2], [1, 0], True, True, None
        sliding = aten.avg_pool2d_backward(aten.avg_pool2d(x, *geometry), x, *geometry)
        return sliding, aten._adaptive_avg_pool2d_backward(x[..., :4, :3], x)

    assert_exports(gradients, torch.randn(1, 2, 6, 7))
