"""From prompts, chats and pictures to a batch of tokens."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jinja2
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from exporter.errors import InvalidInputError
from exporter.generation.decoding import Generator, Tensors
from exporter.generation.media import read_image
from exporter.generation.request import Message, Request
from exporter.hub.graphs.layouts import Processor


@dataclasses.dataclass(frozen=True)
class PromptEncoder:
    graphs: Generator
    processor: Processor
    tokenizer: transformers.PreTrainedTokenizerBase
    penalizes_repeats: bool

    def batch_for(self, request: Request) -> Tensors:
        prompts: Sequence[str | None] = request.prompts or [None]  # a chat may be complete without one
        if request.image:
            return self._batch_with_images(request, prompts)
        texts = [self._chat_text(request, prompt, 0) for prompt in prompts] if request.is_chat else list(prompts)
        return self._padded(self.tokenizer(texts, add_special_tokens=not request.is_chat).input_ids)

    def _batch_with_images(self, request: Request, prompts: Sequence[str | None]) -> Tensors:
        """As many pictures as prompts go one to each. Otherwise every prompt gets them all."""
        pictures, mark = [read_image(path) for path in request.image], str(self.processor.image_token)
        seen = [
            self.graphs.see(self.processor(text=[mark], images=[[picture]], return_tensors="pt"))
            for picture in pictures
        ]
        rows, features = [], []
        for index, prompt in enumerate(prompts):
            own = slice(index, index + 1) if len(pictures) == len(prompts) else slice(None)
            text = self._text_with_marks(request, prompt, mark, len(pictures[own]))
            has_start = bool(self.tokenizer.bos_token) and text.startswith(self.tokenizer.bos_token)
            inputs = self.processor(text=[text], images=[pictures[own]], add_special_tokens=not has_start)
            rows.append(list(inputs["input_ids"][0]))
            features.append(torch.cat(seen[own]))
        mask = pad_sequence([torch.ones(len(feature), dtype=torch.bool) for feature in features], batch_first=True)
        return self._padded(rows) | {"image_features": pad_sequence(features, batch_first=True), "image_mask": mask}

    def _text_with_marks(self, request: Request, prompt: str | None, mark: str, count: int) -> str:
        """A prompt that places the pictures itself is taken as it is. Any other is a user's message, if possible."""
        is_placed = mark in (prompt or "")
        if request.is_chat or (self._templated() is not None and not is_placed):
            text = self._chat_text(request, prompt, 0 if is_placed or _has_images(request.messages or ()) else count)
        else:
            text = f"{'' if is_placed else mark * count}{prompt}"
        if text.count(mark) != count:
            raise InvalidInputError(f"the prompt has {text.count(mark)} places for a picture, and {count} are given")
        return text

    def _chat_text(self, request: Request, prompt: str | None, image_count: int) -> str:
        if (templated := self._templated()) is None:
            raise InvalidInputError("this model has no chat template; leave out --chat, --system and --messages")
        chat: list[dict[str, Any]] = [dict(message) for message in request.messages or ()]
        if request.system is not None:
            if chat and chat[0]["role"] == "system":
                raise InvalidInputError("the messages begin with a system message already; leave out --system")
            chat.insert(0, {"role": "system", "content": request.system})
        if prompt is not None:
            chat.append({"role": "user", "content": prompt})
        if templated is not self.tokenizer:  # a processor's template takes the content in parts
            for message in (message for message in chat if isinstance(message.get("content"), str)):
                message["content"] = [{"type": "text", "text": message["content"]}]
        if image_count:
            asking = next((message for message in reversed(chat) if message["role"] == "user"), chat[-1])
            content, is_text = asking["content"], templated is self.tokenizer
            marks = str(self.processor.image_token) * image_count if is_text else [{"type": "image"}] * image_count
            asking["content"] = marks + content
        continues = chat[-1]["role"] == "assistant"
        try:
            return templated.apply_chat_template(
                chat, add_generation_prompt=not continues, continue_final_message=continues, tokenize=False
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise InvalidInputError(f"the model's chat template refuses these messages: {error}") from error

    def _templated(self) -> Processor | None:
        owners = (self.processor, self.tokenizer) if self.graphs.takes_images else (self.tokenizer, self.processor)
        return next((owner for owner in owners if getattr(owner, "chat_template", None)), None)

    def _padded(self, token_lists: Sequence[Sequence[int]]) -> Tensors:
        rows = [torch.tensor(tokens, dtype=torch.long) for tokens in token_lists]
        if not all(map(len, rows)):
            raise InvalidInputError("a prompt is empty")
        side = "right" if self.graphs.encoder else "left"
        mask = pad_sequence(list(map(torch.ones_like, rows)), batch_first=True, padding_side=side)
        ids = torch.full_like(mask, self.tokenizer.pad_token_id or 0)
        if side == "left" and self.penalizes_repeats:  # padding must not count as a token already used
            image = getattr(self.processor, "image_token_id", None)
            ids[:] = torch.tensor([[next((token for token in row if token != image), 0)] for row in token_lists])
        return {"input_ids": ids.masked_scatter(mask.bool(), torch.cat(rows)), "attention_mask": mask}


def _has_images(messages: Sequence[Message]) -> bool:
    contents = (content for message in messages if isinstance(content := message.get("content"), list))
    return any(isinstance(part, dict) and part.get("type") == "image" for content in contents for part in content)
