"""Ending a row at a stop string."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import transformers


class StopStrings(transformers.StoppingCriteria):
    """It decodes the last few tokens. That of transformers first builds a table of the whole vocabulary, which takes
    seconds and fails for some tokenizers."""

    def __init__(self, tokenizer: transformers.PreTrainedTokenizerBase, stops: Sequence[str]) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        self._window = max(len(stop.encode()) for stop in stops) + 1  # a token holds a byte at least
        self._prompt_length: int | None = None

    def __call__(self, input_ids: torch.Tensor, scores: object, **_: object) -> torch.Tensor:
        if self._prompt_length is None:
            self._prompt_length = input_ids.shape[1] - 1
        recent = input_ids[:, self._prompt_length :][:, -self._window :]
        texts = self._tokenizer.batch_decode(recent, clean_up_tokenization_spaces=False)
        return torch.tensor([any(stop in text for stop in self._stops) for text in texts])
