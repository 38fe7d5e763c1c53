import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as attention

from tests.support import assert_exports, op_counts


def mask_with_a_blind_row(*shape):
    mask = torch.rand(shape) > 0.4
    mask[..., -1, :] = False
    return mask


@pytest.mark.parametrize("opset", [21, 23])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_every_kind_of_mask_with_grouped_heads(opset, dtype):
    def attend(query, key, mask):
        zeros = torch.zeros_like(mask, dtype=dtype)
        masks = mask, mask[:, :, :1], *(zeros.masked_fill(~mask, low) for low in (-torch.inf, torch.finfo(dtype).min))
        causal = attention(query, key, key, is_causal=True, scale=0.3, enable_gqa=True)
        return causal, [attention(query, key, key * 2, given, enable_gqa=True) for given in masks]

    def inputs(batch, length, total):
        query, key = torch.randn(batch, 4, length, 8, dtype=dtype), torch.randn(batch, 2, total, 8, dtype=dtype)
        return query, key, mask_with_a_blind_row(batch, 1, length, total)

    dynamic = [{0: "batch", 2: "length"}, {0: "batch", 2: "total"}, {0: "batch", 2: "length", 3: "total"}]
    more = [inputs(1, 1, 7), inputs(3, 6, 4)]
    exported = assert_exports(attend, *inputs(2, 3, 5), dynamic=dynamic, more=more, opset_version=opset)
    assert op_counts(exported)["Attention"] == (3 if opset == 23 else 0)


def test_no_keys_give_zeros():
    more = [(torch.randn(2, 3, 4), torch.randn(2, 0, 4), torch.ones(3, 0, dtype=torch.bool))]
    args = torch.randn(2, 3, 4), torch.randn(2, 5, 4), mask_with_a_blind_row(3, 5)
    assert_exports(lambda q, k, mask: attention(q, k, k, mask), *args, dynamic=[None, [1], [1]], more=more)


def test_layers_share_the_work_on_the_mask():
    def stack(depth):
        def run(x, mask):
            for _ in range(depth):
                x = attention(x, x, x, mask)
            return x

        return op_counts(assert_exports(run, torch.randn(1, 2, 4, 8), mask_with_a_blind_row(4, 4)))

    assert stack(2) - stack(1) == {"MatMul": 2, "Mul": 2, "Add": 1, "Softmax": 1, "Transpose": 1}


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_fused_layers_of_eval_mode(norm_first):
    def run(x, padding, *parameters):
        projections, dense, norms = parameters[:4], parameters[4:8], parameters[8:]
        options = norm_first, norm_first, 1e-5
        return (
            torch._native_multi_head_attention(x, x, x, 8, 2, *projections, padding, True, norm_first, 1),
            torch._transformer_encoder_layer_fwd(x, 8, 2, *projections, *options, *norms, *dense, padding, 1),
        )

    parameters = [torch.randn_like(tensor) for tensor in nn.TransformerEncoderLayer(8, 2, 16).parameters()]
    assert_exports(run, torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]]), *parameters)


def test_a_decoder_with_a_causal_mask_as_input():
    def inputs(length):
        return torch.randn(length, 2, 8), torch.randn(4, 2, 8), nn.Transformer.generate_square_subsequent_mask(length)

    decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(8, 2, 16), 1)
    assert_exports(decoder, *inputs(5), dynamic=[[0], None, [0, 1]], more=[inputs(3)])
