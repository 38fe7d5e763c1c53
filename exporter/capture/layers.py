"""Traceable equivalents of the layer functions that `torch.export` cannot capture, or only at fixed sizes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F

from exporter.torch_internals import NATIVE_FUNCTIONS, assume, statically_known_true


@contextlib.contextmanager
def traceable_layers() -> Iterator[None]:
    pools = {f"{kind}_pool{rank}d": _pool(kind, rank) for kind in ("avg", "max") for rank in (1, 2, 3)}
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(F, **pools))
        stack.enter_context(mock.patch.dict(vars(NATIVE_FUNCTIONS), _pack_padded_sequence=_pack, _pad_packed_sequence=_pad))
        for layer in (torch.nn.RNNBase, torch.nn.LSTM):
            stack.enter_context(mock.patch.object(layer, "check_forward_args", _unless_packed(layer.check_forward_args)))
        yield


def _pool(kind: str, rank: int) -> Callable[..., Any]:
    """`F.max_pool1d(x, x.size(2))` would fix the size, as a window must be static. An adaptive pool is the same."""
    pool, adaptive = getattr(F, f"{kind}_pool{rank}d"), getattr(F, f"adaptive_{kind}_pool{rank}d")

    def traceable(input: torch.Tensor, kernel_size: Any, *args: Any, **kwargs: Any) -> Any:
        window = list(kernel_size) if isinstance(kernel_size, (list, tuple)) else [kernel_size] * rank
        if len(window) == rank and any(isinstance(size, torch.SymInt) for size in window):
            spans_axis = [statically_known_true(size == n) for size, n in zip(window, input.shape[-rank:], strict=True)]
            if all(spans_axis) and len(args) <= 1 and kwargs.keys() <= {"stride"}:
                return adaptive(input, 1)
        return pool(input, kernel_size, *args, **kwargs)

    return traceable


def _unless_packed(check: Callable[..., None]) -> Callable[..., None]:
    """For a packed sequence, the check reads the batch size from a tensor."""
    return lambda layer, input, hidden, batch_sizes: check(layer, input, hidden, None) if batch_sizes is None else None


def _pack(input: torch.Tensor, lengths: torch.Tensor, batch_first: bool) -> tuple[torch.Tensor, torch.Tensor]:
    steps = input.transpose(0, 1) if batch_first else input
    longest = lengths.max().item()
    assume(longest >= 1)
    assume(longest <= steps.shape[0])
    running = torch.arange(longest, device="cpu")[:, None] < lengths
    return steps[:longest][running], running.sum(1)


def _pad(
    data: torch.Tensor, batch_sizes: torch.Tensor, batch_first: bool, padding_value: float, total_length: int
) -> tuple[torch.Tensor, torch.Tensor]:
    batch = batch_sizes[0].item()
    assume(batch >= 1)
    counts = F.pad(batch_sizes, (0, total_length - batch_sizes.shape[0]))[:, None]
    sequences = torch.arange(batch, device="cpu")
    running = sequences < counts
    padding_first = torch.cat([data.new_full((1, *data.shape[1:]), padding_value), data])
    padded = padding_first[(counts.cumsum(0) - counts + sequences + 1) * running]
    return padded.transpose(0, 1) if batch_first else padded, running.sum(0)
