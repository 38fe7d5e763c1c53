"""One run of `torch.export.export`, set up to note source lines and to skip work that nothing here reads."""

from __future__ import annotations

import contextlib
import logging
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from exporter.capture.assertions import truth_that_passes
from exporter.capture.examples import ExampleCall, Input
from exporter.capture.flat_model import FlatModel
from exporter.capture.kernels import faithful_kernels
from exporter.capture.recall import Recall
from exporter.capture.saved_results import SavedResults, hides_what_it_saves
from exporter.capture.sources import current_source, source_in_stack_trace, user_frame
from exporter.capture.strides import StrideCorrection
from exporter.capture.torch_hooks import (
    TracedCall,
    flagged_as_onnx_export,
    guards_located_by,
    intercepting_traced_calls,
    is_transformed,
    size_oblivious,
    transforms_unrecorded,
    undecidable_guards_answered_by,
    without_unread_bookkeeping,
)
from exporter.randomness import private_randomness
from exporter.torch_internals import is_traceable_wrapper_subclass
from onnx_ops.core.arguments import leaves
from onnx_ops.torch_internals import OpOverload

SOURCE = "onnx_ops.source"  # the key of a node's source line in its `meta`
# Functions whose tests on a size only choose a quicker way.
_SHORTCUTS = {("torchvision.ops.boxes", name) for name in ("batched_nms", "_batched_nms_coordinate_trick")}


def trace(model: FlatModel, call: ExampleCall, *, enlarged: bool) -> torch.export.ExportedProgram:
    recording = _Recording()
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        quiet(),
        private_randomness(),
        faithful_kernels(),
        intercepting_traced_calls(recording.handle),
        undecidable_guards_answered_by(recording.settle),
        without_unread_bookkeeping(lambda: model.trace.is_over),
        guards_located_by(current_source),
        size_oblivious(call.has_tiny_axis and not enlarged),
        flagged_as_onnx_export(),
        transforms_unrecorded(),
        _noting_sources(),
    ):
        stand_ins = tuple(one.stand_in(enlarged=enlarged) for one in call.inputs)
        shapes = (tuple(map(_dynamic_shape, call.inputs)),) if any(one.axes for one in call.inputs) else None
        return torch.export.export(model, stand_ins, dynamic_shapes=shapes, strict=False)


class _Recording:
    def __init__(self) -> None:
        self._recall, self._correct, self._saved = Recall(), StrideCorrection(), SavedResults()
        self._is_within_op = False

    def settle(self, condition: Any) -> bool | None:
        """The answer to a question about data, where the other answer leads to the same results or to an error."""
        frame = user_frame()
        if frame and (passing := truth_that_passes(frame)) is not None:
            return passing
        if self._is_within_op:  # a shape rule's shortcut for an empty tensor; the lowering does not depend on it
            is_emptiness = getattr(condition, "rel_op", "") in ("==", "!=") and condition.rhs == 0
            return condition.rel_op == "!=" if is_emptiness else None
        return False if frame and (frame.f_globals.get("__name__"), frame.f_code.co_name) in _SHORTCUTS else None

    def handle(self, call: TracedCall) -> Any:
        if is_transformed():
            return call.record_beneath()
        self._saved.recognize_arguments(call)
        results = self._record(call)
        self._saved.note(results)
        return results

    def _record(self, call: TracedCall) -> Any:
        if call.changes_an_inputs_geometry():
            raise RuntimeError(f"{call.target} changes the shape or strides of an input or a weight in place")
        question = self._recall.question(call.mode.tracer, call.target, call.args, call.kwargs)
        if (results := self._recall.answer(question, call.args, call.kwargs)) is not None:
            return call.record_with(results)
        if hides_what_it_saves(call) or any(map(is_traceable_wrapper_subclass, leaves([call.args, call.kwargs]))):
            return call.run_as_eager_does()
        outer, self._is_within_op = self._is_within_op, isinstance(call.target, OpOverload)
        try:
            results = call.record()
        finally:
            self._is_within_op = outer
        with call.mode:
            results = self._correct(call.target, call.args, call.kwargs, results)
        self._recall.remember(question, call.args, call.kwargs, results)
        return results


def _dynamic_shape(one: Input) -> Any:
    # AUTO throughout, as we report a fixed axis ourselves, with the line that fixed it.
    hints = {
        index: torch.export.Dim.AUTO(
            min=axis.min if axis.min > 2 else None, max=axis.max if (axis.max or 0) > 2 else None
        )
        for index, axis in one.axes.items()
    }
    return hints if isinstance(one.example, torch.Tensor) else hints[0]


def _noting_sources() -> contextlib.AbstractContextManager[Any]:
    """PyTorch's own stack traces are slow to make, and hold only the frames of functions named `forward`."""
    create_node = torch.fx.proxy.TracerBase.create_node

    def create_located_node(tracer: Any, *args: Any, **kwargs: Any) -> torch.fx.Node:
        tracer.record_stack_traces = False
        node = create_node(tracer, *args, **kwargs)
        if node.op == "call_function":
            node.meta[SOURCE] = source_in_stack_trace(node.stack_trace or "") or current_source()
            if stack := node.meta.get("nn_module_stack"):  # later passes are slow on the whole stack
                node.meta["nn_module_stack"] = dict([next(reversed(stack.items()))])
        return node

    return mock.patch.object(torch.fx.proxy.TracerBase, "create_node", create_located_node)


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
