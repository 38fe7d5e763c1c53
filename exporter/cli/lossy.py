"""The flags of a lossy file, as arguments of `exporter.export` for one graph."""

from __future__ import annotations

import argparse
from typing import Any

import torch

from exporter.hub.parts import Part, Source
from exporter.hub.sources.dtypes import float32_modules
from exporter.passes.precision.kept import modules_named
from exporter.passes.precision.request import Precision
from exporter.validation.loss_budget import LossBudget


def lossy_arguments(source: Source, part: Part, options: argparse.Namespace) -> dict[str, Any]:
    """A half-precision --dtype is --precision, with the inputs and outputs in that dtype too."""
    precision, is_by_name = options.precision, bool(source.sidecars)
    if options.dtype in ("float16", "bfloat16"):
        is_vae = options.dtype == "float16" and part.role.startswith("vae")
        is_fed_float32 = is_vae and part.model.model.config.get("force_upcast")  # by diffusers
        precision = Precision(options.dtype, narrows_ports=not is_fed_float32, wide_ports=("timestep",) * is_by_name)
    kept = _kept_in(part, source, options.keep_float32) if is_by_name else options.keep_float32
    if precision and not options.precision and not options.quantize and isinstance(part.model, torch.nn.Module):
        kept = [*kept, *float32_modules(part.model, getattr(torch, options.dtype))]
    return {
        "precision": precision,
        "quantize": options.quantize,
        "max_loss": LossBudget(options.max_loss, example_is_made_up=is_by_name and not options.inputs),
        "keep_float32": kept,
    }


def _kept_in(part: Part, source: Source, patterns: list[str]) -> list[str]:
    """A name counts from the library's model, which each graph wraps. It need be in one graph only."""

    def full(graph: Part, pattern: str) -> str:
        root: torch.nn.Module = graph.model
        return next((f"{path}." for path, x in root.named_modules() if hasattr(x, "config")), ".").lstrip(".") + pattern

    def is_in(graph: Part, pattern: str) -> bool:
        return bool(modules_named(full(graph, pattern), graph.model))

    graphs = source.traced_parts
    return [full(part, x) for x in patterns if is_in(part, x) or not any(is_in(graph, x) for graph in graphs)]
