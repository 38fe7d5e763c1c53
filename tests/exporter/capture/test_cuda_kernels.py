"""The ops that only CUDA has. Each is exported on CPU tensors, and held to the ordinary op that it stands for."""

import pytest
import torch
import torch.nn.functional as F

import exporter
from exporter.capture.training import layers
from exporter.torch_internals import FakeTensorMode
from tests.support import assert_same

aten = torch.ops.aten
ONES, NO_FLAGS = [1, 1], (False, False, False)
IMAGE, KERNEL, CHANNELS = (2, 4, 6, 5), (4, 4, 3, 3), (4,)
QUERY, KEY = (2, 3, 5, 8), (2, 3, 7, 8)


def lstm(x, state, *weights):
    return torch.lstm(x, [state, state], weights, True, 1, 0.0, False, False, False)


def cudnn_lstm(x, state, *weights):
    return torch._cudnn_rnn(x, weights, 4, None, state, state, 2, 3, 0, 1, False, 0.0, False, False, [], None)[:3]


def normalized(x, weight):
    return torch.batch_norm_elemt(x, weight, weight, *torch.batch_norm_stats(x, 1e-3), 1e-3)


# The kernel, the ordinary op, and the shapes of their operands.
KERNELS = {
    "convolution": (
        lambda x, w: torch.cudnn_convolution(x, w, [1, 0], [2, 1], ONES, 1, *NO_FLAGS),
        lambda x, w: F.conv2d(x, w, None, [2, 1], [1, 0]),
        [IMAGE, KERNEL],
    ),
    "transposed convolution": (
        lambda x, w: aten.cudnn_convolution_transpose(x, w, ONES, [1, 0], [2, 1], ONES, 1, *NO_FLAGS),
        lambda x, w: F.conv_transpose2d(x, w, None, [2, 1], 1, [1, 0]),
        [IMAGE, KERNEL],
    ),
    "convolution, sum and relu": (
        lambda x, w, b: aten.cudnn_convolution_add_relu.default(x, w, x, 2, b, ONES, ONES, ONES, 1),
        lambda x, w, b: (F.conv2d(x, w, b, padding=1) + 2 * x).relu(),
        [IMAGE, KERNEL, CHANNELS],
    ),
    "depthwise convolution": (
        lambda x, w: aten._conv_depthwise2d(x, w, [3, 3], None, ONES, ONES, ONES),
        lambda x, w: F.conv2d(x, w, padding=1, groups=4),
        [IMAGE, (4, 1, 3, 3)],
    ),
    "grid sampler": (
        torch.cudnn_grid_sampler,
        lambda x, grid: F.grid_sample(x, grid, align_corners=True),
        [IMAGE, (2, 3, 3, 2)],
    ),
    "batch norm": (
        lambda x, w: torch.cudnn_batch_norm(x, w, w, None, None, True, 0.1, 1e-3)[0],
        lambda x, w: F.batch_norm(x, None, None, w, w, True, 0.1, 1e-3),
        [IMAGE, CHANNELS],
    ),
    "batch statistics": (
        normalized,
        lambda x, w: F.batch_norm(x, None, None, w, w, True, 0.1, 1e-3),
        [IMAGE, CHANNELS],
    ),
    "lstm": (cudnn_lstm, lstm, [(5, 2, 4), (1, 2, 3), (12, 4), (12, 3), (12,), (12,)]),
    "lstm cell": (
        lambda x, h, w, u: aten._thnn_fused_lstm_cell(x @ w.T, h @ u.T, h)[:2],
        lambda x, h, w, u: torch.lstm_cell(x, (h, h), w, u),
        [(2, 4), (2, 3), (12, 4), (12, 3)],
    ),
    "gru cell": (
        lambda x, h, w, u, b: aten._thnn_fused_gru_cell(x @ w.T, h @ u.T, h, b, 2 * b)[0],
        lambda x, h, w, u, b: torch.gru_cell(x, h, w, u, b, 2 * b),
        [(2, 4), (2, 3), (9, 4), (9, 3), (9,)],
    ),
    "efficient attention": (
        lambda q, k, v, bias: aten._scaled_dot_product_efficient_attention(q, k, v, bias, True, scale=0.3)[0],
        lambda q, k, v, bias: F.scaled_dot_product_attention(q, k, v, bias, scale=0.3),
        [QUERY, KEY, KEY, (2, 3, 5, 7)],
    ),
    "flash attention": (
        lambda q, k, v: aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True)[0],
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        [QUERY, QUERY, QUERY],
    ),
    "cudnn attention": (
        lambda q, k, v: aten._scaled_dot_product_cudnn_attention(q, k, v, None, True)[0],
        F.scaled_dot_product_attention,
        [QUERY, KEY, KEY],
    ),
}


def with_gradients(function):
    def model(*operands):
        with torch.enable_grad():
            operands = [operand.detach().requires_grad_() for operand in operands]
            results = function(*operands)
            first = results[0] if isinstance(results, tuple) else results
            return torch.autograd.grad(first.sin().sum(), operands)

    return model


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("wrapped", [lambda function: function, with_gradients], ids=["forward", "backward"])
def test_a_kernel_computes_what_the_ordinary_op_does(name, wrapped):
    kernel, ordinary, shapes = KERNELS[name]
    operands = tuple(torch.randn(shape) / 2 for shape in shapes)
    exported = exporter.export(wrapped(kernel), operands, verify=False)
    assert_same(exported(*operands), wrapped(ordinary)(*operands))


def test_the_efficient_kernel_pads_its_logsumexp_to_blocks_of_32():
    q = torch.randn(QUERY)
    exported = exporter.export(
        lambda q: aten._scaled_dot_product_efficient_attention(q, q, q, None, True, scale=1.0)[1], (q,), verify=False
    )
    assert_same(exported(q), F.pad((q @ q.mT).logsumexp(-1), (0, 27), value=torch.inf))


def test_the_flash_kernels_own_causal_mask_is_refused():
    with pytest.raises(exporter.UnsupportedError, match="starts at the last key"):
        exporter.export(KERNELS["flash attention"][0], tuple(map(torch.randn, (QUERY, KEY, KEY))), verify=False)


def test_fused_dropout_takes_the_share_that_it_keeps():
    ones = torch.ones(10_000)
    result, mask = exporter.export(lambda x: torch._fused_dropout(x, 0.8), (ones,), verify=False)(ones)
    assert_same(result, mask / 0.8)
    assert 0.75 < mask.float().mean() < 0.85


@pytest.mark.parametrize("device", ["cuda:0", "cuda:1"])
def test_tensors_on_any_gpu_are_captured_with_their_aliases(device):
    def model(x, w):
        same, other = aten.to.device(x, x.device, x.dtype), aten._to_copy(x, device=torch.device("cuda:2"))
        x.add_(1)
        return F.scaled_dot_product_attention(same, aten._to_copy(other, device=x.device), x) @ w

    with FakeTensorMode():
        fakes = torch.empty(QUERY, device=device), torch.empty(8, 2, device=device)
    exported = exporter.export(model, fakes, dynamic_shapes=[{2: "length"}, None], verify=False)
    x, w = torch.randn(2, 3, 9, 8), torch.randn(8, 2)
    assert_same(exported(x.clone(), w), F.scaled_dot_product_attention(x + 1, x, x + 1) @ w)


def test_attention_under_autograd_on_a_gpu_leaves_the_fused_kernels():
    with FakeTensorMode():
        fake = torch.empty(QUERY, device="cuda:1")
    assert not layers._unfused_on_gpu(lambda _: torch.backends.cuda.flash_sdp_enabled(), fake)
    assert layers._unfused_on_gpu(lambda _: torch.backends.cuda.flash_sdp_enabled(), torch.empty(1))
