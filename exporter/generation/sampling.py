"""Choosing the next token, under the rules in a model's generation config."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
import transformers

from exporter.generation.decoding import Choose


@dataclasses.dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 takes the most likely token
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None


def end_tokens_of(config: Any) -> list[int]:
    ends = config.eos_token_id
    return [ends] if isinstance(ends, int) else list(ends or ())


def chooser(config: Any, sampling: Sampling, prompt_length: int, max_new_tokens: int) -> Choose:
    rules = _rules_of(config, prompt_length, max_new_tokens)
    if not sampling.temperature:
        return lambda tokens, logits: rules(tokens, logits).argmax(-1)
    rules.append(transformers.TemperatureLogitsWarper(float(sampling.temperature)))
    if sampling.top_k:
        rules.append(transformers.TopKLogitsWarper(sampling.top_k))
    if sampling.top_p:
        rules.append(transformers.TopPLogitsWarper(sampling.top_p))
    dice = torch.Generator()
    dice.manual_seed(dice.seed() if sampling.seed is None else sampling.seed)
    return lambda tokens, logits: torch.multinomial(rules(tokens, logits).softmax(-1), 1, generator=dice)[:, 0]


def _rules_of(config: Any, prompt_length: int, max_new_tokens: int) -> Any:
    """In the order in which transformers applies them."""
    ends = end_tokens_of(config)
    first_free = prompt_length + (prompt_length == 1 and config.forced_bos_token_id is not None)
    makers = {
        "sequence_bias": transformers.SequenceBiasLogitsProcessor,
        "repetition_penalty": lambda penalty: transformers.RepetitionPenaltyLogitsProcessor(float(penalty)),
        "no_repeat_ngram_size": lambda size: size and transformers.NoRepeatNGramLogitsProcessor(size),
        "bad_words_ids": lambda words: words and transformers.NoBadWordsLogitsProcessor(words, ends),
        "min_length": lambda length: ends and transformers.MinLengthLogitsProcessor(length, ends),
        "min_new_tokens": lambda count: ends and transformers.MinLengthLogitsProcessor(prompt_length + count, ends),
        "forced_bos_token_id": transformers.ForcedBOSTokenLogitsProcessor,
        "forced_eos_token_id": lambda end: transformers.ForcedEOSTokenLogitsProcessor(
            prompt_length + max_new_tokens, end
        ),
        "suppress_tokens": transformers.SuppressTokensLogitsProcessor,
        "begin_suppress_tokens": lambda tokens: transformers.SuppressTokensAtBeginLogitsProcessor(tokens, first_free),
    }
    rules = (make(value) for name, make in makers.items() if (value := getattr(config, name, None)) is not None)
    return transformers.LogitsProcessorList(filter(None, rules))
