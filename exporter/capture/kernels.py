"""Stand-ins for ops whose usual fake implementations would fix a dynamic size, or hide an alias."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from exporter.torch_internals import composite_kernel_replaced

aten = torch.ops.aten


@contextlib.contextmanager
def faithful_kernels() -> Iterator[None]:
    kernels = {aten.lstm.input: _lstm, aten.gru.input: _rnn, aten.rnn_tanh.input: _rnn, aten.rnn_relu.input: _rnn}
    with contextlib.ExitStack() as stack:
        for target, kernel in {**kernels, aten.dropout.default: _dropout}.items():
            stack.enter_context(composite_kernel_replaced(target, kernel))
        yield


def _dropout(input: torch.Tensor, p: float, train: bool) -> torch.Tensor:
    return torch.empty_like(input) if train and p else input


def _rnn(input: torch.Tensor, hidden: torch.Tensor, *options: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Shapes alone. PyTorch's version steps through time in Python, which fixes the length."""
    *_, bidirectional, batch_first = options
    batch, time = input.shape[:2] if batch_first else input.shape[1::-1]
    output = input.new_empty((time, batch, hidden.shape[-1] * (2 if bidirectional else 1)))
    return output.transpose(0, 1) if batch_first else output, hidden.new_empty(hidden.shape)


def _lstm(input: torch.Tensor, state: Sequence[torch.Tensor], *options: Any) -> tuple[torch.Tensor, ...]:
    return *_rnn(input, state[0], *options), state[1].new_empty(state[1].shape)
