"""The graphs that a model of transformers exports as."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch

from exporter.errors import OnnxOpsError
from exporter.hub.cached_graphs import decoder_only_part, encoder_decoder_parts
from exporter.hub.examples import example_for, without_cache
from exporter.hub.parts import Choices, Part


@torch.no_grad()
def parts_of(model: Any, processor: Any = None, choices: Choices | None = None) -> tuple[Part, ...]:
    """With a cache if the model generates text; else one graph that is the model's `forward`."""
    choices = choices or Choices()
    wants_cache, has_encoder = choices.cache and model.can_generate(), model.config.is_encoder_decoder
    takes_tokens = not has_encoder and model.main_input_name == "input_ids" and choices.inputs is None
    if wants_cache and takes_tokens and (parts := _attempt(lambda: (decoder_only_part(model, choices),))):
        return parts
    example = example_for(model, processor, choices)
    if (
        wants_cache
        and has_encoder
        and (parts := _attempt(lambda: encoder_decoder_parts(model, example, merged=choices.hub_layout)))
    ):
        return parts
    return (Part(model, kwargs=example.tensors | without_cache(model), options={"dynamic_axes": example.axes}),)


def _attempt(build: Callable[[], tuple[Part, ...]]) -> tuple[Part, ...]:
    try:
        return build()
    except OnnxOpsError:
        raise
    except Exception as error:  # a model with a state of its own design can fail in any way
        cause = str(error).strip().partition("\n")[0]
        warnings.warn(f"exporting without a cache, as this model's cannot be made graph inputs: {cause}", stacklevel=3)
        return ()
