"""The CUDA forms run here on the CPU provider's kernels for the same ops."""

import pytest
import torch
import torch.nn.functional as F

import exporter
from models import zoo
from tests.support import assert_exports, op_counts

TARGETS = ["portable", "cpu", "cuda"]
TOKENS = {0: "batch", 2: "length"}


def heads(count, length=5, batch=2, width=8, seed=0):
    return torch.randn(batch, count, length, width, generator=torch.Generator().manual_seed(seed))


def mask_with_blind_rows(*shape):
    mask = torch.rand(shape, generator=torch.Generator().manual_seed(1)) < 0.6
    mask[..., 0, :] = False
    return mask


def repeated(x, times=2):
    batch, count, length, width = x.shape
    return x[:, :, None].expand(batch, count, times, length, width).reshape(batch, count * times, length, width)


@pytest.mark.parametrize("target", TARGETS)
def test_every_kind_of_mask_with_fully_masked_rows(target):
    masks = [mask_with_blind_rows(*shape) for shape in [(5, 7), (4, 5, 7), (2, 1, 5, 7), (2, 4, 5, 7), (2, 1, 1, 7)]]
    masks += [torch.randn(2, 1, 5, 7).masked_fill(~masks[2], hidden) for hidden in (-torch.inf, torch.finfo().min)]

    def attend(q, k, v, *masks):
        plain = [F.scaled_dot_product_attention(q, repeated(k), repeated(v), mask, scale=0.3) for mask in masks]
        return [*plain, F.scaled_dot_product_attention(q, repeated(k), repeated(v), is_causal=True)]

    exported = assert_exports(attend, heads(4), heads(2, 7, seed=1), heads(2, 7, seed=2), *masks, target=target)
    assert op_counts(exported)["Softmax"] == (len(masks) + 1 if target == "portable" else 0)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_causal_and_grouped_attention_at_other_sizes(target, dtype):
    def attend(q, k, v, mask):
        sdpa = F.scaled_dot_product_attention
        return (
            sdpa(q, repeated(k), repeated(v), mask[:, None, None]),
            sdpa(q, repeated(k), repeated(v), is_causal=True),
            sdpa(q, k, v, is_causal=True, enable_gqa=True),
            sdpa(k, k, v, is_causal=True),
            sdpa(k, v, v[..., :4]),
        )

    def inputs(batch, length):
        tensors = [heads(count, length, batch, seed=seed).to(dtype) for seed, count in enumerate([4, 2, 2])]
        return *tensors, mask_with_blind_rows(batch, length)

    dynamic = [TOKENS, TOKENS, TOKENS, {0: "batch", 1: "length"}]
    exported = assert_exports(attend, *inputs(2, 5), dynamic=dynamic, more=[inputs(3, 9), inputs(1, 1)], target=target)
    counts = op_counts(exported)
    assert counts["GroupQueryAttention"] == (3 if target == "cpu" or (target, dtype) == ("cuda", torch.float16) else 0)
    assert (counts["MultiHeadAttention"] > 0) == (target != "portable")


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_a_huge_score_does_not_show_through_a_causal_mask(target):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    q, k = heads(2).abs(), heads(2, seed=1)
    k[:, :, -1] = 1e6
    exported = assert_exports(attend, q, k, heads(2, seed=2), dynamic=[TOKENS] * 3, target=target)
    assert op_counts(exported)["MultiHeadAttention"] == 1


@pytest.mark.parametrize(("offset", "fused"), [(0, 1), (1, 0), (None, 0)])
def test_a_cache_is_fused_only_where_the_mask_is_proved_causal(offset, fused):
    def step(q, k, v, past_k, past_v):
        k, v = torch.cat([past_k, k], 2), torch.cat([past_v, v], 2)
        rows = torch.arange(q.shape[2]) + (past_k.shape[2] + (offset or 0))
        mask = None if offset is None else torch.arange(k.shape[2]) <= rows[:, None]
        return F.scaled_dot_product_attention(q, repeated(k), repeated(v), mask), k, v

    def inputs(batch, new, past):
        sizes = [(4, new), (2, new), (2, new), (2, past), (2, past)]
        return [heads(*size, batch, seed=seed) for seed, size in enumerate(sizes)]

    dynamic, more = [TOKENS] * 3 + [{0: "batch", 2: "past"}] * 2, [inputs(1, 1, 6), inputs(3, 4, 0)]
    exported = assert_exports(step, *inputs(2, 5, 3), dynamic=dynamic, more=more, target="cpu")
    assert op_counts(exported)["GroupQueryAttention"] == fused
    assert any("needs ONNX Runtime 1.32" in note for note in exported.report.notes) == bool(fused)
    alone = assert_exports(step, *inputs(1, 5, 3), dynamic=[{2: "length"}] * 3 + [{2: "past"}] * 2, target="cpu")
    assert alone.report.notes == []


@pytest.mark.parametrize("target", TARGETS)
def test_rotary_embedding_is_fused_only_with_equal_halves(target):
    def rotate(x, angles):
        return x * angles.cos()[:, None] + torch.cat([-x[..., 4:], x[..., :4]], -1) * angles.sin()[:, None]

    def three(x, half, whole):
        return rotate(x, torch.cat([half, half], -1)), rotate(x, torch.cat([half[:1]] * 2, -1)), rotate(x, whole)

    exported = assert_exports(three, heads(3), heads(1, width=4)[:, 0], heads(1, seed=1)[:, 0], target=target)
    assert op_counts(exported)["RotaryEmbedding"] == (0 if target == "portable" else 2)
    assert "Neg" not in op_counts(exported)


def test_a_residual_norm_still_gives_its_sum_and_skips_broadcasts():
    weight, bias = heads(1)[0, 0, :2]

    def norms(x, y, row):
        total, other = x + y, x + 2 * y
        early = total * 3
        rms = weight * (other * torch.rsqrt(other.pow(2).mean(-1, keepdim=True) + 1e-3))
        return early, F.layer_norm(total, [8], weight, bias, 1e-2), total, rms, F.layer_norm(x + row, [8], weight)

    counts = op_counts(assert_exports(norms, heads(3)[0], heads(3)[1], heads(1)[0, 0, 0], target="cuda"))
    assert counts["SkipLayerNormalization"] == counts["SkipSimplifiedLayerNormalization"] == 1


FUSED_ON_CUDA = {
    "minilm": {"MultiHeadAttention": 2, "SkipLayerNormalization": 4, "BiasGelu": 2},
    "gpt2": {"MultiHeadAttention": 2, "SkipLayerNormalization": 4, "Gelu": 2},
    "smollm2": {"GroupQueryAttention": 2, "SkipSimplifiedLayerNormalization": 4, "RotaryEmbedding": 4},
}


@pytest.mark.parametrize("name", FUSED_ON_CUDA)
def test_transformers_fuse_and_stay_on_the_device(name):
    example = zoo.load(name, tiny=True, dtype=torch.float16)
    exported = exporter.export(
        example.model, kwargs=example.kwargs, dynamic_shapes=example.dynamic_shapes, target="cuda"
    )
    assert exported.report.validation.status == "passed"
    assert {op: op_counts(exported)[op] for op in FUSED_ON_CUDA[name]} == FUSED_ON_CUDA[name]
    assert exporter.placement(exported.model).findings == ()
    grouped = [node for node in exported.model.graph if node.op_type == "GroupQueryAttention"]
    assert all(node.inputs[2].producer().op_type == "Reshape" for node in grouped)  # or CUDA fuses it wrongly


def test_a_bias_stays_apart_from_its_gelu_on_the_cpu():
    layers = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.GELU(), torch.nn.Linear(6, 4))
    counts = op_counts(assert_exports(layers, torch.randn(2, 3, 4), target="cpu"))
    assert (counts["Sum"], counts["Add"]) == (1, 1)
