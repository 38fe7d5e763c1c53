"""Single operators, at sizes that models give them, for `models.benchmark_operators`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F


class Operand(NamedTuple):
    """Normal numbers, or with a `limit` whole ones below it."""

    shape: tuple[int, ...]
    limit: int | None = None
    dtype: torch.dtype = torch.float32

    def drawn(self) -> torch.Tensor:
        return torch.randn(self.shape) if self.limit is None else torch.randint(self.limit, self.shape).to(self.dtype)


def floats(*shape: int) -> Operand:
    return Operand(shape)


def indices(limit: int, *shape: int) -> Operand:
    return Operand(shape, limit, torch.int64)


STATES, HEADS, SCORES = floats(8, 128, 768), floats(4, 12, 128, 64), floats(4, 12, 128, 128)
LOGITS, ROWS, CHANNEL = floats(32, 32000), floats(1024, 768), floats(768)
MAPS, PHOTO, WAVES, CLIP = floats(2, 64, 56, 56), floats(1, 3, 480, 640), floats(4, 64, 2000), floats(1, 16, 16, 56, 56)
MASK, IDS = Operand(STATES.shape, 2, torch.bool), indices(30000, 512, 512)
POSITIVE = Operand(STATES.shape, 1000)

_ON_STATES: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in ("abs", "neg", "exp", "expm1", "sin", "cos", "tanh", "erf", "atan")},
    **{name: getattr(torch, name) for name in ("sigmoid", "floor", "round", "trunc", "sign", "reciprocal", "isnan")},
    **{name: getattr(F, name) for name in ("relu", "relu6", "gelu", "silu", "elu", "leaky_relu", "softplus", "mish")},
    **{name: getattr(F, name) for name in ("hardswish", "hardsigmoid", "logsigmoid", "glu")},
    "isfinite": torch.isfinite,
    "nan_to_num": torch.nan_to_num,
    "gelu tanh": lambda x: F.gelu(x, approximate="tanh"),
    "clamp": lambda x: x.clamp(-1, 1),
    "square": lambda x: x**2,
    "to int64": lambda x: x.long(),
    "sum": lambda x: x.sum(-1),
    "sum of all": lambda x: x.sum(),
    "mean over tokens": lambda x: x.mean(1),
    "var": lambda x: x.var(-1),
    "std": lambda x: x.std(-1),
    "norm": lambda x: x.norm(dim=-1),
    "normalize": lambda x: F.normalize(x, dim=-1),
    "logsumexp": lambda x: x.logsumexp(-1),
    "cumsum": lambda x: x.cumsum(-1),
    "amax over tokens": lambda x: x.amax(1),
    "max with indices": lambda x: tuple(x.max(-1)),
    "transpose": lambda x: x.transpose(1, 2).contiguous(),
    "slice": lambda x: x[:, 1:, :384].contiguous(),
    "chunk": lambda x: [part.contiguous() for part in x.chunk(3, -1)],
    "flip": lambda x: x.flip(1),
    "roll": lambda x: x.roll(3, 1),
    "repeat": lambda x: x.repeat(1, 2, 1),
    "repeat_interleave": lambda x: x.repeat_interleave(2, 1),
}
_ON_TWO: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in ("add", "mul", "div", "maximum", "remainder", "atan2", "gt")},
    "floor division": lambda x, y: torch.div(x, y, rounding_mode="floor"),
    "lerp": lambda x, y: torch.lerp(x, y, 0.3),
    "cat": lambda x, y: torch.cat([x, y], -1),
    "stack": lambda x, y: torch.stack([x, y], 1),
    "mse_loss": F.mse_loss,
    "cosine_similarity": lambda x, y: F.cosine_similarity(x, y, -1),
}
_ON_LOGITS: dict[str, Callable[..., Any]] = {
    "amax": lambda x: x.amax(-1),
    "argmax": lambda x: x.argmax(-1),
    "argmin": lambda x: x.argmin(-1),
    "topk": lambda x: tuple(x.topk(10)),
    "log_softmax": lambda x: x.log_softmax(-1),
}
_ON_MAPS: dict[str, Callable[..., Any]] = {
    "max_pool2d": lambda x: F.max_pool2d(x, 3, 2, 1),
    "avg_pool2d": lambda x: F.avg_pool2d(x, 2),
    "adaptive_avg_pool2d": lambda x: F.adaptive_avg_pool2d(x, 1),
    "argmax over channels": lambda x: x.argmax(1),
    "instance_norm": F.instance_norm,
    "interpolate nearest": lambda x: F.interpolate(x, scale_factor=2),
    "interpolate bilinear": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "pixel_shuffle": lambda x: F.pixel_shuffle(x, 2),
    "pad": lambda x: F.pad(x, (1, 1, 1, 1)),
    "pad reflect": lambda x: F.pad(x, (1, 1, 1, 1), mode="reflect"),
    "unfold": lambda x: F.unfold(x, 2, stride=2),
}

CASES: dict[str, tuple[Callable[..., Any], *tuple[Operand, ...]]] = {
    **{name: (function, STATES) for name, function in _ON_STATES.items()},
    **{name: (function, STATES, STATES) for name, function in _ON_TWO.items()},
    **{name: (function, LOGITS) for name, function in _ON_LOGITS.items()},
    **{name: (function, MAPS) for name, function in _ON_MAPS.items()},
    **{name: (getattr(torch, name), POSITIVE) for name in ("log", "log1p", "sqrt", "rsqrt")},
    "power": (lambda x: x**1.5, POSITIVE),
    "where": (torch.where, MASK, STATES, STATES),
    "masked_fill": (lambda x, mask: x.masked_fill(mask, -1e4), STATES, MASK),
    "masked_select": (lambda x, mask: x[mask], STATES, MASK),
    "nonzero": (torch.nonzero, MASK),
    "any": (lambda mask: mask.any(-1), MASK),
    "sum of integers": (lambda ids: ids.sum(-1), IDS),
    "cumsum of integers": (lambda ids: ids.cumsum(-1), IDS),
    "division of integers": (lambda ids: ids // 7, IDS),
    "softmax": (lambda x: x.softmax(-1), SCORES),
    "tril": (torch.tril, SCORES),
    "sort": (lambda x: tuple(x.sort()), floats(64, 1000)),
    "topk of experts": (lambda x: tuple(x.topk(2)), floats(2048, 64)),
    "linear": (F.linear, STATES, floats(768, 768), CHANNEL),
    "bmm": (lambda x, y: x @ y.mT, HEADS, HEADS),
    "einsum": (lambda x, y: torch.einsum("bhqk,bhkd->bhqd", x, y), SCORES, HEADS),
    "attention": (F.scaled_dot_product_attention, HEADS, HEADS, HEADS),
    "causal attention": (functools.partial(F.scaled_dot_product_attention, is_causal=True), HEADS, HEADS, HEADS),
    "cdist": (torch.cdist, floats(256, 128), floats(512, 128)),
    "layer_norm": (lambda x, *affine: F.layer_norm(x, [768], *affine), STATES, CHANNEL, CHANNEL),
    "rms_norm": (lambda x, scale: F.rms_norm(x, [768], scale, 1e-6), STATES, CHANNEL),
    "group_norm": (lambda x, *affine: F.group_norm(x, 8, *affine), MAPS, floats(64), floats(64)),
    "batch_norm": (lambda x, mean: F.batch_norm(x, mean, mean.exp(), mean, mean), MAPS, floats(64)),
    "conv1d": (F.conv1d, WAVES, floats(64, 64, 3)),
    "conv2d": (lambda x, weight: F.conv2d(x, weight, padding=1), MAPS, floats(64, 64, 3, 3)),
    "conv2d depthwise": (lambda x, weight: F.conv2d(x, weight, groups=64), MAPS, floats(64, 1, 3, 3)),
    "conv3d": (F.conv3d, CLIP, floats(16, 16, 1, 3, 3)),
    "conv_transpose2d": (lambda x, weight: F.conv_transpose2d(x, weight, stride=2), MAPS, floats(64, 32, 2, 2)),
    "max_pool1d": (lambda x: F.max_pool1d(x, 2), WAVES),
    "avg_pool1d": (lambda x: F.avg_pool1d(x, 2), WAVES),
    "shrink bilinear": (lambda x: F.interpolate(x, (224, 224), mode="bilinear"), PHOTO),
    "shrink bicubic": (lambda x: F.interpolate(x, (224, 224), mode="bicubic"), PHOTO),
    "shrink antialiased": (lambda x: F.interpolate(x, (224, 224), mode="bilinear", antialias=True), PHOTO),
    "grid_sample": (lambda x, grid: F.grid_sample(x, grid, align_corners=False), MAPS, floats(2, 56, 56, 2)),
    "embedding": (F.embedding, indices(30000, 8, 128), floats(30000, 384)),
    "index_select": (lambda x, rows: x.index_select(0, rows), ROWS, indices(1024, 2048)),
    "index": (lambda x, rows, columns: x[rows, columns], STATES, indices(8, 1024), indices(128, 1024)),
    "gather": (lambda x, places: x.gather(1, places), ROWS, indices(768, 1024, 256)),
    "scatter_add": (lambda x, places: x.scatter_add(0, places, x), ROWS, indices(1024, 1024, 768)),
    "index_add": (lambda x, rows: x.index_add(0, rows, x), ROWS, indices(1024, 1024)),
    "index_put": (lambda x, rows: x.index_put((rows,), x[0]), ROWS, indices(1024, 256)),
    "one_hot": (lambda labels: F.one_hot(labels, 256), indices(256, 2048)),
    "cross_entropy": (F.cross_entropy, LOGITS, indices(32000, 32)),
    "rfft": (lambda x: torch.view_as_real(torch.fft.rfft(x)), floats(256, 512)),
}
