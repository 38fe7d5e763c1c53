"""The ops of torchvision and torchaudio that PyTorch cannot trace with dynamic sizes. Never imports either."""

from __future__ import annotations

import sys

import torch
from torch import Tensor

from exporter.capture.overrides.signatures import Function, Overrides
from exporter.capture.tracer import current_tracer
from exporter.torch_internals import recursive_filter_op

_ON_REGIONS = ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool")


def _on_regions(function: Function, input: Tensor, rois: Tensor, scale: float, *others: object) -> object:
    """Its kernel multiplies the corners by the scale, which its schema takes only as a plain number."""
    if isinstance(scale, torch.SymFloat):
        rois, scale = torch.cat([rois.narrow(1, 0, 1), rois.narrow(1, 1, 4) * scale], 1), 1.0
    return function(input, rois, scale, *others)


def _recursive_filter(_: Function, signal: Tensor, feedback: Tensor, padded: Tensor) -> None:
    """It has no shape function, and writes its result into `padded`."""
    tracer = current_tracer()
    variables = list(map(tracer.variable, (signal, feedback, padded)))
    tracer.emit(recursive_filter_op().default, variables, {}, None, variables[2:])


def of_loaded_libraries() -> Overrides:
    overrides: Overrides = {}
    if "torchvision" in sys.modules:
        overrides |= {op: _on_regions for name in _ON_REGIONS if (op := getattr(torch.ops.torchvision, name, None))}
    if "torchaudio" in sys.modules and (op := recursive_filter_op()):
        overrides[op] = _recursive_filter
    return overrides
