import pytest
import torch
import torch.nn.functional as F

from tests.support import assert_exports, op_counts


def test_linear_layers_take_the_forms_that_runtimes_fuse():
    assert op_counts(assert_exports(torch.nn.Linear(3, 4), torch.randn(2, 3))) == {"Gemm": 1}
    assert op_counts(assert_exports(torch.nn.Linear(3, 4), torch.randn(2, 5, 3))) == {"MatMul": 1, "Add": 1}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
def test_a_beta_of_zero_ignores_nan_and_factors_keep_their_precision(dtype):
    def run(nan, x):
        return torch.addmm(nan, x, x, beta=0), torch.baddbmm(nan, x[None], x[None], beta=0), x.addmm(x, x, alpha=0.1)

    assert_exports(run, torch.full((3,), torch.nan, dtype=dtype), torch.randn(3, 3, dtype=dtype))


def test_integer_products_are_exact_beyond_float64():
    def run(x):
        return x @ x, x.addmm(x, x, beta=3, alpha=-2), F.linear(x, x, x[0]), torch.einsum("ij,jk", x, x)

    assert_exports(run, torch.tensor([[2**30 + 1, 3], [-5, 2**30 + 7]]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
def test_an_empty_inner_axis_sums_to_zero(dtype):
    def run(a, b, bias):
        return a @ b, a[None] @ b, torch.addmm(bias, a, b, beta=2), torch.einsum("ij,jk", a, b), a[0] @ b

    def inputs(n):
        return tuple(torch.ones(shape, dtype=dtype) for shape in [(2, n), (n, 3), (3,)])

    assert_exports(run, *inputs(4), dynamic=[[1], [0], None], more=[inputs(0)])


def test_einsum_forms():
    equations = ["...ij,...jk", "b...j,...jK->Kb...", "...ij,...jk->ik", "abij,cjk->", " a b i j , c j j -> b c "]

    def run(a, b, square):
        results = [torch.einsum(equation, a, b) for equation in equations]
        return (
            *results,
            torch.einsum("ii", square),
            torch.einsum("Ba", square),
            torch.einsum("ij,jk", square[:, :1], square),
        )

    assert_exports(run, torch.randn(2, 1, 3, 4), torch.randn(3, 4, 4), torch.randn(4, 4))


def test_int8_products_do_not_saturate():
    a, b = torch.full((20, 64), 127, dtype=torch.int8), torch.full((64, 8), -128, dtype=torch.int8)
    assert_exports(torch._int_mm, a, b, more=[(torch.randint_like(a, -128, 128), torch.randint_like(b, -128, 128))])
    assert_exports(torch._weight_int8pack_mm, torch.randn(3, 64), b.T.contiguous(), torch.rand(8) / 100)


def test_scaled_float8_product():
    def run(a, b, scale_a, scale_b):
        a, b = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn)
        return torch._scaled_mm(a, b.T, scale_a, scale_b, out_dtype=torch.float32)

    assert_exports(run, torch.randn(16, 32), torch.randn(16, 32), torch.tensor(0.5), torch.tensor(3.0))


def test_grouped_product_follows_the_routing_at_run_time():
    def inputs(*ends):
        return torch.randn(ends[-1], 16).bfloat16(), torch.randn(4, 8, 16).bfloat16(), torch.tensor(ends).int()

    def experts(tokens, weights, ends):
        return torch._grouped_mm(tokens, weights.mT, ends)

    assert_exports(
        experts, *inputs(2, 3, 5, 8), dynamic=[[0], None, None], more=[inputs(0, 0, 3, 3), inputs(5, 5, 5, 6)]
    )


def test_grouped_products_of_other_ranks():
    def run(stack, matrix, ends):
        products = torch._grouped_mm(stack, matrix.T, ends), torch._grouped_mm(matrix, matrix.T, ends)
        return *products, torch._grouped_mm(stack, stack.mT)

    assert_exports(run, torch.randn(2, 8, 16).bfloat16(), torch.randn(16, 16).bfloat16(), torch.tensor([8, 16]).int())


def test_distances_at_other_sizes():
    def run(a, b):
        distances = [torch.cdist(a, b, p) for p in (0, 1, 2, 2.5, torch.inf)]
        return *distances, F.pdist(b), F.cosine_similarity(a[:, :, None], b, dim=-1), F.pairwise_distance(b, b.flip(0))

    def inputs(rows, others):
        return torch.randn(2, rows, 3), torch.randn(others, 3)

    assert_exports(run, *inputs(4, 5), dynamic=[[1], [0]], more=[inputs(7, 2), inputs(30, 3)])


def test_cosine_similarity_broadcasts_before_it_normalizes():
    def run(a, b):
        return F.cosine_similarity(a, b), F.cosine_similarity(b[0], a, dim=0), F.cosine_similarity(a * 0, b)

    assert_exports(run, torch.randn(3, 1), torch.randn(3, 4))
