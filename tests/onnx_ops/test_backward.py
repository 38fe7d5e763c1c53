import math

import pytest
import torch
import torch.nn.functional as F

from tests.support import assert_exports

IMAGE, LABELS = (2, 2, 4, 5), torch.tensor([[3, 0, 3, -1], [1, -1, 2, 0]])
BAGS = torch.tensor([1, 0, 2, 2, 4]), torch.tensor([0, 2, 2])
BLIND_FIRST_QUERY = torch.ones(3, 3, dtype=torch.bool).tril(-1)


def grouped_product(*args):
    import transformers.integrations.moe  # noqa: F401  (registers the op)

    return torch.ops.transformers.grouped_mm_fallback(*args)


CASES = {
    "attention": (
        lambda *qkv: F.scaled_dot_product_attention(*qkv, BLIND_FIRST_QUERY, enable_gqa=True),
        [(2, 4, 3, 8), (2, 2, 3, 8), (2, 2, 3, 8)],
    ),
    "nearest": (lambda x: F.interpolate(x, (7, 3)), [IMAGE]),
    "bilinear": (lambda x: F.interpolate(x, scale_factor=1.7, mode="bilinear"), [IMAGE]),
    "smooth bicubic": (lambda x: F.interpolate(x, (3, 2), mode="bicubic", antialias=True), [IMAGE]),
    "reflect": (lambda x: F.pad(x, (2, -1, 1, 3), "reflect"), [IMAGE]),
    "replicate": (lambda x: F.pad(x, (2, -1, 1, 3), "replicate"), [IMAGE]),
    "adaptive max pool": (lambda x: F.adaptive_max_pool2d(x, 3), [IMAGE]),
    "linear grid": (lambda x, grid: F.grid_sample(x, grid, "bilinear", "reflection", False), [IMAGE, (2, 3, 3, 2)]),
    "cubic grid": (lambda x, grid: F.grid_sample(x, grid, "bicubic", "zeros", True), [IMAGE, (2, 3, 3, 2)]),
    "shrink": (F.softshrink, [(9,)]),
    "masked scatter": (lambda x, source: x.masked_scatter(LABELS > 0, source), [(2, 4), (3, 3)]),
    "weight norm": (lambda v, g: torch._weight_norm(v, g, 0), [(3, 4), (3, 1)]),
    "embedding": (lambda table: F.embedding(BAGS[0], table, 1, scale_grad_by_freq=True), [(5, 3)]),
    "mean of bags": (lambda table: F.embedding_bag(BAGS[0], table, BAGS[1], padding_idx=4), [(5, 3)]),
    "maxima of bags": (lambda table: F.embedding_bag(BAGS[0], table, BAGS[1], mode="max"), [(5, 3)]),
    "weighted bags": (
        lambda table, weights: F.embedding_bag(BAGS[0], table, BAGS[1], mode="sum", per_sample_weights=weights),
        [(5, 3), (5,)],
    ),
    "cdist": (lambda a, b: torch.cdist(a, b, math.inf), [(3, 4), (2, 4)]),
    "cdist of no batch": (torch.cdist, [(0, 3, 4), (1, 2, 4)]),
    "experts": (lambda x, weights: grouped_product(x, weights, torch.tensor([2, 2, 5])), [(6, 4), (3, 4, 2)]),
    "determinant": (lambda a: torch.linalg.det(a) + a.mT.slogdet()[1], [(2, 3, 3)]),
    "softmax of far values": (lambda x: (x * 9).softmax(1), [(20, 10)]),
    "weighted covariance": (lambda a, w: torch.cov(a, fweights=BAGS[0], aweights=w.abs()), [(2, 5), (5,)]),
    **{
        f"least squares by {driver}": (
            lambda a, b, driver=driver: sum(one.sum() for one in torch.linalg.lstsq(a, b, driver=driver)),
            [(2, 4, 3), (2, 4, 2)],
        )
        for driver in ("gels", "gelsd")
    },
    **{
        f"{kind} of segments": (
            lambda x, kind=kind: torch.segment_reduce(x.round(), kind, lengths=torch.tensor([2, 0, 3]), initial=0.5),
            [(5, 4)],
        )
        for kind in ("sum", "mean", "max", "prod")
    },
    "pdist": (lambda a: F.pdist(a, 1.5), [(4, 3)]),
    "margin": (lambda x: F.multi_margin_loss(x, LABELS[:, 0], p=2), [(2, 4)]),
    "multilabel margin": (lambda x: F.multilabel_margin_loss(x, LABELS), [(2, 4)]),
}


@pytest.mark.parametrize("name", CASES)
def test_gradients(name):
    function, shapes = CASES[name]

    def gradients(*tensors):
        with torch.enable_grad():
            leaves = [tensor.detach().requires_grad_() for tensor in tensors]
            return torch.autograd.grad(function(*leaves).sin().sum(), leaves)

    generator = torch.Generator().manual_seed(0)
    assert_exports(gradients, *(torch.randn(shape, generator=generator) for shape in shapes))
