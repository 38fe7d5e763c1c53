"""The ops on a list of tensors with a dynamic length, as the interpreter runs them."""

from __future__ import annotations

import torch


def new_list() -> list[torch.Tensor]:
    return []


def list_insert(items: list[torch.Tensor], item: torch.Tensor, index: int | None) -> list[torch.Tensor]:
    return [*items, item] if index is None else [*items[:index], item, *items[index:]]


def list_erase(items: list[torch.Tensor], index: int) -> list[torch.Tensor]:
    return items[:index] + items[index + 1 :]


def list_item(items: list[torch.Tensor], index: int) -> torch.Tensor:
    return items[index]


def list_join(items: list[torch.Tensor], dim: int, stack: bool) -> torch.Tensor:
    return (torch.stack if stack else torch.cat)(items, dim)
