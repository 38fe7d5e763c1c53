"""The exported graphs of a model that generates, run one step at a time. No PyTorch model is involved."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

from exporter.errors import InvalidInputError, ModelFileError
from exporter.files.reading import read_model
from exporter.hub.folder.graph_files import PAIR_KEY, graph_beside
from exporter.hub.folder.merging import USE_CACHE
from exporter.hub.graphs.steps import IMAGE_FEATURES, Tensors, is_cross_attention
from exporter.interface.caches import PAST, as_past
from exporter.runtime.runner import Runner
from exporter.runtime.shared_cache import DecoderRunner


@dataclasses.dataclass
class GraphCache:
    """The decoder's inputs that last from step to step. They stay on the session's device."""

    own: Tensors  # what the decoder extends
    context: Tensors  # what it reads of the encoder
    batch_axes: Mapping[str, int]
    length: int = 0

    def reorder_cache(self, rows: torch.Tensor) -> None:
        """For beam search. A beam descends from one of the same input, so the context needs no change."""
        self.own = {
            name: tensor.index_select(self.batch_axes[name], rows.to(tensor.device))
            for name, tensor in self.own.items()
        }


class Generator:
    """A decoder, with the encoder beside it if it takes one's output."""

    def __init__(self, path: str | os.PathLike[str], provider: str = "auto") -> None:
        self._path, self._provider = Path(path), provider
        self.decoder = DecoderRunner(path, provider)
        self._slots = self.decoder.signature.slots
        outputs = [port.name for port in self.decoder.interface.outputs]
        if "input_ids" not in self._slots or "logits" not in outputs or "decoder_input_ids" in self._slots:
            raise InvalidInputError(
                f"{path} cannot generate: that takes a decoder with the input 'input_ids' and the output 'logits'"
            )
        self.has_cache = any(name.startswith(PAST) for name in self._slots)
        self.takes_images = IMAGE_FEATURES in self._slots
        self.encoder = self._helper("encoder") if "encoder_hidden_states" in self._slots else None
        self._vision_encoder: Runner | None = None

    def encode(self, inputs: Mapping[str, torch.Tensor]) -> Tensors:
        """What the decoder needs of the encoder, at every step."""
        assert self.encoder is not None
        outputs = self._run(self.encoder, inputs)
        context = as_past(outputs) | {"encoder_hidden_states": outputs["last_hidden_state"]}
        if "encoder_attention_mask" in self._slots:
            context["encoder_attention_mask"] = inputs["attention_mask"]
        return self.decoder.on_device(context)

    def see(self, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """A row for each of one picture's tokens."""
        self._vision_encoder = self._vision_encoder or self._helper("vision encoder")
        return self._run(self._vision_encoder, inputs)[IMAGE_FEATURES]

    def start(self, batch: int, context: Tensors) -> GraphCache:
        """A cache that holds no token yet."""
        batch_label = (self._slots["input_ids"].shape or (batch,))[0]
        sizes = {batch_label: batch}
        if states := self._slots.get("encoder_hidden_states"):
            sizes |= zip(states.shape or (), context[states.name].shape, strict=False)
        own: Tensors = {}
        context, batch_axes = dict(context), {}
        for name, slot in self._slots.items():
            if name.startswith(PAST) and name not in context:
                shape = slot.shape or ()
                empty = [dim if isinstance(dim, int) else sizes.get(dim, 0) for dim in shape]
                held = context if is_cross_attention(name) else own  # a merged decoder ignores those in its first step
                held[name] = torch.zeros(empty, dtype=slot.dtype)
                batch_axes[name] = shape.index(batch_label) if batch_label in shape else 0
        return GraphCache(self.decoder.on_device(own), self.decoder.on_device(context), batch_axes)

    def step(
        self, cache: GraphCache, tokens: torch.Tensor, mask: torch.Tensor | None, images: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Add tokens to the cache, and return the logits after the last. The mask covers the cached tokens too."""
        length = cache.length + tokens.shape[1]
        mask = tokens.new_ones(len(tokens), length) if mask is None else mask
        if "attention_mask" not in self._slots and not mask.all():
            raise InvalidInputError("this model takes no attention mask, so its prompts must be equally long")
        step = {
            "input_ids": tokens,
            "attention_mask": mask,
            "position_ids": (mask.cumsum(1) - 1).clamp(min=0)[:, cache.length :],
            "token_type_ids": torch.zeros_like(tokens),
            USE_CACHE: torch.tensor([cache.length > 0]),
            IMAGE_FEATURES: images,
        }
        feeds = {name: tensor for name, tensor in step.items() if name in self._slots and tensor is not None}
        outputs = self.decoder.step(cache.own | cache.context | feeds, length)
        for name, tensor in as_past(outputs).items():
            if name in cache.own:
                cache.own[name] = tensor
            elif not cache.length:
                cache.context[name] = tensor
        cache.length = length
        return outputs["logits"][:, -1:].float().cpu()

    def tokens(self, prompt: torch.Tensor, count: int, *, mask: torch.Tensor | None = None) -> Iterator[torch.Tensor]:
        """The likeliest tokens under no rules and with no end, to measure a decoder with a cache."""
        cache, mask = self.start(len(prompt), {}), torch.ones_like(prompt) if mask is None else mask
        for _ in range(count):
            prompt = self.step(cache, prompt, mask).argmax(-1)
            mask = torch.cat([mask, torch.ones_like(prompt)], 1)
            yield prompt[:, 0]

    def _run(self, encoder: Runner, inputs: Mapping[str, torch.Tensor]) -> Tensors:
        slots = encoder.signature.slots
        feeds = {name: inputs[name].to(slots[name].dtype) for name in slots if name in inputs}
        return encoder.run(self.decoder.on_device(feeds))  # its results follow the feeds

    def _helper(self, role: str) -> Runner:
        helper = graph_beside(self._path, role)
        if len({read_model(path).metadata_props.get(PAIR_KEY) for path in (helper, self._path)}) > 1:
            raise ModelFileError(f"{helper} and {self._path} come from different exports; export the model again")
        return Runner(helper, self._provider)
