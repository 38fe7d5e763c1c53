"""The compile step that export and coverage share: capture, lower, optimize, legalize."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from exporter.capture.capturing import ONE_AT_A_TIME, Captured, capture
from exporter.capture.inputs.symbols import FixedAxis
from exporter.errors import InvalidInputError, Problem, UnsupportedError
from exporter.lowering.model import Lowered, lower
from exporter.passes.fusion.targets import FUSIONS
from exporter.passes.guards import tie_guards
from exporter.passes.legalize.legalization import default_opset, legalize, raise_opset_if_it_gains
from exporter.passes.older_opsets.converting import OLDER_OPSETS, convert_to_opset
from exporter.passes.optimize import optimize
from exporter.passes.ort_workarounds.symbolic_inference import help_symbolic_inference
from exporter.passes.serving.rewriting import context_length_of, rewrite_for_serving
from exporter.validation.verdict import check_example
from onnx_ops.core.recorder import OPSETS

progress = logging.getLogger(__name__).info  # the command shows these


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments of `exporter.export` that decide what the graph is."""

    dynamic_shapes: object
    dynamic_axes: Mapping[str, Mapping[int, str] | Sequence[int]] | None
    input_names: Sequence[str] | None
    output_names: Sequence[str] | None
    opset_version: int | None
    custom_translation_table: Mapping[Any, Any] | None
    target: str
    optimize: bool = True
    guards: bool = True
    serving: bool = False
    custom_opsets: Mapping[str, int] | None = None

    def opset(self) -> int:
        """The one to lower to. An older one is written at the end."""
        default, requested = default_opset(self.target), self.opset_version
        if requested is not None and (type(requested) is not int or requested not in (*OLDER_OPSETS, *OPSETS)):
            choices = f"{OLDER_OPSETS[0]} to {OPSETS[-1]}"
            raise InvalidInputError(f"opset {requested!r} is not supported; choose from {choices}")
        if self.serving and requested in OLDER_OPSETS:
            raise InvalidInputError(f"serving=True needs opset {OPSETS[0]} or later")
        return max(requested or default, OPSETS[0])


@dataclasses.dataclass(frozen=True)
class Compiled:
    options: Options
    captured: Captured
    lowered: Lowered
    notes: Sequence[str]
    without_kernel: Sequence[Problem]  # the problems that show only in the lowered graph

    @property
    def model(self) -> ir.Model:
        return self.lowered.model

    @property
    def weight_names(self) -> set[str]:
        """The initializers that are the model's parameters and buffers."""
        return self.model.graph.initializers.keys() & self.captured.tracer.attributes.keys()

    def unoptimized(self) -> ir.Model:
        model = lower(self.captured, self.options.opset(), self.options.custom_translation_table).model
        tie_guards(model)
        legalize(model, self.options.target)
        return model


def compile_model(
    model: object, args: tuple[Any, ...], kwargs: Mapping[str, Any], options: Options, *, past_gaps: bool = False
) -> Compiled:
    """With `past_gaps`, an op that cannot be exported is left as a gap in the graph, and raises nothing."""
    opset = options.opset()
    with ONE_AT_A_TIME:
        captured, lowered = _capture_and_lower(model, args, kwargs, options, opset)
        check_example(model, args, kwargs, lowered)
        if past_gaps:
            _feed_gaps(lowered.model.graph)
        else:
            lowered.check()
        if options.serving:
            rewrite_for_serving(lowered.model, options.target, context_length_of(model))
        try:
            notes = _run_passes(lowered.model, options)
        except UnsupportedError as error:
            if not past_gaps:
                raise
            return Compiled(options, captured, lowered, captured.notes, error.problems)
    return Compiled(options, captured, lowered, [*captured.notes, *notes], ())


def _capture_and_lower(
    model: object, args: tuple[Any, ...], kwargs: Mapping[str, Any], options: Options, opset: int
) -> tuple[Captured, Lowered]:
    fixed: list[FixedAxis] = []
    while True:
        progress("capturing")
        captured = capture(
            model,
            args,
            kwargs,
            dynamic_shapes=options.dynamic_shapes,
            dynamic_axes=options.dynamic_axes,
            input_names=options.input_names,
            output_names=options.output_names,
            fixed=fixed,
        )
        progress("lowering")
        lowered = lower(captured, opset, options.custom_translation_table, guards=options.guards)
        if not lowered.better_fixed:
            return captured, lowered
        fixed += lowered.better_fixed


def _run_passes(model: ir.Model, options: Options) -> list[str]:
    """Returns notes for the report."""
    if options.optimize:
        progress("optimizing")
        optimize(model, FUSIONS[options.target])
        if options.target == "portable":
            help_symbolic_inference(model)
    tie_guards(model)
    if options.opset_version is None:
        raise_opset_if_it_gains(model, options.target)
    notes = legalize(model, options.target)
    for domain, version in (options.custom_opsets or {}).items():
        if domain and domain in model.opset_imports:
            model.opset_imports[domain] = version
    if options.opset_version and options.opset_version in OLDER_OPSETS:
        convert_to_opset(model, options.opset_version)
    return notes


def _feed_gaps(graph: ir.Graph) -> None:
    """The results of missing ops become inputs, so that the rest is a valid graph."""
    read = dict.fromkeys(value for node in graph.all_nodes() for value in node.inputs if value is not None)
    graph.inputs.extend(
        value for value in read if value.producer() is None and value.const_value is None and not value.is_graph_input()
    )
