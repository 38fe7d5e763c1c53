"""Which ops of a model would export, and as what. It takes the steps of an export, but stops at no gap."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch

from exporter.api.compiling import capture_and_lower
from exporter.api.options import Options
from exporter.capture.capturing import example_arguments
from exporter.cuda.placement import placement
from exporter.errors import Problem, UnsupportedError
from exporter.graph.origin import Origin
from exporter.isolation.turns import ONE_AT_A_TIME
from exporter.lowering.interpreter import Call
from exporter.passes.pipeline import Example, Job, Settings, passes_for, run_passes
from exporter.reports.coverage_report import CoverageReport, OpCoverage, combined
from exporter.targets.table import target_named


def coverage(
    model: Callable[..., object] | torch.export.ExportedProgram,
    args: object = (),
    *,
    kwargs: Mapping[str, object] | None = None,
    dynamic_shapes: object = None,
    dynamic_axes: Mapping[str, Mapping[int, str] | Sequence[int]] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    opset_version: int | None = None,
    custom_translation_table: Mapping[Any, Any] | None = None,
    target: str = "portable",
) -> CoverageReport:
    """Report each op of a model: how it is lowered or why it is not. Arguments are those of `exporter.export`.

    A missing op raises nothing; see the report's `complete`. A model that cannot be traced raises CaptureError.
    """
    options = Options(
        dynamic_shapes=dynamic_shapes,
        dynamic_axes=dynamic_axes,
        input_names=input_names,
        output_names=output_names,
        custom_translation_table=custom_translation_table,
        passes=Settings(target=target_named(target), opset_version=opset_version),
    )
    example, without_kernel = Example(model, *example_arguments(model, args, kwargs)), tuple[Problem, ...]()
    with ONE_AT_A_TIME:
        captured, lowered = capture_and_lower(example, options)
        _feed_gaps(lowered.model.graph)
        job = Job(lowered.model, options.passes, example, [*captured.notes])
        try:
            run_passes(job, passes_for(options.passes))
        except UnsupportedError as error:
            without_kernel = error.problems
    ops = combined(_entries(lowered.calls, job.model, without_kernel))
    problems = tuple(dict.fromkeys([*lowered.problems, *without_kernel]))
    return CoverageReport(_name_of(model), target, job.model.opset_imports[""], ops, problems, tuple(job.notes))


def _feed_gaps(graph: ir.Graph) -> None:
    """The results of missing ops become inputs, so that the rest is a valid graph."""
    read = dict.fromkeys(value for node in graph.all_nodes() for value in node.inputs if value is not None)
    graph.inputs.extend(
        value for value in read if value.producer() is None and value.const_value is None and not value.is_graph_input()
    )


def _entries(calls: Sequence[Call], model: ir.Model, without_kernel: Iterable[Problem]) -> Iterator[OpCoverage]:
    """One for each call. `without_kernel` are the problems that show only in the lowered graph."""
    nodes_of = collections.defaultdict[str, list[ir.Node]](list)
    for number, node in enumerate(model.graph.all_nodes()):
        node.name = str(number)  # a placement knows nodes by name
        nodes_of[Origin.of(node).step].append(node)
    off_device = {
        name: f"{finding.reason}; {finding.remedy}" for finding in placement(model).findings for name in finding.nodes
    }
    without_kernel_lines = {(problem.op, problem.source) for problem in without_kernel}
    for call in calls:
        origin = call.origin
        is_missing = call.route == "missing" or (origin.op, origin.source) in without_kernel_lines
        nodes = [] if is_missing else nodes_of[origin.step]
        reasons = tuple(off_device[node.name] for node in nodes if node.name in off_device)
        yield OpCoverage(
            op=origin.op,
            calls=1,
            dtypes=tuple(str(dtype).removeprefix("torch.") for dtype in call.dtypes),
            routes={"missing" if is_missing else call.route: 1},
            onnx_ops=collections.Counter(f"{node.domain}.{node.op_type}".lstrip(".") for node in nodes),
            stays_on_cuda=None if is_missing else not reasons,
            cuda_reasons=reasons,
            sources=(origin.source,) if origin.source else (),
        )


def _name_of(model: object) -> str:
    return getattr(model, "__name__", type(model).__name__)
