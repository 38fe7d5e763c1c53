"""Recognise eager's intermediate results in a graph by their values, where no name ties the two together."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping

import torch

from exporter.validation.blame.steps import is_write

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


def first_lost(nodes: Mapping[str, torch.fx.Node], eager: Mapping[str, torch.Tensor], haystack: Haystack) -> str | None:
    """The first step whose result is nowhere in the graph, and that leads to no result that is.

    The second condition clears the steps that an optimizer fused or folded away.
    """
    steps = {node: name for name, node in nodes.items()}
    cleared: set[torch.fx.Node] = set()
    lost = None
    for node in reversed(next(iter(steps)).graph.nodes if steps else ()):
        result = eager.get(steps.get(node, ""))
        found = result is not None and result in haystack
        # A constant turns up by chance, and vouches for nothing before it.
        if node in cleared or (found and result is not None and len(result.double().unique()) > 1):
            cleared.update(node.all_input_nodes)
        elif result is not None and not found and (node.users or is_write(node)):
            lost = steps[node]
    return lost
