"""Requests for a memory format or a device, which ONNX cannot express."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping

import torch

from exporter.program.tensors import Variable


@dataclasses.dataclass(frozen=True)
class DroppedRequest:
    op: str
    request: str  # "memory_format=torch.channels_last"
    source: str


def requests_in(name: str, named: Mapping[str, object]) -> Iterator[str]:
    """A factory's `device` is left out: the trace fills it in whether or not the user asked."""
    if (memory_format := named.get("memory_format")) not in (None, torch.preserve_format):
        yield f"memory_format={memory_format}"
    moves = name in ("to", "_to_copy", "device_put") and isinstance(next(iter(named.values())), Variable)
    if moves and named.get("device") is not None:
        yield f"device={named['device']}"
