"""The ops on a list of tensors with a dynamic length, as the interpreter runs them."""

from __future__ import annotations

import torch


def new_list() -> list[torch.Tensor]:
    return []


def list_append(items: list[torch.Tensor], item: torch.Tensor, at_front: bool) -> list[torch.Tensor]:
    return [item, *items] if at_front else [*items, item]


def list_item(items: list[torch.Tensor], index: int) -> torch.Tensor:
    return items[index]


def list_join(items: list[torch.Tensor], dim: int, stack: bool) -> torch.Tensor:
    return (torch.stack if stack else torch.cat)(items, dim)
