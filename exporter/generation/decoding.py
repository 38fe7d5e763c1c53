"""Generating tokens with exported graphs. No PyTorch model is involved."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

import torch

from exporter.caches import PAST, as_past
from exporter.errors import InvalidInputError, ModelFileError
from exporter.files.reading import read_model
from exporter.hub.graph_files import PAIR_KEY, graph_beside
from exporter.runtime.runner import Runner
from exporter.runtime.shared_cache import DecoderRunner

Tensors = dict[str, torch.Tensor]
Choose = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # from the tokens so far and the last logits


def most_likely(tokens: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    return logits.argmax(-1)


class Generator:
    """A decoder, with the encoder beside it if it takes one's output."""

    def __init__(self, path: str | os.PathLike[str], provider: str = "auto") -> None:
        self.decoder = DecoderRunner(path, provider)
        self._slots = self.decoder.signature.slots
        outputs = [port.name for port in self.decoder.interface.outputs]
        if "input_ids" not in self._slots or "logits" not in outputs or "decoder_input_ids" in self._slots:
            raise InvalidInputError(
                f"{path} cannot generate: that takes a decoder with the input 'input_ids' and the output 'logits'"
            )
        self._has_cache = any(name.startswith(PAST) for name in self._slots)
        self.encoder = _encoder_of(Path(path), provider) if "encoder_hidden_states" in self._slots else None

    def encode(self, inputs: Mapping[str, torch.Tensor]) -> Tensors:
        """What the decoder needs of the encoder, at every step."""
        assert self.encoder is not None
        slots = self.encoder.signature.slots
        outputs = self.encoder.run({name: inputs[name].to(slots[name].dtype) for name in slots if name in inputs})
        context = as_past(outputs) | {"encoder_hidden_states": outputs["last_hidden_state"]}
        return context | ({"encoder_attention_mask": inputs["attention_mask"]} if "attention_mask" in slots else {})

    def tokens(
        self,
        prompt: torch.Tensor,
        max_new_tokens: int,
        *,
        mask: torch.Tensor | None = None,
        context: Mapping[str, torch.Tensor] | None = None,
        choose: Choose = most_likely,
        end_tokens: Collection[int] = (),
    ) -> Iterator[torch.Tensor]:
        """One token for each row at a time. Prompts are padded on the left. A finished row repeats its end token."""
        mask = torch.ones_like(prompt) if mask is None else mask
        if "attention_mask" not in self._slots and not mask.all():
            raise InvalidInputError("this model takes no attention mask, so its prompts must be equally long")
        state, cached = self._empty_cache(len(prompt)) | dict(context or {}), 0
        ends, is_finished = torch.tensor(list(end_tokens), dtype=torch.long), torch.zeros(len(prompt), dtype=torch.bool)
        for _ in range(max_new_tokens):
            step = {
                "input_ids": prompt[:, cached:],
                "attention_mask": mask,
                "position_ids": (mask.cumsum(1) - 1).clamp(min=0)[:, cached:],
                "token_type_ids": torch.zeros_like(prompt[:, cached:]),
            }
            feeds = state | {name: one for name, one in step.items() if name in self._slots}
            outputs = self.decoder.step(feeds, prompt.shape[1])
            state |= as_past(outputs)
            cached = prompt.shape[1] if self._has_cache else 0
            chosen = torch.where(is_finished, prompt[:, -1], choose(prompt, outputs["logits"][:, -1].float().cpu()))
            yield chosen
            is_finished |= torch.isin(chosen, ends)
            if is_finished.all():
                return
            prompt, mask = torch.cat([prompt, chosen[:, None]], 1), torch.cat([mask, mask.new_ones(len(mask), 1)], 1)

    def _empty_cache(self, batch: int) -> Tensors:
        sizes = {(self._slots["input_ids"].shape or (0,))[0]: batch}
        return {
            name: torch.zeros(
                [dim if isinstance(dim, int) else sizes.get(dim, 0) for dim in slot.shape or ()], dtype=slot.dtype
            )
            for name, slot in self._slots.items()
            if name.startswith(PAST)
        }


def _encoder_of(decoder: Path, provider: str) -> Runner:
    encoder = graph_beside(decoder, "encoder")
    if len({read_model(path).metadata_props.get(PAIR_KEY) for path in (encoder, decoder)}) > 1:
        raise ModelFileError(f"{encoder} and {decoder} come from different exports; export the model again")
    return Runner(encoder, provider)
