"""The generation config of one request: the checkpoint's rules, under the user's choice of search."""

from __future__ import annotations

import copy
import warnings

from transformers import GenerationConfig

from exporter.generation.request import Request

# What applies only with --checkpoint-sampling, each with the value that turns it off.
_SEARCH = {
    "do_sample": False,
    "num_beams": 1,
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "typical_p": 1.0,
    "min_p": None,
    "top_h": None,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
}
# What needs more of a model than its logits, or changes the form of the result.
_DROPPED = (
    *("cache_implementation", "cache_config", "compile_config", "prefill_chunk_size", "max_length", "max_time"),
    *("output_attentions", "output_hidden_states", "return_dict_in_generate", "num_return_sequences"),
    *("penalty_alpha", "dola_layers", "num_beam_groups", "prompt_lookup_num_tokens", "token_healing", "stop_strings"),
)


def settings_for(request: Request, checkpoint: GenerationConfig) -> GenerationConfig:
    chosen = {name: value for name in _SEARCH if (value := getattr(request, name, None)) is not None}
    if request.temperature == 0:
        chosen |= {"do_sample": False, "temperature": 1.0}
    elif chosen.keys() - {"num_beams"}:
        chosen |= {"do_sample": True} | ({"temperature": float(request.temperature)} if request.temperature else {})
    if not request.checkpoint_sampling:
        _warn_of_ignored(checkpoint, chosen)
        chosen = _SEARCH | chosen
    settings = copy.deepcopy(checkpoint)
    ends = end_tokens_of(checkpoint)
    padding = {"pad_token_id": ends[0]} if ends else {}  # so that a row which has stopped reads as ended
    for name, value in (dict.fromkeys(_DROPPED) | chosen | padding).items():
        setattr(settings, name, value)
    return settings


def end_tokens_of(config: GenerationConfig) -> list[int]:
    ends = config.eos_token_id
    return [ends] if isinstance(ends, int) else list(ends or ())


def _warn_of_ignored(checkpoint: GenerationConfig, chosen: dict[str, object]) -> None:
    names = _SEARCH if checkpoint.do_sample else ["num_beams"]
    own = {name: value for name in names if (value := getattr(checkpoint, name, None)) not in (None, _SEARCH[name])}
    if chosen.get("do_sample") is False:  # the user asked for no sampling
        own = {name: value for name, value in own.items() if name == "num_beams"}
    if ignored := [f"{name}={value}" for name, value in own.items() if name not in chosen]:
        message = f"the checkpoint's own settings are ignored ({', '.join(ignored)}); --checkpoint-sampling uses them"
        warnings.warn(message, stacklevel=4)
