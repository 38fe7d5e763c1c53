"""A vision-language model as an image encoder, and a decoder with a cache that may be given that encoder's output."""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from exporter.hub.graphs.cached_graphs import Axes, check_same_logits, decoder_only_part
from exporter.hub.graphs.layouts import Processor
from exporter.hub.graphs.steps import IMAGE_FEATURES, Decoder, Tensors
from exporter.hub.parts import Choices, Part, Wrapper, in_precision

_TILES = "num_tiles"
_SAMPLE_SIZES = ((64, 320), (400, 400), (1100, 700))  # a processor may cut each into another number of tiles


class VisionEncoder(Wrapper):
    """One picture, as its processor prepares it, to a row for each of its tokens."""

    def forward(self, **inputs: torch.Tensor) -> Tensors:
        features = _features_function(self.model)(**inputs, return_dict=True).pooler_output
        pieces = [features] if isinstance(features, torch.Tensor) else features
        return {IMAGE_FEATURES: torch.cat([piece.reshape(-1, piece.shape[-1]) for piece in pieces])}


def sees_images(model: PreTrainedModel) -> bool:
    return _features_function(model) is not None and getattr(model.config, "image_token_id", None) is not None


def vision_language_parts(model: PreTrainedModel, processor: Processor | None, choices: Choices) -> tuple[Part, Part]:
    encoder = VisionEncoder(model)
    samples, prompt = _samples(model, processor, choices)
    axes = {
        name: {
            at: _TILES if at == 1 and first.ndim > 3 else f"{name}_dim{at}"
            for at, size in enumerate(first.shape)
            if any(other[name].shape[at] != size for other in samples)
        }
        for name, first in samples[0].items()
    }
    picture, features = _with_few_tiles(encoder, samples[0], axes)
    text = decoder_only_part(model, choices)
    _check_against_the_model(text.model, picture, prompt, features)
    vision = Part(encoder, (), picture, {"dynamic_axes": axes}, "vision encoder", is_needed=False)
    return vision, _with_images(text, features)


def _features_function(model: PreTrainedModel) -> Any:
    return getattr(model.base_model, "get_image_features", None) or getattr(model, "get_image_features", None)


def _samples(
    model: PreTrainedModel, processor: Processor | None, choices: Choices
) -> tuple[list[Tensors], torch.Tensor | None]:
    """The encoder's inputs for pictures of several sizes; and the processor's tokens for the first."""
    accepted, prompt = inspect.signature(_features_function(model)).parameters, None
    if choices.inputs is not None:
        made = [
            {name: tensor[:1] for name, tensor in choices.inputs.items()}
        ]  # the encoder takes one picture at a time
    elif processor is not None and hasattr(processor, "image_token"):
        noise = np.random.default_rng(0)
        pictures = [noise.integers(0, 256, (*size, 3), np.uint8) for size in _SAMPLE_SIZES]
        made = [
            processor(text=[str(processor.image_token)], images=[[image]], return_tensors="pt") for image in pictures
        ]
        prompt = made[0]["input_ids"][0]
    else:
        side = model.config.vision_config.image_size
        pixels = torch.linspace(-1, 1, 3 * side * side).view(1, 3, side, side)
        made = [{"pixel_values": pixels[None] if "pixel_attention_mask" in accepted else pixels}]  # those take tiles
    kept = [{name: tensor for name, tensor in sample.items() if name in accepted} for sample in made]
    return [{name: in_precision(tensor, model.dtype) for name, tensor in sample.items()} for sample in kept], prompt


def _with_few_tiles(encoder: VisionEncoder, sample: Tensors, axes: Axes) -> tuple[Tensors, torch.Tensor]:
    """The example and its features. Each tile costs a pass through the encoder, at every size that is validated."""
    few = {name: tensor[:, :2].clone() if axes[name].get(1) == _TILES else tensor for name, tensor in sample.items()}
    try:
        return few, encoder(**few)[IMAGE_FEATURES]
    except (RuntimeError, ValueError, IndexError):  # another input says how many there are
        return sample, encoder(**sample)[IMAGE_FEATURES]


def _check_against_the_model(
    decoder: Decoder, picture: Tensors, prompt: torch.Tensor | None, features: torch.Tensor
) -> None:
    """Some models give a picture's tokens other positions or another mask, which the decoder would not know of."""
    model, mark = decoder.model, decoder.model.config.image_token_id
    prompt = torch.full((len(features),), mark) if prompt is None else prompt
    prompt = prompt[(prompt == mark).cumsum(0) <= len(features)]  # without the tiles that were left out
    tokens = torch.cat([prompt, torch.arange(3, 6)])[None]
    kinds = {name: (tokens == mark).long() for name in decoder.accepted if name.endswith("token_type_ids")}
    inputs = {"attention_mask": torch.ones_like(tokens)}
    expected = model(input_ids=tokens, **inputs, **kinds, **picture).logits
    if "position_ids" in decoder.accepted:
        inputs["position_ids"] = torch.arange(tokens.shape[1])[None]
    got, _ = decoder.call(tokens, inputs | {IMAGE_FEATURES: features})
    check_same_logits(got, expected, model.dtype, "it gives a picture's tokens positions or a mask of their own")


def _with_images(text: Part, features: torch.Tensor) -> Part:
    """Left out, the input is empty, and the graph is that of a language model."""
    tokens = text.kwargs["input_ids"].clone()
    tokens[:, 1:-1] = text.model.model.config.image_token_id
    rows = features[torch.arange(tokens[:, 1:-1].numel()) % len(features)]
    axes = text.options["dynamic_axes"] | {IMAGE_FEATURES: {0: "num_image_tokens"}}
    return dataclasses.replace(
        text,
        kwargs=text.kwargs | {"input_ids": tokens, IMAGE_FEATURES: rows},
        options={"dynamic_axes": axes},
        optional={IMAGE_FEATURES: rows[:0].clone()},
    )
