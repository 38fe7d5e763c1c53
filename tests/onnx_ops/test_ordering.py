import math

import pytest
import torch

from tests.support import assert_exports

NAN, INF = math.nan, math.inf
SPECIAL = torch.tensor([[2, NAN, 1, INF, 2, NAN], [0, -INF, 5, 0, 3, 0], [4, 1, NAN, 1, 7, 8]])


def test_order_statistics_with_nan_and_ties():
    def statistics(x):
        found = (
            x.sort(stable=True),
            x.sort(dim=0, descending=True, stable=True),
            x.median(1),
            x.nanmedian(1),
            x[1].mode(),
        )
        return [tuple(pair) for pair in found], x.median(), x.nanmedian(), x.topk(3)[0], x.kthvalue(5)[0]

    assert_exports(statistics, SPECIAL)


@pytest.mark.parametrize("interpolation", ["linear", "lower", "higher", "nearest", "midpoint"])
def test_quantiles_follow_a_dynamic_length(interpolation):
    def quantiles(x, q):
        options = {"interpolation": interpolation}
        return x.quantile(0.5, 1, **options), x.nanquantile(q, 1, keepdim=True, **options), x.quantile(q, **options)

    q, holes = torch.tensor([0, 0.3, 1]), torch.tensor([[1, NAN, 4, 2], [NAN] * 4])
    assert_exports(quantiles, torch.randn(2, 7), q, dynamic=[[1], None], more=[(holes, q)])


def test_searches_follow_a_dynamic_length():
    def searches(edges, x):
        return torch.searchsorted(edges, x), torch.bucketize(x, edges, right=True), torch.isin(x, edges.flip(0))

    x = torch.tensor([-INF, 0, 1, 2, 2.5, 7, INF, NAN])
    more = [(torch.tensor(edges), x) for edges in ([2.0], [-INF, 1, 1, 2, 2, 2, 7, INF], [1, 2, NAN, NAN])]
    assert_exports(searches, torch.tensor([0.0, 2, 5]), x, dynamic=[[0], None], more=more)


def test_distinct_values_keep_each_nan():
    def distinct(x):
        return x.unique(return_counts=True), x.unique_consecutive(return_inverse=True, return_counts=True)

    assert_exports(distinct, SPECIAL, more=[(torch.ones(3, 6),)])


def test_distinct_slices_of_any_number():
    def distinct(x):
        options = {"return_inverse": True, "return_counts": True}
        return x.unique(dim=0, **options), x.unique(dim=1, **options), x.T.unique_consecutive(dim=-1, **options)

    more = [(torch.randint(-1, 1, (40, 3)),), (torch.zeros(1, 3, dtype=torch.int64),)]
    assert_exports(distinct, torch.randint(2, (9, 3)), dynamic=[[0]], more=more)


def test_distinct_values_of_nothing():
    assert_exports(lambda x: x[x > 0].unique(return_counts=True), torch.arange(4), more=[(-torch.arange(4),)])


def test_histograms_with_values_on_the_edges():
    def histograms(x):
        counted = torch.histogram(x, 4, range=(0.0, 2.0), weight=x), torch.histogram(x, 3, density=True)
        return (
            x.histc(4, 0, 2),
            x.histc(5),
            torch.histogramdd(torch.stack([x, x * x]).T, [2, 3], density=True)[0],
            [tuple(pair) for pair in counted],
        )

    x = torch.tensor([-1, 0, 0.5, 0.7, 1, 2, 2, 3])
    assert_exports(histograms, x, dynamic=[[0]], more=[(torch.ones(3),), (torch.randn(50),)])


def test_bincount_grows_with_the_data():
    def counts(x, weights):
        return x.bincount(minlength=4), x.bincount(weights)

    weights = torch.rand(3)
    assert_exports(counts, torch.tensor([1, 1, 0]), weights, more=[(torch.tensor([9, 2, 9]), weights)])


@pytest.mark.parametrize("interpolation", ["nearest", "lower", "higher"])
def test_a_rank_on_the_edge_between_two_elements_is_eagers(interpolation):
    def quantiles(x):
        return [
            find(x, q, interpolation=interpolation) for find in (torch.quantile, torch.nanquantile) for q in (0.3, 0.7)
        ]

    assert_exports(quantiles, torch.randn(40), dynamic=[[0]], more=[(torch.randn(n),) for n in (6, 11, 16, 21, 36)])
