"""Eager's results, less what an export gave up on request."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from exporter.interface.metadata import OMITTED, ZERO_WHERE_MASKED, Interface, leaves_of
from exporter.interface.pytree import Path


def as_in_file(
    results: dict[Path, object], interface: Interface, inputs: Mapping[str, torch.Tensor]
) -> dict[Path, object]:
    """Results of another structure than the file's stay as they are, for the comparison to say so."""
    leaves, kept = list(leaves_of(interface.results)), dict(results)
    for leaf, (path, result) in zip(leaves, results.items(), strict=True) if len(leaves) == len(results) else ():
        mask = inputs.get(leaf.get(ZERO_WHERE_MASKED, ""))
        if leaf.get(OMITTED):
            del kept[path]
        elif mask is not None and isinstance(result, torch.Tensor) and result.shape[:-1] == mask.shape:
            kept[path] = result.masked_fill(mask.to(result.device)[..., None] == 0, 0)
    return kept
