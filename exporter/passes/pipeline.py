"""The one ordered list of passes, from a lowered graph to the one that is saved."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from exporter.files.source_metadata import remove_source_metadata
from exporter.graph.naming import register_constants
from exporter.graph.rewriting import apply_rules
from exporter.passes.fusion.batch_norm import fold_batch_norm
from exporter.passes.guards import tie_guards
from exporter.passes.legalize.legalization import legalize, raise_opset_if_it_gains
from exporter.passes.nesting import flatten_branches
from exporter.passes.older_opsets.converting import OLDER_OPSETS, convert_to_opset
from exporter.passes.ort_workarounds.pools import mean_outside_a_network, quick_max_pool
from exporter.passes.ort_workarounds.quantizing_ties import quantize_directly
from exporter.passes.outputs import is_masked_encoder, keep_outputs, zero_padded_places
from exporter.passes.precision.kept import KeptModules
from exporter.passes.precision.narrowing import Narrowing, plan_narrowing
from exporter.passes.precision.request import Precision
from exporter.passes.quantize.quantizing import Quantization, QuantizationRequest, plan_quantization
from exporter.passes.quantize.samples import example_feed
from exporter.passes.resizing import banded_resize
from exporter.passes.serving.rewriting import context_length_of, rewrite_for_serving
from exporter.passes.simplify.rules import SIMPLIFICATIONS
from exporter.passes.skipping.padding import SEQUENCES_SINCE, skip_padding, tidy_axes
from exporter.passes.skipping.pruning import prune_unread_places
from exporter.passes.target import GraphPass, Target
from exporter.runtime.versions import bar_wrong_releases, requirement_of

LossyPlan = Narrowing | Quantization


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The arguments of an export that choose its passes."""

    target: Target
    opset_version: int | None = None
    optimize: bool = True
    outputs: Sequence[str] | None = None
    serving: bool = False
    precision: Precision | None = None
    quantize: QuantizationRequest | None = None
    kept: KeptModules = dataclasses.field(default_factory=KeptModules)
    custom_opsets: Mapping[str, int] | None = None
    source_metadata: bool | None = None


@dataclasses.dataclass(frozen=True)
class Example:
    """The PyTorch model with its example inputs."""

    model: Callable[..., Any]
    args: tuple[object, ...]
    kwargs: Mapping[str, Any]


@dataclasses.dataclass
class Job:
    """What a pass works on. It changes the model in place, or puts another there."""

    model: ir.Model
    settings: Settings
    example: Example
    notes: list[str] = dataclasses.field(default_factory=list)
    plans: dict[str, LossyPlan] = dataclasses.field(default_factory=dict)  # by the name of their pass

    def adopt(self, name: str, plan: LossyPlan) -> None:
        self.plans[name], self.model = plan, plan.model()


@dataclasses.dataclass(frozen=True)
class Pass:
    name: str
    run: Callable[[Job], None]
    is_wanted: bool = True
    avoided_by: str = ""  # the argument that turns it off; without one, a graph cannot do without the pass
    is_lossy: bool = False


def passes_for(settings: Settings) -> list[Pass]:
    target = settings.target
    fusions = [*(target.fusions_before_narrowing if settings.precision else ()), *target.fusions]
    reductions = [
        GraphPass("simplify", lambda model: apply_rules(model, SIMPLIFICATIONS)),
        *[GraphPass("tidy axes", tidy_axes)] * target.skips_padding,
        GraphPass("prune", prune_unread_places),
    ]
    has_sequences = (settings.opset_version or target.default_opset) >= SEQUENCES_SINCE
    can_skip = target.skips_padding and has_sequences and settings.precision is None  # its proof is for float32
    optimizations = [
        GraphPass("fuse", lambda model: apply_rules(model, fusions)),
        GraphPass("fold", _fold),
        GraphPass("quicker forms", lambda model: _take_quicker_forms(model, settings)),
        *target.optimizations,
    ]
    every = [
        Pass("outputs", _give_up_results, settings.serving or settings.outputs is not None),
        Pass("serving", _serve, settings.serving, "serving=False"),
        *(_on_model(own, settings.optimize, "optimize=False") for own in reductions),
        Pass("skip padding", _skip_padding, settings.optimize and can_skip, "optimize=False"),
        *(_on_model(own, settings.optimize, "optimize=False") for own in optimizations),
        Pass("precision", _narrow, settings.precision is not None, "precision=None", is_lossy=True),
        Pass("guards", lambda job: tie_guards(job.model, for_any_runtime=target.provider is None)),
        Pass("nesting", lambda job: flatten_branches(job.model)),
        Pass("later opset", lambda job: raise_opset_if_it_gains(job.model, target), settings.opset_version is None),
        Pass("legalize", _legalize),
        *map(_on_model, target.final_passes),
        Pass("older opset", _convert, settings.opset_version in OLDER_OPSETS, "opset_version=18"),
        Pass("quantize", _quantize, settings.quantize is not None, "quantize=None", is_lossy=True),
        Pass("versions", _state_versions),
        Pass("strip source", _strip_source, not settings.source_metadata),
    ]
    return [entry for entry in every if entry.is_wanted]


def run_passes(job: Job, passes: Iterable[Pass]) -> Job:
    for entry in passes:
        entry.run(job)
    return job


def finished(job: Job, model: ir.Model, *, after: str) -> ir.Model:
    """A copy of a model that this pass made, after the later passes that lose nothing. It keeps its source lines."""
    passes = passes_for(dataclasses.replace(job.settings, source_metadata=True))
    later = passes[[entry.name for entry in passes].index(after) + 1 :]
    copy = Job(model.clone(), job.settings, job.example)
    return run_passes(copy, (entry for entry in later if not entry.is_lossy)).model


def prefix_of(passes: Sequence[Pass], count: int) -> list[Pass]:
    """The first passes, and of the later ones those that no graph can do without."""
    return [*passes[:count], *(later for later in passes[count:] if not later.avoided_by)]


def _on_model(own: GraphPass, is_wanted: bool = True, avoided_by: str = "") -> Pass:
    return Pass(own.name, lambda job: own.run(job.model), is_wanted, avoided_by)


def _give_up_results(job: Job) -> None:
    if job.settings.outputs is not None:
        keep_outputs(job.model, job.settings.outputs)
    if job.settings.serving and is_masked_encoder(job.model.graph):
        job.notes += zero_padded_places(job.model)


def _serve(job: Job) -> None:
    target, precision = job.settings.target, job.settings.precision
    if precision is not None and precision.dtype in target.serving_dtypes:
        target = dataclasses.replace(target, serving_dtypes=[ir.DataType.FLOAT])
    if not is_masked_encoder(job.model.graph):
        rewrite_for_serving(job.model, target, context_length_of(job.example.model))


def _skip_padding(job: Job) -> None:
    job.notes += skip_padding(job.model)


def _fold(model: ir.Model) -> None:
    """With its repeats merged, a weight may now have one reader, and so can be folded."""
    apply_rules(model, [fold_batch_norm, *SIMPLIFICATIONS])
    register_constants(model.graph)


def _take_quicker_forms(model: ir.Model, settings: Settings) -> None:
    target, request = settings.target, settings.quantize
    is_static = request is not None and request.name == "int8" and bool(request.samples)
    pools = quick_max_pool.given(can_branch=target.provider == "cpu", rounds_activations=is_static)
    apply_rules(model, [pools, mean_outside_a_network, quantize_directly, banded_resize])
    register_constants(model.graph)


def _narrow(job: Job) -> None:
    example, settings = job.example, job.settings
    assert settings.precision is not None
    register_constants(job.model.graph)
    runnable = finished(job, job.model, after="precision")
    feed = example_feed(runnable, example.model, example.args, example.kwargs)
    job.adopt("precision", plan_narrowing(job.model, runnable, settings.precision, settings.kept, feed))


def _legalize(job: Job) -> None:
    legalize(job.model, job.settings.target)


def _state_versions(job: Job) -> None:
    bar_wrong_releases(job.model)
    if needed := requirement_of(job.model):
        job.notes.append(str(needed))
    for domain, version in (job.settings.custom_opsets or {}).items():
        if domain and domain in job.model.opset_imports:
            job.model.opset_imports[domain] = version


def _convert(job: Job) -> None:
    assert job.settings.opset_version is not None
    convert_to_opset(job.model, job.settings.opset_version)


def _strip_source(job: Job) -> None:
    remove_source_metadata(job.model, keep_locations=job.settings.source_metadata is None)


def _quantize(job: Job) -> None:
    example, settings = job.example, job.settings
    assert settings.quantize is not None
    plan = plan_quantization(
        job.model, settings.quantize, settings.target, settings.kept, example.model, example.args, example.kwargs
    )
    job.adopt("quantize", plan)
