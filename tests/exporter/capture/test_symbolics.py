import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.onnx import symbolic_helper

import exporter
from tests.support import assert_exports, op_counts

pytestmark = pytest.mark.filterwarnings("ignore")
R = torch.randn


def native(x, function):
    """As a compiled kernel is: beyond any trace."""
    return torch.from_numpy(function(np.frombuffer(x.detach().numpy().tobytes(), np.float32).reshape(x.shape)))


class ClippedSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, limit):
        return native(x, lambda array: array.clip(-limit, limit).sum(1))

    @staticmethod
    @symbolic_helper.parse_args("v", "f")
    def symbolic(g, x, limit):
        return g.op("ReduceSum", g.op("Clip", x, min_f=-limit, max_f=limit), axes_i=[1], keepdims_i=0)


class Positives(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return native(x, lambda array: array[array > 0])

    @staticmethod
    def symbolic(g, x):
        return g.op("Compress", x, g.op("Greater", x, g.op("Constant", value_t=torch.tensor(0.0))))


class Plugin(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2, x.argmax(1)

    @staticmethod
    def symbolic(g, x):
        return g.op("acme::Plugin", x, mode_s="fast", outputs=2)


def test_attributes_of_an_older_opset():
    apply = ClippedSum.apply
    assert_exports(lambda x: apply(x, 0.5) + 1, R(3, 4), dynamic=[[0]], more=[(R(5, 4),)], verify=True)


def test_a_size_that_depends_on_data_is_not_the_example_s():
    assert_exports(lambda x: Positives.apply(x).flip(0), torch.ones(4), more=[(torch.tensor([1.0, -1, 2, -1]),)])


def test_a_custom_domain_stays_in_the_file():
    exported = exporter.export(lambda x: Plugin.apply(x + 1), R(3, 4), verify=False)
    assert op_counts(exported)["Plugin"] == exported.model.opset_imports["acme"] == 1


def test_a_registered_symbolic():
    @torch.library.custom_op("test_symbolics::leaky", mutates_args=())
    def leaky(x: torch.Tensor, slope: float = 0.25) -> torch.Tensor:
        return native(x, lambda array: np.where(array > 0, array, array * slope))

    torch.onnx.register_custom_op_symbolic("test_symbolics::leaky", lambda g, x, a: g.op("LeakyRelu", x, alpha_f=a), 11)
    assert_exports(lambda x: leaky(x), R(3, 4), dynamic=[[0]], more=[(R(5, 4),)])


def test_flex_attention_with_a_table_and_grouped_heads():
    slopes = torch.rand(4)

    def attend(q, k):
        return flex_attention(q, k, k, lambda score, b, h, i, j: score + slopes[h] * (j - i), enable_gqa=True)

    more = [(R(3, 4, 7, 16), R(3, 2, 9, 16))]
    assert_exports(attend, R(2, 4, 5, 16), R(2, 2, 6, 16), dynamic=[{0: "b", 2: "n"}, {0: "b", 2: "m"}], more=more)


def test_flex_attention_with_a_number_for_a_score():
    def attend(q):
        return flex_attention(q, q, q, lambda score, b, h, i, j: torch.where(i >= j, score + (j - i) * 0.1, -torch.inf))

    assert_exports(attend, R(2, 2, 5, 16), dynamic=[[0, 2]], more=[(R(3, 2, 9, 16),)])


def test_flex_attention_with_a_block_mask_that_empties_a_row():
    mask = create_block_mask(lambda b, h, i, j: i > j, None, None, 5, 5, device="cpu")
    assert_exports(lambda q: flex_attention(q, q, q, block_mask=mask), R(2, 2, 5, 16))


def test_flex_attention_with_a_mask_made_in_forward():
    def attend(q):
        mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, q.shape[2], q.shape[2], device="cpu")
        return flex_attention(q, q, q, block_mask=mask)

    assert_exports(attend, R(2, 2, 5, 16), dynamic=[[2]], more=[(R(2, 2, 100, 16),)])
