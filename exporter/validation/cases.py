"""Inputs of validation's own making: other values and other sizes of the example, as far as eager accepts them."""

from __future__ import annotations

import collections
import contextlib
import sys
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType

import onnx_ir as ir
import torch

from exporter.graph.origin import Origin
from exporter.isolation.line_tracing import lines_traced
from exporter.validation.eager.mutation_tracker import EndlessRun, Work
from exporter.validation.eager.running import Eager
from exporter.validation.inputs import fillers
from exporter.validation.inputs.bounds import index_bounds
from exporter.validation.inputs.call import Inputs
from exporter.validation.inputs.sizes import DynamicAxes, Sizes
from exporter.validation.reference import Reference
from exporter.validation.tolerance.comparison import Tolerance

_MOST_FILLERS_ALONE = 8
_LARGE_RESULT = 1 << 26  # elements
_MOST_LINES = 100_000  # that one function runs


class Cases:
    def __init__(
        self, eager: Eager, example: Inputs, axes: DynamicAxes, tolerance: Tolerance, model: ir.Model, work: Work
    ) -> None:
        """`work` is that of the example."""
        self._most_elements = max(_LARGE_RESULT, 16 * work.largest_result)
        self._bounds = index_bounds(model.graph)
        # Tracing is slow. A loop in Python that depends on the inputs leaves a Loop, or a guard of the capture's.
        self._may_not_end = any(
            node.op_type == "Loop" or Origin.of(node).op == "requires" for node in model.graph.all_nodes()
        )
        self._eager, self._axes, self._tolerance = eager, axes, tolerance
        self.pattern = example  # what inputs of other sizes are made from
        self.refused: list[Sizes] = []

    def accepted(self, inputs: Inputs, after: Inputs | None = None) -> Reference | None:
        try:
            with _lines_limited() if self._may_not_end else contextlib.nullcontext():
                outcome = self._eager.run(inputs, after=after)
            if outcome.work.largest_result > self._most_elements:  # as when a resize keeps an extreme aspect ratio
                return None
            return Reference(self._eager, inputs, outcome, self._tolerance)
        except Exception:  # whatever the model raises, these inputs are not valid for it
            return None

    def without_filler(self) -> Reference | None:
        """The example with other values in each input that holds one number throughout."""
        example = self.pattern
        tensors = example.as_tensors()
        names = [name for name, tensor in tensors.items() if fillers.is_filler(name, tensor)]
        changes = {name: fillers.varied(name, tensors[name], False, self._bounds.get(name)) for name in names}
        if names or not self._axes.example:  # else the trials at other sizes bring padding
            masks = {name: fillers.padded(name, tensor) for name, tensor in tensors.items()}
            changes |= {name: mask for name, mask in masks.items() if mask is not None}
        if not changes:
            return None
        if reference := self._varied(example.replaced(changes)):
            return reference
        for name in list(changes)[:_MOST_FILLERS_ALONE]:
            cautious = [fillers.varied(name, tensors[name], True, self._bounds.get(name))] if name in names else []
            attempts = (self._varied(self.pattern.replaced({name: values})) for values in (changes[name], *cautious))
            reference = next(filter(None, attempts), reference)
        return reference

    def at(self, candidates: Sequence[Sizes], tried: Sequence[Sizes]) -> Iterator[tuple[Sizes, Reference]]:
        """Each of these sizes that eager accepts, up to one that was tried before."""
        for sizes in candidates:
            shapes = self._axes.shapes_at(sizes)
            if shapes is None or sizes == self._axes.example or sizes in self.refused:
                continue
            if sizes in tried:
                return
            attempts = (self.accepted(self.pattern.resized(shapes, cautious)) for cautious in (False, True))
            if reference := next(filter(None, attempts), None):
                yield sizes, reference
            else:
                self.refused.append(sizes)

    def _varied(self, inputs: Inputs) -> Reference | None:
        """Values outside the model's domain, as for a logarithm, would make every later trial a comparison of NaNs."""
        reference = self.accepted(inputs)
        if reference is None or any(map(_is_all_nan, reference.outcome.values.values())):
            return None
        self.pattern = inputs
        return reference


def _lines_limited() -> contextlib.AbstractContextManager[None]:
    """For a loop that calls no op, and so escapes the limit on those."""
    counts: collections.Counter[CodeType] = collections.Counter()

    def is_the_models(frame: FrameType) -> bool:
        """Not what watches the run, which must be left to undo it."""
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        return package not in sys.stdlib_module_names and package not in ("torch", "exporter", "onnx_ops")

    def count(frame: FrameType, _: str) -> None:
        counts[frame.f_code] += 1
        if counts[frame.f_code] > _MOST_LINES:
            raise EndlessRun

    return lines_traced(is_the_models, count)


def _is_all_nan(values: torch.Tensor) -> bool:
    return values.is_floating_point() and bool(values.numel() and values.isnan().all())
