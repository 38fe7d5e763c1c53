"""One step of generation as a module that takes and returns plain tensors, named as the ONNX ecosystem names them."""

from __future__ import annotations

import copy

import torch
from transformers import Cache, PreTrainedModel, cache_utils

from exporter.hub.folder.merging import position_of
from exporter.hub.graphs.layouts import parameters_of
from exporter.hub.parts import Wrapper
from exporter.interface import caches
from exporter.interface.caches import PAST, PRESENT
from exporter.torch_internals import check

Tensors = dict[str, torch.Tensor]

IMAGE_FEATURES = "image_features"
_CACHE_PARAMETERS = ("cache", "past_key_values", "cache_params")
_WITH_WHOLE_HISTORY = {
    "DynamicSlidingWindowLayer": "DynamicLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer": "LinearAttentionAndFullAttentionLayer",
}


class Decoder(Wrapper):
    """Any number of new tokens after any number of cached ones, none included."""

    def __init__(self, model: PreTrainedModel, encoder_output: type | None = None) -> None:
        super().__init__(model)
        self.encoder_output = encoder_output
        self.accepted = parameters_of(model)
        self.template: Cache | None = None  # of the model's own making, to put the given tensors into

    def forward(self, input_ids: torch.Tensor, **inputs: torch.Tensor) -> Tensors:
        past = {key: inputs.pop(PAST + key) for key in caches.members_of(self.template)}
        # Recurrent layers write into their state, and a graph leaves its inputs alone.
        cache = caches.with_members(self.template, (tensor.clone() for tensor in past.values()))
        length = next((tensor.shape[-2] for key, tensor in past.items() if key.endswith(".key")), None)
        if length is not None and "attention_mask" in inputs:
            check(inputs["attention_mask"].shape[1] == length + input_ids.shape[1])
        logits, cache = self.call(input_ids, inputs, cache)
        present = caches.members_of(cache)
        return {"logits": logits} | {PRESENT + key: present[key] for key in past if not is_cross_attention(key)}

    def call(self, input_ids: torch.Tensor, inputs: Tensors, cache: Cache | None = None) -> tuple[torch.Tensor, Cache]:
        """The logits and the cache from the model's own `forward`."""
        arguments: dict[str, object] = {"input_ids": input_ids, **inputs}
        if IMAGE_FEATURES in inputs:
            arguments["inputs_embeds"] = self._embedded(input_ids, inputs[IMAGE_FEATURES])
            del arguments["input_ids"], arguments[IMAGE_FEATURES]
        if self.encoder_output is not None:
            arguments = {
                "decoder_input_ids": input_ids,
                "encoder_outputs": self.encoder_output(last_hidden_state=inputs["encoder_hidden_states"]),
                **({"attention_mask": inputs["encoder_attention_mask"]} if "encoder_attention_mask" in inputs else {}),
            }
        if cache is not None:
            arguments[next(name for name in _CACHE_PARAMETERS if name in self.accepted)] = cache
        output = self.model(**arguments, use_cache=True, return_dict=True)
        if not (found := list(filter(caches.is_cache, output.values()))):
            raise TypeError("it returns no Cache object")
        return output.logits, found[0]

    def _embedded(self, input_ids: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
        """The image tokens take the rows of `features` in order. Past the last row they are tokens like any other."""
        words = self.model.get_input_embeddings()(input_ids)
        is_image = input_ids == self.model.config.image_token_id
        number = is_image.flatten().cumsum(0).view_as(input_ids)
        number = torch.where(is_image & (number <= features.shape[0]), number, 0)
        rows = torch.nn.functional.pad(features, (0, 0, 1, 0))
        return torch.where(number[..., None] > 0, torch.nn.functional.embedding(number, rows), words)


class Encoder(torch.nn.Module):
    """The encoder, and the keys and values that the decoder's cross-attention makes of its output once."""

    def __init__(self, decoder: Decoder, *, projects: bool = True) -> None:
        super().__init__()
        self.decoder = decoder
        self.projects = projects
        self.train(False)

    def forward(self, **inputs: torch.Tensor) -> Tensors:
        states = self.decoder.model.get_encoder()(**inputs, return_dict=True).last_hidden_state
        if not self.projects:
            return {"last_hidden_state": states}
        # Only the projections of this step reach an output, so the rest of it leaves the graph as dead code.
        token = states.new_zeros(states.shape[0], 1, dtype=torch.long)
        _, cache = self.decoder.call(token, decoder_context(states, inputs))
        cross = {PRESENT + key: tensor for key, tensor in caches.members_of(cache).items() if is_cross_attention(key)}
        return {"last_hidden_state": states} | cross


class FirstStep(torch.nn.Module):
    """A decoder before it has a cache. It makes the keys and values of the cross-attention too."""

    def __init__(self, decoder: Decoder) -> None:
        super().__init__()
        self.decoder = decoder
        self.train(False)

    def forward(self, input_ids: torch.Tensor, **context: torch.Tensor) -> Tensors:
        empty = cache_utils.EncoderDecoderCache(cache_utils.DynamicCache(), cache_utils.DynamicCache())
        logits, cache = self.decoder.call(input_ids, context, empty)
        return {"logits": logits} | {PRESENT + key: tensor for key, tensor in caches.members_of(cache).items()}


class MergedDecoder(torch.nn.Module):
    """What `decoder_model_merged.onnx` computes."""

    def __init__(self, decoder: Decoder) -> None:
        super().__init__()
        self.first_step = FirstStep(decoder)
        self.train(False)

    def forward(self, use_cache_branch: torch.Tensor, **inputs: torch.Tensor) -> Tensors:
        if use_cache_branch:
            cross = {name.replace(PAST, PRESENT): inputs[name][:, :, :0] for name in filter(is_cross_attention, inputs)}
            outputs = self.first_step.decoder(**inputs) | cross
        else:
            outputs = self.first_step(**{name: tensor for name, tensor in inputs.items() if not name.startswith(PAST)})
        return {name: outputs[name] for name in sorted(outputs, key=position_of)}


def decoder_context(states: torch.Tensor, encoder_inputs: Tensors) -> Tensors:
    mask = encoder_inputs.get("attention_mask")
    return {"encoder_hidden_states": states} | ({} if mask is None else {"encoder_attention_mask": mask})


def is_cross_attention(key: str) -> bool:
    return ".encoder." in key


def with_whole_history(cache: Cache) -> Cache:
    """The cache with layers that forget nothing. The mask applies a sliding window all the same, and no branch
    of the trace then depends on whether the window is full."""
    twin = copy.copy(cache)
    if isinstance(cache, cache_utils.EncoderDecoderCache):
        twin.self_attention_cache = with_whole_history(cache.self_attention_cache)
        twin.cross_attention_cache = with_whole_history(cache.cross_attention_cache)
    else:
        twin.layers = list(map(_layer_with_whole_history, cache.layers))
    return twin


def _layer_with_whole_history(layer: cache_utils.CacheLayerMixin) -> cache_utils.CacheLayerMixin:
    if type(layer).__name__ not in _WITH_WHOLE_HISTORY:
        return layer
    whole = getattr(cache_utils, _WITH_WHOLE_HISTORY[type(layer).__name__])()
    vars(whole).update({name: vars(layer)[name] for name in vars(whole)})
    return whole
