"""Mixed precision and static int8, in a GPU's own arithmetic."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

import torch

import exporter
from exporter.passes.precision.kept import BY_BUDGET
from exporter.runtime.live_placement import live_placement
from exporter.validation.precision import faithful_runner
from models import zoo
from scripts.gpu_report.case import Case, Figures, require, validated
from scripts.gpu_report.model_cases import example_on
from tests.exporter.decoders import export_step
from tests.exporter.passes.aimed_at_float16 import AIMED, LARGEST_ERROR, LENGTH, aimed_model


def cases() -> Iterator[Case]:
    for name in AIMED:
        yield Case("precision", name, functools.partial(_aimed, name))
    for precision, name in itertools.product(("float16", "bfloat16"), zoo.ZOO):
        yield Case("precision", f"{name} {precision}", functools.partial(_zoo, name, precision))
    for quantize in (None, "int4"):
        yield Case("precision", f"serving with {quantize or 'float16'}", functools.partial(_serving, quantize))
    yield Case("precision", "static int8", _static_int8)


def _aimed(name: str, provider: str) -> Figures:
    """On the input that plain float16 gets wrong."""
    torch.manual_seed(0)
    model, example, other = aimed_model(name)
    file = exporter.export(model, (example,), dynamic_shapes=LENGTH, target="cuda", precision="float16", verify=False)
    runner = faithful_runner(file.model, provider)
    expected = model(other).detach().double()
    error = ((runner(other) - expected).norm() / expected.norm()).item()
    require(error < LARGEST_ERROR, f"it is off by {error:.2g} of its norm")
    return {"error": error}


def _zoo(name: str, precision: str, provider: str) -> Figures:
    example = example_on(provider, name)
    exported = exporter.export(
        example.model,
        kwargs=example.kwargs,
        dynamic_shapes=example.dynamic_shapes,
        target=provider,
        precision=precision,
    )
    return _figures(exported, provider)


def _serving(quantize: str | None, provider: str) -> Figures:
    model = example_on(provider, "smollm2", num_hidden_layers=4).model
    return _figures(export_step(model, target=provider, serving=True, precision="float16", quantize=quantize), provider)


def _static_int8(provider: str) -> Figures:
    example = example_on(provider, "resnet50")
    images = zoo.inputs_for(example.model, 16)["pixel_values"].split(2)
    exported = exporter.export(
        example.model, kwargs=example.kwargs, target=provider, quantize="int8", calibration=images
    )
    return _figures(exported, provider)


def _figures(exported: exporter.ExportedModel, provider: str) -> Figures:
    """The export has measured the loss on the provider. A layer that it had to restore there is a failure."""
    report = exported.report.quantization or exported.report.precision
    assert report is not None
    restored = exported.report.precision.kept.get(BY_BUDGET, ()) if exported.report.precision else ()
    require(not restored, f"{len(restored)} modules were {BY_BUDGET}")
    copies = live_placement(exported.model, provider).copies
    require(not copies, f"{copies} copies")
    return {**validated(exported, provider), "loss": max(loss.spent for loss in report.losses)}
