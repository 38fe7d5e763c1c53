"""`flex_attention`, as attention over a whole matrix of scores."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from exporter.capture.overrides.signatures import ToTensor
from exporter.capture.overrides.torch_internals import index_by_tensors


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ToTensor,
    block_mask: Sequence[Any],
    scale: float,
    _kernel_options: object,
    score_buffers: Sequence[object] = (),
    mask_buffers: Sequence[object] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """As in eager, the mask is its `mask_mod` alone; the blocks only say what a kernel may skip."""
    key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
    scores = (query @ key.mT).to(torch.promote_types(query.dtype, torch.float32)) * scale
    positions = [torch.arange(size, device=scores.device) for size in scores.shape]

    def modified(score: Tensor, *position: Tensor) -> Tensor:
        is_kept = block_mask[-1](*position, *mask_buffers)
        return torch.where(is_kept, score_mod(score, *position, *score_buffers), -math.inf)

    for axis in reversed(range(4)):
        modified = torch.vmap(modified, (0, *(0 if other == axis else None for other in range(4))))
    with index_by_tensors():
        scores = modified(scores, *positions)
    greatest = scores.amax(-1)
    weights = torch.where(greatest[..., None] == -math.inf, 0, scores.softmax(-1))
    return weights.to(value.dtype) @ value, scores.logsumexp(-1) / math.log(2), greatest / math.log(2)
