"""The first two steps, which export and coverage share: capture and lower."""

from __future__ import annotations

import logging

from exporter.api.file_validation import calls_in
from exporter.api.options import Options
from exporter.capture.capturing import Captured, capture
from exporter.capture.inputs.symbols import FixedAxis
from exporter.errors import InvalidInputError
from exporter.interface.metadata import has_sequence
from exporter.lowering.model import Lowered, lower
from exporter.passes.pipeline import Example
from exporter.validation.verdict import check_example

progress = logging.getLogger(__name__).info  # the command shows these


def capture_and_lower(example: Example, options: Options) -> tuple[Captured, Lowered]:
    """Again with an axis fixed, where `Dim.AUTO` allows that and an op needs it."""
    fixed: list[FixedAxis] = []
    while True:
        progress("capturing")
        captured = capture(
            example.model,
            example.args,
            example.kwargs,
            dynamic_shapes=options.dynamic_shapes,
            dynamic_axes=options.dynamic_axes,
            input_names=options.input_names,
            output_names=options.output_names,
            fixed=fixed,
            more_examples=calls_in(options.more_inputs, example.args, example.kwargs),
        )
        is_lossy = options.passes.precision is not None or options.passes.quantize is not None
        if is_lossy and any(map(has_sequence, [*captured.forms, captured.results, captured.patch])):
            raise InvalidInputError("precision and quantize cannot measure a model with a list of varying length")
        progress("lowering")
        lowered = lower_with(options, captured)
        if not lowered.better_fixed:
            check_example(example.model, example.args, example.kwargs, lowered)
            return captured, lowered
        fixed += lowered.better_fixed


def lower_with(options: Options, captured: Captured) -> Lowered:
    return lower(captured, options.lowered_opset, options.custom_translation_table, guards=options.guards)
