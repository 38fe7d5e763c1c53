"""The graphs that a model of transformers exports as."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable

import torch
from transformers import GenerationMixin, PreTrainedModel

from exporter.errors import OnnxOpsError
from exporter.hub.graphs.cached_graphs import are_same_logits, decoder_only_part, encoder_decoder_parts
from exporter.hub.graphs.dual_encoders import tower_parts
from exporter.hub.graphs.examples import ExampleInputs, example_for, filled, warn_if_text_only, without_cache
from exporter.hub.graphs.layouts import Dim, Processor
from exporter.hub.graphs.vision_language import sees_images, vision_language_parts
from exporter.hub.parts import Choices, Part
from exporter.hub.sources.tasks import TWO_TOWERS

_NO_CACHE = "exporting without a cache, as this model's cannot be made graph inputs"
_NO_IMAGES = "exporting without an image encoder, as this model's cannot be made a graph of its own"


@torch.no_grad()
def parts_of(
    model: PreTrainedModel, processor: Processor | None = None, choices: Choices | None = None
) -> tuple[Part, ...]:
    """With a cache if the model generates text; else one graph that is the model's `forward`."""
    choices = choices or Choices()
    wants_cache, has_encoder = choices.cache and model.can_generate(), model.config.is_encoder_decoder
    if wants_cache and not has_encoder and (parts := _decoder_only_parts(model, processor, choices)):
        return parts
    example = example_for(model, processor, choices)
    if choices.task == TWO_TOWERS:
        return tower_parts(model, example)
    with_cache = functools.partial(encoder_decoder_parts, model, example, merged=choices.hub_layout)
    if wants_cache and has_encoder and (parts := _attempt(with_cache)):
        return parts
    return (_forward_part(model, example),)


def plain_part(model: PreTrainedModel, processor: Processor | None, choices: Choices) -> Part:
    """The model's `forward` at an example. The sizes that the user chose may name the axes of a cache."""
    return _forward_part(model, example_for(model, processor, dataclasses.replace(choices, sizes={})))


@torch.no_grad()
def predicts_otherwise(model: PreTrainedModel) -> bool:
    """Whether a text model's `generate` does more than run `forward` on the text so far. XLM's adds a mask token."""
    is_own = type(model).prepare_inputs_for_generation is not GenerationMixin.prepare_inputs_for_generation
    if model.config.is_encoder_decoder or model.main_input_name != "input_ids" or not is_own:
        return False
    prompt = filled({"input_ids": (Dim(1), Dim(5))}, model, {}).tensors["input_ids"]
    search = {"max_new_tokens": 1, "do_sample": False, "num_beams": 1, "num_return_sequences": 1}
    try:
        with warnings.catch_warnings(action="ignore"):
            own = model.generate(
                prompt,
                attention_mask=torch.ones_like(prompt),
                output_logits=True,
                return_dict_in_generate=True,
                **search,
            ).logits[0]
        plain = model(input_ids=prompt).logits[:, -1]
    except Exception:  # it needs more than text, so there is nothing to compare
        return False
    return not are_same_logits(plain, own, model.dtype)


def _forward_part(model: PreTrainedModel, example: ExampleInputs) -> Part:
    return Part(model, kwargs=example.tensors | without_cache(model), options={"dynamic_axes": example.axes})


def _decoder_only_parts(model: PreTrainedModel, processor: Processor | None, choices: Choices) -> tuple[Part, ...]:
    has_picture = choices.inputs is None or "pixel_values" in choices.inputs
    wants_images = sees_images(model) and has_picture and choices.task != "text-generation"
    if wants_images and (parts := _attempt(lambda: vision_language_parts(model, processor, choices), _NO_IMAGES)):
        return parts
    if model.main_input_name != "input_ids" or choices.inputs is not None:
        return ()
    if parts := _attempt(lambda: (decoder_only_part(model, choices),)):
        warn_if_text_only(model)
    return parts


def _attempt(build: Callable[[], tuple[Part, ...]], otherwise: str = _NO_CACHE) -> tuple[Part, ...]:
    try:
        return build()
    except OnnxOpsError:
        raise
    except Exception as error:  # a model with a state of its own design can fail in any way
        cause = str(error).strip().partition("\n")[0]
        warnings.warn(f"{otherwise}: {cause}", stacklevel=3)
        return ()
