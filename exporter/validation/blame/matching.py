"""Recognise eager's intermediate results in a graph by their values, where no name ties the two together."""

from __future__ import annotations

import collections
from collections.abc import Iterable

import torch

from exporter.validation.blame.steps import Steps

_HEAD = 16  # elements that are compared first


class Haystack:
    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._by_size: dict[int, list[torch.Tensor]] = collections.defaultdict(list)
        for tensor in tensors:
            self._by_size[tensor.numel()].append(tensor.flatten())

    def __contains__(self, needle: torch.Tensor) -> bool:
        wanted, atol = needle.flatten().double(), 0.0
        if needle.is_floating_point() and len(ordinary := wanted[wanted.abs() < torch.finfo(needle.dtype).max / 4]):
            atol = max(1e-5, 8 * torch.finfo(needle.dtype).eps) * float(ordinary.abs().max())
        return any(
            all(torch.allclose(found[:end].double(), wanted[:end], 0, atol, equal_nan=True) for end in (_HEAD, None))
            for found in self._by_size[needle.numel()]
        )


def first_lost(steps: Steps, haystack: Haystack) -> str | None:
    """The first step whose result is nowhere in the graph, and that leads to no result that is.

    The second condition clears the steps that an optimizer fused away.
    """
    eager = steps.values(steps.by_name)
    cleared: set[str] = set()
    lost = []
    for name, step in reversed(steps.by_name.items()):
        found = name in eager and eager[name] in haystack
        # A constant turns up by chance, and vouches for nothing before it.
        if name in cleared or (found and len(eager[name].double().unique()) > 1):
            cleared.update(maker for maker in step.reads.values() if maker)
        elif name in eager and not found and (name in steps.used or step.is_write):
            lost.append(name)
    # What follows from sizes and weights alone is more likely folded than wrong.
    return next((name for name in reversed(lost) if name in steps.fed_by_inputs), lost[-1] if lost else None)
