"""Passing on one row's text as its tokens arrive."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch


class TextStream:
    """A streamer for `generate`. Unlike that of transformers, it holds nothing back until a word ends."""

    def __init__(self, text_of: Callable[[Sequence[int]], str], on_text: Callable[[str], object]) -> None:
        self._text_of, self._on_text = text_of, on_text
        self._tokens: list[int] = []
        self._shown = 0

    def put(self, tokens: torch.Tensor) -> None:
        if tokens.ndim == 1:  # the prompt comes first, with an axis more
            self._tokens += tokens.tolist()
            self.finish(self._text_of(self._tokens).rstrip("\N{REPLACEMENT CHARACTER}"))  # a character may span tokens

    def end(self) -> None:
        """The caller has the last word, in `finish`."""

    def finish(self, text: str) -> None:
        if piece := text[self._shown :]:
            self._shown = len(text)
            self._on_text(piece)
