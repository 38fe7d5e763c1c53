"""Seeded encoders in many styles, with masks and values that are hard on a pass that skips tokens."""

import math
import random

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS, LONGEST = 16, 2, 32
LOWEST = torch.finfo().min


def _places(mask):
    return torch.arange(mask.shape[1])


# From the user's mask to whether a query sees a key, as [rows, 1, queries or 1, keys].
SIGHTS = {
    "keys": lambda mask: (mask != 0)[:, None, None],
    "positive keys": lambda mask: (mask > 0)[:, None, None],
    "pairs": lambda mask: (mask[:, None, None] * mask[:, None, :, None]).bool(),
    "causal": lambda mask: (mask != 0)[:, None, None] & (_places(mask)[:, None] >= _places(mask)),
    "window": lambda mask: (mask != 0)[:, None, None] & ((_places(mask)[:, None] - _places(mask)).abs() <= 2),
    "segments": lambda mask: mask[:, None, None] == mask[:, None, :, None],
    "keys or self": lambda mask: (mask != 0)[:, None, None] | (_places(mask)[:, None] == _places(mask)),
    "next key": lambda mask: (mask != 0)[:, None, None] | (_places(mask)[:, None] + 1 == _places(mask)),
}


def _spelled_out(hide):
    return lambda q, k, v, sight, mask: hide(q @ k.mT / math.sqrt(q.shape[-1]), sight, mask).softmax(-1) @ v


def _with_merged_heads(q, k, v, sight, mask):
    rows, heads, length, _ = q.shape
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).view(rows, heads, length, length)
    weights = scores.masked_fill(~sight, LOWEST).softmax(-1)
    return torch.bmm(weights.flatten(0, 1), v.flatten(0, 1)).view(q.shape)


def _distances(mask):
    return (_places(mask)[:, None] - _places(mask)).float().cos()


ATTENTIONS = {
    "sdpa": lambda q, k, v, sight, mask: F.scaled_dot_product_attention(q, k, v, sight),
    "sdpa with a bias": lambda q, k, v, sight, mask: F.scaled_dot_product_attention(q, k, v, ~sight * LOWEST),
    "grouped": lambda q, k, v, sight, mask: F.scaled_dot_product_attention(
        q, k[:, :1], v[:, :1], sight, enable_gqa=True
    ),
    "infinite fill": _spelled_out(lambda scores, sight, mask: scores.masked_fill(~sight, -math.inf)),
    "fill": _spelled_out(lambda scores, sight, mask: torch.where(sight, scores, -1e9)),
    "small bias": _spelled_out(lambda scores, sight, mask: scores + ~sight * -3.0),
    "bias from values": _spelled_out(lambda scores, sight, mask: scores + (1.0 - mask[:, None, None]) * -1e4),
    "two biases": _spelled_out(lambda scores, sight, mask: scores + (_distances(mask) + ~sight * LOWEST)),
    "merged heads": _with_merged_heads,
}

# What stands between two layers. Some of it mixes tokens, or rows.
BETWEEN = {
    "nothing": lambda x, mask: x,
    "zeroed": lambda x, mask: x * (mask != 0)[..., None],
    "positions": lambda x, mask: x + _places(mask).float().sin()[:, None],
    "by row": lambda x, mask: x * (mask[:, :1, None] + 1).float().cos(),
    "halves": lambda x, mask: x.unflatten(-1, (2, -1)).transpose(2, 3).flatten(2),
    "neighbours": lambda x, mask: x + x.roll(1, 1),
    "other rows": lambda x, mask: x + x.flip(0),
    "centred": lambda x, mask: x - x.mean(1, keepdim=True),
    "first added": lambda x, mask: x + x[:, :1],
    "softmax of tokens": lambda x, mask: x.softmax(1),
    "root": lambda x, mask: (x + 2).sqrt(),
}

HEADS_OF_MODEL = {
    "first": lambda x, mask: x[:, 0],
    "last": lambda x, mask: x[:, -1],
    "last two": lambda x, mask: x[:, -2:],
    "last real": lambda x, mask: x[torch.arange(x.shape[0]), (mask != 0).sum(1) - 1],
    "first row": lambda x, mask: x[0],
    "sum": lambda x, mask: (x * mask[..., None]).sum(1),
    "expanded sum": lambda x, mask: (x * mask[..., None].expand(x.shape).float()).sum(1),
    "largest": lambda x, mask: x.masked_fill(mask[..., None] == 0, -9).amax(1),
    "sum of padding": lambda x, mask: (x * (mask == 0)[..., None]).sum(1),
    "first and sum": lambda x, mask: (x[:, 0], (mask[..., None] * x).sum(1)),
    "zeroed": lambda x, mask: torch.where(mask[..., None] != 0, x, 0),
    "mean of all": lambda x, mask: x.mean(1),
    "all": lambda x, mask: x,
}


class SpelledOutNorm(nn.Module):
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


class Layer(nn.Module):
    def __init__(self, attention, *, is_joined=False, is_pre_norm=False, norm=None):
        super().__init__()
        self.attention, self.is_pre_norm = ATTENTIONS[attention], is_pre_norm
        self.projections = nn.ModuleList([nn.Linear(WIDTH, 3 * WIDTH)] if is_joined else [])
        self.projections += [] if is_joined else [nn.Linear(WIDTH, WIDTH) for _ in range(3)]
        self.out, self.norm = nn.Linear(WIDTH, WIDTH), norm or nn.LayerNorm(WIDTH)
        self.feed = nn.Sequential(nn.Linear(WIDTH, 24), nn.GELU(), nn.Linear(24, WIDTH))

    def forward(self, x, sight, mask):
        normed = self.norm(x) if self.is_pre_norm else x
        parts = [projection(normed).unflatten(-1, (-1, HEADS, WIDTH // HEADS)) for projection in self.projections]
        q, k, v = (heads for part in parts for heads in part.permute(2, 0, 3, 1, 4))
        x = x + self.out(self.attention(q, k, v, sight, mask).transpose(1, 2).flatten(2))
        return x + self.feed(self.norm(x)) if self.is_pre_norm else self.norm(x + self.feed(x))


class TorchLayer(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.order = (0, 1, 2) if batch_first else (1, 0, 2)
        self.layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 24, batch_first=batch_first)

    def forward(self, x, sight, mask):
        return self.layer(x.permute(self.order), src_key_padding_mask=mask == 0).permute(self.order)


class Encoder(nn.Module):
    def __init__(self, layers, head="sum", sights=("keys",), between="nothing"):
        super().__init__()
        self.layers, self.head, self.sights, self.between = nn.ModuleList(layers), head, sights, between

    def forward(self, x, mask):
        for at, layer in enumerate(self.layers):
            x = BETWEEN[self.between](x, mask) if at == 1 else x
            x = layer(x, SIGHTS[self.sights[at % len(self.sights)]](mask), mask)
        return HEADS_OF_MODEL[self.head](x, mask)


def random_encoder(rng: random.Random):
    def layer():
        if rng.random() < 0.15:
            return TorchLayer(rng.random() < 0.5)
        flags = {name: rng.random() < 0.5 for name in ("is_joined", "is_pre_norm")}
        return Layer(rng.choice([*ATTENTIONS]), **flags, norm=rng.choice([None, None, SpelledOutNorm()]))

    sights = [rng.choice([*SIGHTS, "keys", "keys"]) for _ in range(rng.randint(1, 2))]
    between = rng.choice([*BETWEEN, *["nothing"] * 6])
    return Encoder([layer() for _ in range(rng.randint(1, 3))], rng.choice([*HEADS_OF_MODEL]), sights, between).eval()


def random_row(rng: random.Random, length):
    count = rng.randint(1, max(1, length // 2))
    row = [1] * count + [0] * (length - count)
    match rng.choice(["right"] * 8 + ["left", "left", "middle", "holes", "none", "full", "values"]):
        case "left":
            return row[::-1]
        case "middle":
            return row[-length // 4 :] + row[: -length // 4]
        case "holes":
            return [flag * rng.randint(0, 1) for flag in row]
        case "none" | "full" as kind:
            return [int(kind == "full")] * length
        case "values":
            return [flag * rng.choice([-1, 0, 1, 2]) for flag in row]
    return row


def random_inputs(rng: random.Random, rows, length):
    mask = torch.tensor([random_row(rng, length) for _ in range(rows)])
    x = torch.randn(rows, length, WIDTH)
    if rng.random() < 0.25:
        x[rng.randrange(rows), rng.choice([-1, rng.randrange(length)]), 0] = rng.choice([math.nan, math.inf, 1e30, 3e3])
    return x, mask
