"""One run of `torch.export.export`, set up to note source lines and to skip work that nothing here reads."""

from __future__ import annotations

import contextlib
import logging
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from exporter.capture.examples import ExampleCall, Input
from exporter.capture.flat_model import FlatModel
from exporter.capture.kernels import faithful_kernels
from exporter.capture.sources import current_source, source_in_stack_trace
from exporter.capture.strides import StrideCorrection
from exporter.torch_internals import guards_located_by, size_oblivious, tracing_with

SOURCE = "onnx_ops.source"  # the key of a node's source line in its `meta`


def trace(model: FlatModel, call: ExampleCall, *, enlarged: bool) -> torch.export.ExportedProgram:
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        quiet(),
        faithful_kernels(),
        tracing_with(StrideCorrection()),
        guards_located_by(current_source),
        size_oblivious(call.has_tiny_axis and not enlarged),
        _noting_sources(),
    ):
        leaves = tuple(one.stand_in(enlarged=enlarged) for one in call.inputs)
        shapes = (tuple(map(_dynamic_shape, call.inputs)),) if any(one.axes for one in call.inputs) else None
        return torch.export.export(model, leaves, dynamic_shapes=shapes, strict=False)


def _dynamic_shape(one: Input) -> Any:
    # AUTO throughout, as we report a fixed axis ourselves, with the line that fixed it.
    hints = {
        index: torch.export.Dim.AUTO(
            min=axis.min if axis.min > 2 else None, max=axis.max if (axis.max or 0) > 2 else None
        )
        for index, axis in one.axes.items()
    }
    return hints if isinstance(one.example, torch.Tensor) else hints[0]


@contextlib.contextmanager
def _noting_sources() -> Iterator[None]:
    """PyTorch's own stack traces are slow to make, and hold only the frames of functions named `forward`."""
    create_node = torch.fx.proxy.TracerBase.create_node

    def create_located_node(*args: Any, **kwargs: Any) -> torch.fx.Node:
        node = create_node(*args, **kwargs)
        if node.op == "call_function":
            node.meta[SOURCE] = source_in_stack_trace(node.stack_trace or "") or current_source()
        return node

    with (
        mock.patch.object(torch.fx.proxy.TracerBase, "create_node", create_located_node),
        mock.patch.object(torch.fx.config, "do_not_emit_stack_traces", True),
    ):
        yield


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hold back PyTorch's logs and its warnings about its own internals; a failure is explained afterwards."""
    previous = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"torch\.(_|export|fx)|contextlib|copyreg")
            yield
    finally:
        logging.disable(previous)
