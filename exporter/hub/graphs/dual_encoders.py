"""CLIP and its like as two graphs: one embeds texts, and one embeds pictures."""

from __future__ import annotations

import inspect

import torch
from transformers import PreTrainedModel

from exporter.errors import InvalidInputError
from exporter.hub.graphs.examples import ExampleInputs
from exporter.hub.graphs.layouts import BATCH
from exporter.hub.parts import Part, Wrapper

_TOWERS = {"text model": ("get_text_features", "text_embeds"), "vision model": ("get_image_features", "image_embeds")}


class Tower(Wrapper):
    def __init__(self, model: PreTrainedModel, method: str, output: str) -> None:
        super().__init__(model)
        self.method, self.output = method, output

    def forward(self, **inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        features = getattr(self.model, self.method)(**inputs)
        return {self.output: features if isinstance(features, torch.Tensor) else features.pooler_output}


def tower_parts(model: PreTrainedModel, example: ExampleInputs) -> tuple[Part, ...]:
    parts = []
    for role, (method, output) in _TOWERS.items():
        accepted = inspect.signature(getattr(model, method)).parameters if hasattr(model, method) else ()
        if not (inputs := {name: tensor for name, tensor in example.tensors.items() if name in accepted}):
            raise InvalidInputError(f"{type(model).__name__} has no {role} of its own to export")
        axes = {name: example.axes[name] | {0: BATCH.name} for name in inputs}
        parts.append(Part(Tower(model, method, output), (), inputs, {"dynamic_axes": axes}, role))
    return tuple(parts)
