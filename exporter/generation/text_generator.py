"""From prompts to text, with an exported model and the files that were saved beside it."""

from __future__ import annotations

import dataclasses
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from exporter.errors import InvalidInputError, ModelFileError
from exporter.generation import media
from exporter.generation.decoding import Generator, Tensors
from exporter.generation.sampling import Sampling, chooser, end_tokens_of
from exporter.hub.checkpoints import loading_errors
from exporter.hub.graph_files import find_main_graph
from exporter.hub.layouts import member_of, setting
from exporter.hub.pretrained import load_processor, quiet_transformers
from exporter.hub.sidecar_files import find_sidecar_files
from exporter.runtime.signature import listed


@dataclasses.dataclass(frozen=True)
class Request:
    prompts: Sequence[str] = ()
    chat: bool = False
    audio: str | None = None
    image: str | None = None
    language: str | None = None
    max_new_tokens: int = 64
    sampling: Sampling = dataclasses.field(default_factory=Sampling)


class TextGenerator:
    def __init__(
        self, path: str | os.PathLike[str], provider: str = "auto", *, trust_remote_code: bool = False
    ) -> None:
        graph = find_main_graph(Path(path))
        self.generator = Generator(graph, provider)
        folder = find_sidecar_files(graph)
        with quiet_transformers(), loading_errors(folder):
            self._config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
            self._processor = load_processor(str(folder), trust_remote_code=trust_remote_code)
            if not (folder / "generation_config.json").is_file():
                raise InvalidInputError(f"{graph} cannot generate: there is no generation_config.json in {folder}")
            self._rules = transformers.GenerationConfig.from_pretrained(folder)
        self.tokenizer = member_of(self._processor, "tokenizer", transformers.PreTrainedTokenizerBase)
        if self.tokenizer is None:
            raise ModelFileError(f"there is no tokenizer in {folder}")

    def tokens(self, request: Request) -> Iterator[torch.Tensor]:
        """The next token of each row, as soon as it is known."""
        inputs = self._inputs(request)
        context = self.generator.encode(inputs) if self.generator.encoder else None
        prompt = inputs["input_ids"] if context is None else self._decoder_prompt(context, request.language)
        count = self._room_for(request.max_new_tokens, prompt.shape[1])
        return self.generator.tokens(
            prompt,
            count,
            mask=inputs["attention_mask"] if context is None else None,
            context=context,
            choose=chooser(self._rules, request.sampling, prompt.shape[1], count),
            end_tokens=end_tokens_of(self._rules),
        )

    def text_of(self, tokens: Sequence[int]) -> str:
        ends = end_tokens_of(self._rules)
        kept = [token for token in tokens if token not in ends]
        return self.tokenizer.decode(kept, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _inputs(self, request: Request) -> Tensors:
        taken = (self.generator.encoder or self.generator.decoder).signature.slots
        wanted = "a prompt" if "input_ids" in taken else "--image" if "pixel_values" in taken else "--audio"
        given = {"a prompt": request.prompts, "--image": request.image, "--audio": request.audio}
        if [name for name, value in given.items() if value] != [wanted]:
            raise InvalidInputError(f"this model takes {wanted}, and no other input")
        if request.language and not hasattr(self._rules, "lang_to_id"):
            raise InvalidInputError("this model has no languages for --language to choose from")
        if request.audio:
            return dict(
                media.audio_inputs(
                    request.audio, self._preprocessor("feature_extractor", transformers.SequenceFeatureExtractor)
                )
            )
        if request.image:
            return dict(
                media.image_inputs(
                    request.image, self._preprocessor("image_processor", transformers.ImageProcessingMixin)
                )
            )
        return self._tokenized(request)

    def _preprocessor(self, name: str, kind: type) -> Any:
        if (found := member_of(self._processor, name, kind)) is None:
            raise ModelFileError(f"no {name.replace('_', ' ')} was saved beside the model")
        return found

    def _tokenized(self, request: Request) -> Tensors:
        texts = list(request.prompts)
        if request.chat:
            templated = self.tokenizer if self.tokenizer.chat_template else self._processor
            if not getattr(templated, "chat_template", None):
                raise InvalidInputError("this model has no chat template; leave out --chat")
            chats = [[{"role": "user", "content": text}] for text in texts]
            texts = templated.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
        with quiet_transformers():
            rows = [torch.tensor(ids) for ids in self.tokenizer(texts, add_special_tokens=not request.chat).input_ids]
        if not all(map(len, rows)):
            raise InvalidInputError("a prompt is empty")
        side, pad = "right" if self.generator.encoder else "left", torch.nn.utils.rnn.pad_sequence
        mask = pad(list(map(torch.ones_like, rows)), batch_first=True, padding_side=side)
        ids = torch.full_like(mask, self.tokenizer.pad_token_id or 0)
        if side == "left" and self._rules.repetition_penalty:  # padding must not count as a token already used
            ids[:] = torch.stack([row[:1] for row in rows])
        return {"input_ids": ids.masked_scatter(mask.bool(), torch.cat(rows)), "attention_mask": mask}

    def _decoder_prompt(self, context: Tensors, language: str | None) -> torch.Tensor:
        """The start token; for a speech model that has such tokens, also the language and what to do."""
        rules = self._rules
        start = rules.bos_token_id if rules.decoder_start_token_id is None else rules.decoder_start_token_id
        if start is None:
            raise ModelFileError("generation_config.json names no decoder_start_token_id")
        prompt = torch.full((len(context["encoder_hidden_states"]), 1), start)
        if getattr(rules, "lang_to_id", None):
            prompt = torch.cat([prompt, self._language_tokens(prompt, context, language)[:, None]], 1)
        orders = getattr(rules, "task_to_id", {}).get("transcribe"), getattr(rules, "no_timestamps_token_id", None)
        tail = torch.tensor([token for token in orders if token is not None], dtype=torch.long)
        return torch.cat([prompt, tail.expand(len(prompt), -1)], 1)

    def _language_tokens(self, prompt: torch.Tensor, context: Tensors, language: str | None) -> torch.Tensor:
        known = {name.strip("<|>"): token for name, token in self._rules.lang_to_id.items()}
        if language and language not in known:
            raise InvalidInputError(f"the model has no language {language!r}; it has {listed(known, 120)}")
        if language:
            return torch.full((len(prompt),), known[language])
        ids = torch.tensor(list(known.values()))
        return next(
            self.generator.tokens(prompt, 1, context=context, choose=lambda _, logits: ids[logits[:, ids].argmax(-1)])
        )

    def _room_for(self, count: int, prompt_length: int) -> int:
        config: Any = self._config.get_text_config(decoder=True)
        limit = setting(config, "max_target_positions", "max_position_embeddings")
        if limit is None or not 0 < limit < prompt_length + count:
            return count
        if prompt_length >= limit:
            raise InvalidInputError(f"the prompt has {prompt_length} tokens, and the model has {limit} positions")
        warnings.warn(
            f"the model has {limit} positions, so at most {limit - prompt_length} tokens follow", stacklevel=2
        )
        return limit - prompt_length
