"""Models that are right in plain float16 on their example, and wrong at another size or scale."""

import math

import torch
import torch.nn.functional as F
from torch import nn

LENGTH = [{1: "length"}]
LARGEST_ERROR = 0.005  # of the output's norm


class Net(nn.Module):
    def __init__(self, code, **modules):
        super().__init__()
        self.code, self.first, self.second = code, nn.Linear(32, 32), nn.Linear(32, 32)
        for name, module in modules.items():
            self.add_module(name, module)
        self.eval()

    def forward(self, x):
        return self.code(self, x)


def rows(length, scale=1.0):
    return torch.randn(2, length, 32) * scale


def normed(x):
    return F.layer_norm(x, x.shape[-1:])


def heads(x):
    return x.unflatten(-1, (2, 16)).transpose(1, 2)


def positions(net, x):
    angles = torch.arange(x.shape[1]).float()[:, None] @ torch.exp(torch.arange(16.0) * -0.5)[None]
    return net.second(net.first(x) + torch.cat([angles.sin(), angles.cos()], -1))


def rms_norm(net, x):
    h = net.first(x)
    return net.second(h * (h.square().mean(-1, keepdim=True) + 1e-6).rsqrt())


def softmax_spelled_out(net, x):
    weights = (net.first(x) * 8).exp()
    return net.second(weights / weights.sum(-1, keepdim=True))


def gram_matrix(net, x):
    h = net.first(normed(x)).relu() * 4
    return net.second(h.mT @ h / x.shape[1])


def distances(net, x):
    h = x + 100
    return net.second(x) + (h.square().sum(-1, keepdim=True) - (h @ h.mT)[..., :1])


def masked_by(lowest, fused):
    def code(net, x):
        q = net.first(normed(x))
        bias = (x[:, None, None, :, 0] < 2.5) * lowest
        if fused:
            return net.second(F.scaled_dot_product_attention(*[heads(q)] * 3, bias).transpose(1, 2).flatten(2))
        return net.second((q @ q.mT / math.sqrt(32) + bias[:, 0]).softmax(-1) @ q)

    return code


def in_a_loop(net, x):
    total = torch.zeros_like(x[:, 0])
    for step in range(x.shape[1]):
        total = total + net.first(x[:, step]).abs() * 100
    return net.second(total)


def in_a_branch(net, x):
    h = net.first(normed(x))
    return net.second(h * 1e6 if x.shape[1] > 8 else h.relu())


def no_key_is_seen():
    return rows(8).clamp(max=2)


AIMED = {
    "a loud input": (lambda net, x: net.second(normed(net.first(x))), lambda: rows(8, 1e9)),
    "a quiet input": (lambda net, x: F.linear(x, net.first.weight), lambda: rows(8, 1e-9)),
    "a square": (rms_norm, lambda: rows(8, 1e3)),
    "positions": (positions, lambda: rows(6000)),
    "a long sum": (lambda net, x: net.second((net.first(normed(x)).abs() + 9).sum(1)), lambda: rows(9000)),
    "a running sum": (lambda net, x: net.second(net.first(normed(x)).abs().cumsum(1) * 50), lambda: rows(5000)),
    "a product over a long axis": (gram_matrix, lambda: rows(40_000)),
    "a row of zeros": (
        lambda net, x: net.second(F.normalize(F.linear(x, net.first.weight), dim=-1)),
        lambda: rows(8).index_fill(1, torch.tensor(0), 0),
    ),
    "a log": (lambda net, x: net.second(net.first((x * x + 1e-12).log())), lambda: rows(8, 1e-5)),
    "an exp": (softmax_spelled_out, lambda: rows(8, 3)),
    "a sine of a product": (lambda net, x: net.second((net.first(x) * 30).sin()), lambda: rows(8, 10)),
    "a difference of squares": (distances, lambda: rows(9)),
    "a large bounded stream": (
        lambda net, x: net.second(normed(normed(x) + net.first(normed(x)).relu() * 9e4)),
        lambda: rows(20),
    ),
    "tiny bounded values": (
        lambda net, x: F.linear(net.first(normed(x)).relu() * 1e-9, net.second.weight),
        lambda: rows(20),
    ),
    "a gate that the example leaves shut": (
        lambda net, x: net.second(net.first(normed(x)) + (normed(x) - 5).relu() * 1e7),
        lambda: rows(8).index_fill(2, torch.tensor(0), 1e3),
    ),
    "a mask of -1e9": (masked_by(-1e9, fused=False), no_key_is_seen),
    "a mask of -1e4": (masked_by(-1e4, fused=False), no_key_is_seen),
    "a fused mask of -1e9": (masked_by(-1e9, fused=True), no_key_is_seen),
    "a fused mask of -1e4": (masked_by(-1e4, fused=True), no_key_is_seen),
    "a loop": (in_a_loop, lambda: rows(3000)),
    "a branch": (in_a_branch, lambda: rows(9)),
}


def aimed_model(name):
    """The model, its example, and the input that is aimed at it."""
    code, other = AIMED[name]
    model, example = Net(code), rows(8)
    example[:, 0, 0] = 3  # a key that the masks show
    return model, example, other()
