import pytest
import torch
from torch import linalg

import exporter
from tests.support import assert_exports, assert_same, op_counts

BOTH_FIELDS = pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])


def square_inputs(dtype, *sizes):
    return [(torch.randn(batch, n, n, dtype=dtype), torch.randn(batch, n, 2, dtype=dtype)) for batch, n in sizes]


@BOTH_FIELDS
def test_square_systems_of_any_size(dtype):
    def run(a, b):
        return linalg.solve(a, b), linalg.slogdet(a), linalg.cholesky(a @ a.mH), linalg.matrix_exp(a)

    first, *more = square_inputs(dtype, (3, 5), (2, 9), (4, 2))
    assert_exports(run, *first, dynamic=[[0, 1, 2], [0, 1]], more=more, tolerance=1e-8)


def test_small_inverses_need_no_loop():
    more = [(torch.eye(3)[[2, 0, 1]].expand(5, 3, 3).clone(),), (torch.ones(0, 3, 3),)]
    assert "Loop" not in op_counts(assert_exports(linalg.inv, torch.randn(2, 3, 3), dynamic=[[0]], more=more))


def test_singular_matrices_give_eagers_info_and_determinant():
    def run(a):
        return (
            linalg.lu_factor_ex(a),
            linalg.inv_ex(a).info,
            linalg.cholesky_ex(a).info,
            linalg.det(a),
            linalg.slogdet(a),
        )

    assert_exports(run, torch.tensor([[[1.0, 2], [2, 4]], [[0, 0], [0, 3]], [[2, 0], [0, 1]], [[-1, 0], [0, 1]]]))


def test_where_eager_raises_the_result_is_not_finite():
    singular, indefinite = torch.tensor([[1.0, 2], [2, 4]]), torch.tensor([[1.0, 2], [2, 1]])
    assert not exporter.export(linalg.inv, (torch.eye(2),))(singular).isfinite().all()
    assert not exporter.export(linalg.cholesky, (torch.eye(2),))(indefinite).isfinite().all()


def test_the_unused_triangle_is_never_read():
    def run(a, b):
        return linalg.solve_triangular(a, b, upper=False), linalg.cholesky(a), linalg.eigvalsh(a)

    lower = torch.rand(5, 5).tril() + 5 * torch.eye(5) + torch.full((5, 5), torch.nan).triu(1)
    assert_exports(run, lower, torch.randn(5, 2))


@pytest.mark.parametrize(
    ("dtype", "hermitian"), [(torch.float64, False), (torch.cdouble, True), (torch.cdouble, False)]
)
def test_ldl_of_indefinite_matrices_takes_lapacks_pivots(dtype, hermitian):
    def run(a, b):
        packed, pivots = linalg.ldl_factor(a, hermitian=hermitian)
        return packed, pivots, linalg.ldl_solve(packed, pivots, b, hermitian=hermitian)

    ((a, b),) = square_inputs(dtype, (12, 7))
    a = a + (a.mH if hermitian else a.mT)
    assert (run(a, b)[1] < 0).any()  # some pivots are 2 x 2 blocks
    assert_exports(run, a, b)


@BOTH_FIELDS
def test_qr_and_lu_of_any_shape_match_eager(dtype):
    def run(a):
        return linalg.qr(a), linalg.lu(a)

    more = [(torch.randn(2, 7, 3, dtype=dtype),), (torch.eye(6, 4, dtype=dtype).repeat(2, 1, 1),)]
    assert_exports(run, torch.randn(2, 5, 4, dtype=dtype), dynamic=[[1, 2]], more=more)


@BOTH_FIELDS
@pytest.mark.parametrize(("shape", "full"), [((6, 4), True), ((3, 5), False)])
def test_svd_rebuilds_the_matrix_from_unitary_factors(dtype, shape, full):
    general = torch.randn(shape, dtype=dtype)
    matrices = torch.stack([general, general[:, :1] @ general[:1], general * 0, torch.eye(*shape, dtype=dtype)])
    left, values, right = exporter.export(lambda a: tuple(linalg.svd(a, full)), (matrices,), verify=False)(matrices)
    count, expected = min(shape), linalg.svd(matrices, full)
    assert (left.shape, right.shape) == (expected.U.shape, expected.Vh.shape)
    assert_same([values, left[..., :count] * values[:, None] @ right[:, :count]], [expected.S, matrices])
    for gram in (left.mH @ left, right @ right.mH):
        assert_same(gram, torch.eye(gram.shape[-1], dtype=dtype).expand_as(gram))


@BOTH_FIELDS
def test_eigh_with_repeated_and_opposite_eigenvalues(dtype):
    basis = linalg.qr(torch.randn(5, 5, dtype=dtype)).Q
    spectra = torch.tensor([[-2, -2, 0, 2, 2], [0, 0, 0, 0, 0], [-3, 1e-6, 1, 1, 40]], dtype=torch.float64)
    matrices = basis * spectra[:, None] @ basis.mH
    values, vectors = exporter.export(lambda a: tuple(linalg.eigh(a)), (matrices,), verify=False)(matrices)
    assert_same([values, vectors * values[:, None] @ vectors.mH], [spectra, matrices])
    assert_same(vectors.mH @ vectors, torch.eye(5, dtype=dtype).expand(3, 5, 5))


def test_what_stands_on_singular_values_at_any_size_and_rank():
    def run(a):
        return linalg.svdvals(a), linalg.pinv(a), linalg.matrix_rank(a), linalg.matrix_norm(a, "nuc")

    low_rank = torch.randn(2, 9, 2).double() @ torch.randn(2, 2, 6).double()
    more = [(low_rank,), (torch.randn(2, 40, 31).double(),)]
    assert_exports(run, torch.randn(2, 5, 4).double(), dynamic=[[1, 2]], more=more)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_extreme_magnitudes_neither_overflow_nor_vanish(scale):
    def run(a):
        return linalg.svdvals(a) / scale, linalg.eigvalsh(a) / scale, linalg.qr(a).Q, linalg.slogdet(a)

    assert_exports(run, torch.randn(5, 5).double() * scale)


def test_general_eigenvalues_are_refused_by_name():
    with pytest.raises(exporter.UnsupportedError, match="linalg_eig"):
        exporter.export(lambda a: linalg.eig(a).eigenvalues, (torch.randn(3, 3),))


def test_the_exponential_of_half_matrices_is_refused():
    with pytest.raises(exporter.UnsupportedError, match="compute it in float32"):
        exporter.export(linalg.matrix_exp, (torch.randn(3, 3).half(),))
