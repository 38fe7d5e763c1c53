import math

import pytest
import torch

import exporter
from tests.support import assert_same, ramp

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

DYNAMIC = torch.export.Dim.DYNAMIC


def matrix(rows, columns):
    return ramp(rows, columns) * (ramp(rows, columns) % 3 == 0)


def coo(indices, values, x):
    return torch.sparse_coo_tensor(indices, values, (x.shape[0], x.shape[0]))


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_constant(layout):
    table = matrix(4, 5).to_sparse(layout=layout)

    def function(x):
        return torch.sparse.mm(table, x), table @ x[:, 0], table.to_dense() * x.sum(), (table * 2).values().sum()

    exported = exporter.export(function, (ramp(5, 2),), dynamic_shapes=[{1: "n"}])
    assert_same(exported(ramp(5, 7)), function(ramp(5, 7)))


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_an_input_and_a_result(layout):
    def function(adjacency, x):
        return adjacency @ x, adjacency * 2

    example = matrix(4, 4).to_sparse(layout=layout), ramp(4, 2)
    exported = exporter.export(function, example, dynamic_shapes=[{0: "n", 1: "n"}, {0: "n"}])
    for dense in (matrix(7, 7), torch.zeros(2, 2)):
        product, doubled = exported(dense.to_sparse(layout=layout), ramp(len(dense), 2))
        assert doubled.layout == layout
        assert_same((product, doubled.to_dense()), (dense @ ramp(len(dense), 2), dense * 2))


def test_one_built_in_forward_with_repeated_indices():
    def function(indices, values, x):
        a = coo(indices, values, x)
        return (
            (a.t() @ x, x.t() @ a, torch.addmm(x, a, x, beta=2, alpha=3), (a + a.t()).to_dense()),
            (a.coalesce().values(), a.coalesce().indices(), a.coalesce().abs().to_dense(), (a * x[:, :1]).to_dense()),
            (torch.sparse.sum(a), torch.sparse.sum(a, 1).to_dense(), torch.sparse.softmax(a, 1).to_dense()),
            (a.to_sparse_csr().crow_indices(), x.relu().to_sparse().values()),
        )

    example = torch.tensor([[0, 2, 1], [1, 0, 1]]), ramp(3), ramp(3, 2)
    exported = exporter.export(function, example, dynamic_shapes=[{1: "e"}, {0: "e"}, {0: "n"}])
    other = torch.tensor([[3, 0, 3, 3, 4], [1, 0, 1, 2, 0]]), ramp(5) - 2.5, ramp(5, 2) - 4
    assert_same(exported(*other), function(*other))


def test_memory_follows_the_entries():
    def function(indices, values, x):
        return coo(indices, values, x).coalesce() @ x

    example = torch.tensor([[0, 2], [1, 0]]), ramp(2), ramp(3, 1)
    exported = exporter.export(function, example, dynamic_shapes=[None, None, {0: DYNAMIC}])
    x = ramp(1_000_000, 1).index_fill(0, torch.tensor(5), math.inf)  # dense, it would take 4 TB and give NaN
    assert_same(exported(*example[:2], x), function(*example[:2], x))


def test_what_has_no_rule_is_refused_with_its_line():
    table = matrix(3, 3).to_sparse()
    with pytest.raises(exporter.CaptureError, match=r"(?s)not supported on a sparse tensor.*test_sparse\.py"):
        exporter.export(lambda x: (table @ x.to_sparse()).to_dense(), (ramp(3, 3),))
