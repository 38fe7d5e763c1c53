"""Traceable equivalents of the layer functions that `torch.export` cannot capture, or only at fixed sizes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F

from exporter.capture.torch_hooks import causal_masks_undetected
from exporter.torch_internals import check, native_functions, statically_known_true


@contextlib.contextmanager
def traceable_layers() -> Iterator[None]:
    pools = {f"{kind}_pool{rank}d": _pool(kind, rank) for kind in ("avg", "max") for rank in (1, 2, 3)}
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(vars(F), pools, adaptive_avg_pool1d=_adaptive_avg_pool1d))
        stack.enter_context(
            mock.patch.dict(vars(native_functions), _pack_padded_sequence=_pack, _pad_packed_sequence=_pad)
        )
        stack.enter_context(causal_masks_undetected())
        for layer in (torch.nn.RNNBase, torch.nn.LSTM):
            stack.enter_context(
                mock.patch.object(layer, "check_forward_args", _unless_packed(layer.check_forward_args))
            )
        yield


def _pool(kind: str, rank: int) -> Callable[..., Any]:
    """`F.max_pool1d(x, x.size(2))` would fix the size, as a window must be static. A reduction gives the same."""
    pool, reduce = getattr(F, f"{kind}_pool{rank}d"), torch.mean if kind == "avg" else torch.amax

    def traceable(input: torch.Tensor, kernel_size: Any, *args: Any, **kwargs: Any) -> Any:
        window = list(kernel_size) if isinstance(kernel_size, (list, tuple)) else [kernel_size] * rank
        if len(window) == rank and any(isinstance(size, torch.SymInt) for size in window):
            whole = [axis for axis in range(-rank, 0) if statically_known_true(window[axis] == input.shape[axis])]
            single = [axis for axis in range(-rank, 0) if statically_known_true(window[axis] == 1)]
            options = dict(zip(["stride", "others"], args, strict=False)) | kwargs
            stride = options.pop("stride", None)  # it has no effect along an axis that the window spans
            if not options and len({*whole, *single}) == rank and (len(whole) == rank or stride in (None, 1)):
                return reduce(input, whole, keepdim=True)
        return pool(input, kernel_size, *args, **kwargs)

    return traceable


def _adaptive_avg_pool1d(input: torch.Tensor, output_size: Any) -> torch.Tensor:
    """Only the pools of more axes take a dynamic output size."""
    size = output_size[0] if isinstance(output_size, (list, tuple)) else output_size
    if isinstance(size, torch.SymInt):
        return F.adaptive_avg_pool2d(input.unsqueeze(-2), (1, size)).squeeze(-2)  # type: ignore[arg-type]
    return torch.adaptive_avg_pool1d(input, output_size)


def _unless_packed(validate: Callable[..., None]) -> Callable[..., None]:
    """For a packed sequence, the check reads the batch size from a tensor."""
    return lambda layer, input, hidden, batch_sizes: (
        validate(layer, input, hidden, None) if batch_sizes is None else None
    )


def _pack(input: torch.Tensor, lengths: torch.Tensor, batch_first: bool) -> tuple[torch.Tensor, torch.Tensor]:
    steps = input.transpose(0, 1) if batch_first else input
    longest = lengths.max().item()
    check(longest >= 1)
    check(longest <= steps.shape[0])
    running = torch.arange(longest, device="cpu")[:, None] < lengths
    return steps[:longest][running], running.sum(1)


def _pad(
    data: torch.Tensor, batch_sizes: torch.Tensor, batch_first: bool, padding_value: float, total_length: int
) -> tuple[torch.Tensor, torch.Tensor]:
    batch = batch_sizes[0].item()
    check(batch >= 1)
    counts = F.pad(batch_sizes, (0, total_length - batch_sizes.shape[0]))[:, None]
    sequences = torch.arange(batch, device="cpu")
    running = sequences < counts
    padding_first = torch.cat([data.new_full((1, *data.shape[1:]), padding_value), data])
    padded = padding_first[(counts.cumsum(0) - counts + sequences + 1) * running]
    return padded.transpose(0, 1) if batch_first else padded, running.sum(0)
