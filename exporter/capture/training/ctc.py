"""The CTC loss under autograd. PyTorch's saves a table whose size depends on data; this one computes it again."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from exporter.capture.overrides.data import tensor_from
from exporter.capture.overrides.higher_order import stacked
from exporter.torch_internals import below_autograd


def ctc_loss(
    _: object,
    log_probs: Tensor,
    targets: Tensor,
    *lengths: Tensor | Sequence[int],
    blank: int,
    reduction: str,
    zero_infinity: bool,
) -> Tensor:
    durations, counts = (_as_vector(given, log_probs.device) for given in lengths)
    frames = log_probs if log_probs.ndim == 3 else log_probs.unsqueeze(1)
    losses = _Loss.apply(frames, targets, durations, counts, blank, zero_infinity)
    if reduction == "mean":
        return (losses / counts.clamp(min=1)).mean()
    return losses.sum() if reduction == "sum" or log_probs.ndim == 2 else losses


def _as_vector(lengths: Tensor | Sequence[int], device: torch.device) -> Tensor:
    given = lengths if isinstance(lengths, Tensor) else tensor_from(lengths, torch.int64, device)
    return given.to(device, torch.int64).reshape(-1)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: object) -> Tensor:
        *tensors, ctx.blank, ctx.zero_infinity = args
        with below_autograd():
            losses = torch.ops.aten.ctc_loss.Tensor(*tensors, ctx.blank, 0, False)
        ctx.save_for_backward(*tensors, losses)
        return losses.masked_fill(losses == math.inf, 0) if ctx.zero_infinity else losses

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        frames, targets, durations, counts, losses = ctx.saved_tensors
        labels = _with_blanks(targets.long(), counts[:, None], ctx.blank)
        by_frame = labels.expand(frames.shape[0], *labels.shape)
        left = (durations - torch.arange(frames.shape[0], device=frames.device)[:, None])[..., None]
        paths = _paths_through(frames.gather(2, by_frame), labels, left, counts[:, None])
        shares = torch.zeros_like(frames).scatter_add(2, by_frame, (paths + losses[:, None]).exp())
        is_counted = (left > 0) & (losses[:, None] != math.inf) if ctx.zero_infinity else left > 0
        return torch.where(is_counted, (frames.exp() - shares) * grad[:, None], 0), None, None, None, None, None


def _with_blanks(targets: Tensor, counts: Tensor, blank: int) -> Tensor:
    """Each target with a blank before, between and after its labels. Flat targets lie one after the other."""
    rows, states = (torch.arange(n, device=counts.device) for n in (counts.shape[0], 2 * targets.shape[-1] + 1))
    starts = rows[:, None] * targets.shape[1] if targets.ndim == 2 else counts.cumsum(0) - counts
    is_label = (states % 2 == 1) & (states < 2 * counts)
    return F.pad(targets.flatten(), (1, 0), value=blank)[(starts + states // 2 + 1) * is_label]


def _paths_through(emitted: Tensor, labels: Tensor, left: Tensor, counts: Tensor) -> Tensor:
    """The log probability of the alignments that are in each state at each frame. `left` counts the frames to go."""
    states, never = torch.arange(labels.shape[1], device=labels.device), torch.full_like(emitted[0], -math.inf)

    def sources(direction: int) -> list[tuple[Tensor, Tensor]]:
        places = [states - direction * by for by in (1, 2)]
        near, far = (place.clamp(min=0).minimum(states[-1]) for place in places)
        return [(near, near == places[0]), (far, (far == places[1]) & (labels.index_select(1, far) != labels))]

    def moved(paths: Tensor, moves: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
        near, far = (torch.where(is_open, paths.index_select(1, source), never) for source, is_open in moves)
        return paths.logaddexp(near).logaddexp(far)

    onwards, backwards = sources(1), sources(-1)
    so_far, to_come = never.masked_fill(states == 0, 0), never
    at_end = never.masked_fill((states == 2 * counts) | (states == 2 * counts - 1), 0)

    def advance(rows: Sequence[Tensor]) -> list[Tensor]:
        nonlocal so_far
        so_far = moved(so_far, onwards) + rows[0]
        return [so_far]

    def retreat(rows: Sequence[Tensor]) -> list[Tensor]:
        nonlocal to_come
        after = torch.where(rows[1] == 1, at_end, moved(to_come, backwards))
        to_come = after + rows[0]
        return [after]

    return stacked(advance, [emitted])[0] + stacked(retreat, [emitted.flip(0), left.flip(0)])[0].flip(0)
