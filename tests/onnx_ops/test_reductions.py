import math

import pytest
import torch

from tests.support import assert_exports

NAN, INF = math.nan, math.inf
SPECIAL = torch.tensor(
    [[1, NAN, 3, NAN], [INF, NAN, -INF, 0], [INF, -INF, 2, INF], [-INF, -1000, -1001, -INF], [-INF] * 4]
)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
def test_nan_wins_every_extreme(dtype):
    def extremes(x):
        whole = x.max(), x.argmin(), x.argmax(keepdim=True)
        return whole, tuple(x.max(1)), tuple(x.min(0, keepdim=True)), tuple(x.cummax(1)), tuple(x.cummin(0))

    assert_exports(extremes, SPECIAL.to(dtype))


def test_sums_and_norms_of_special_values():
    def sums(x):
        return (
            x.logsumexp(1),
            x.logcumsumexp(1),
            x.nansum(1),
            x.nanmean(0),
            [x.norm(p, 1) for p in (0, 1, 2, -INF, INF)],
        )

    assert_exports(sums, SPECIAL)


def test_large_integers_are_exact():
    x = torch.tensor([[2**60 + 1, 3, -(2**55) - 7, 2**62, 2**62], [1, 2**31 + 5, 7, 2**32 - 1, 9]]).repeat(1, 5)

    def reductions(x):
        return x.sum(1), x.sum(), x[:, :5].prod(1), x.cumsum(1), x.cumprod(1), x.amax(1), tuple(x.min(1))

    assert_exports(reductions, x)


def test_narrow_integers_wrap():
    x = torch.tensor([[100, 100, -7], [127, 2, 5]], dtype=torch.int8)
    assert_exports(
        lambda x: (x.sum(1, dtype=x.dtype), x.prod(1, dtype=x.dtype), x.cumsum(1, dtype=x.dtype), x.sum()), x
    )


def test_reductions_of_a_selection_that_may_be_empty():
    def reductions(x):
        kept = x[x > 0]
        flags = (kept > 1).any(), (kept > 1).all()
        return kept.sum(), kept.mean(), kept.prod(), kept.var(), kept.norm(), kept.cumprod(0), kept.median(), flags

    assert_exports(reductions, torch.randn(9), more=[(-torch.ones(9),), (torch.arange(9.0) - 7,)])


def test_scans_follow_a_dynamic_length():
    def scans(x):
        return x.cumprod(1), tuple(x.cummax(1)), x.logcumsumexp(1), torch.complex(x, -x / 2).cumprod(1)

    assert_exports(scans, torch.randn(2, 5), dynamic=[[1]], more=[(torch.randn(2, n),) for n in (1, 8, 17)])


def test_cumprod_survives_a_stretch_that_overflows():
    assert_exports(lambda x: x.cumprod(0), torch.tensor([1e-30, 1e-8, 1e30, 1e30, 0, 1e30, 1e30]))


def test_variance_far_from_zero():
    def moments(x):
        return x.var(1), x.std(0, correction=0), torch.var_mean(x, correction=0.5), x.var(0, correction=9)

    assert_exports(moments, torch.randn(4, 8) + 100, dynamic=[[0]], more=[(torch.randn(7, 8),)])


def test_half_mean_over_a_dynamic_axis_does_not_overflow():
    assert_exports(lambda x: x.mean(), torch.full((300,), 1000.0).half(), dynamic=[[0]])


def test_long_sums_are_as_exact_as_eager():
    def sums(x):
        return x.sum(0), x.mean(), x.var(), x.std(0), x.logsumexp(0), x.cumsum(0)[-3:]

    long = torch.rand(400_000, 2) + 1
    assert_exports(sums, long, tolerance=1e-6)
    assert_exports(sums, long[:9].clone(), dynamic=[[0]], more=[(long,)], tolerance=1e-6)


@pytest.mark.parametrize("dynamic", [None, [[0]]])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_sum_of_millions_of_large_integers_is_exact(dtype, dynamic):
    terms = torch.iinfo(dtype).max - torch.randint(1000, [2**22 + 2**20], dtype=dtype)
    assert_exports(lambda x: (x.sum(), (-x).sum(), x[:9].sum(), (x[:3] + 1000).sum()), terms, dynamic=dynamic)
