"""`genai_config.json`, by which onnxruntime-genai loads a decoder."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path

import onnx_ir as ir
from transformers import GenerationConfig, PreTrainedConfig

from exporter.hub.graphs.layouts import cache_restart_length, setting
from exporter.interface.caches import PAST, PRESENT
from exporter.runtime.shared_cache import caches_updated_in_place
from exporter.targets.table import target_named

_TOKEN_INPUTS = ("input_ids", "attention_mask", "position_ids")
_SEARCH = ("repetition_penalty", "no_repeat_ngram_size", "length_penalty", "temperature", "top_k", "top_p", "do_sample")
_UNLIMITED = 4096  # for a model with no table of positions; it only bounds the length that a user may ask for


@dataclasses.dataclass(frozen=True)
class GenaiConfig:
    model: ir.Model
    config: PreTrainedConfig
    generation: GenerationConfig
    target: str

    def save_pretrained(self, folder: Path) -> None:
        """Writes nothing for a graph that onnxruntime-genai cannot feed, so that it refuses the folder."""
        if shape := _uniform_cache(self.model.graph):
            fields = {"model": self._model(*shape), "search": self._search()}
            (folder / "genai_config.json").write_text(json.dumps(fields, indent=2) + "\n")

    def _model(self, layers: int, heads: int, head_size: int) -> dict[str, object]:
        text, graph = self.config.get_text_config(decoder=True), self.model.graph
        vocabulary = _sizes(graph.outputs[0])[-1] or text.vocab_size
        ends = self.generation.eos_token_id
        ends = [ends] if isinstance(ends, int) else ends or [vocabulary - 1]
        inputs = {value.name: value.name for value in graph.inputs if value.name in _TOKEN_INPUTS}
        return {
            "type": "decoder",  # its named types would each bring their own handling of positions and of the cache
            "vocab_size": vocabulary,
            "context_length": self._context_length(),
            "bos_token_id": self.generation.bos_token_id or 0,
            "eos_token_id": ends,
            "pad_token_id": ends[0] if self.generation.pad_token_id is None else self.generation.pad_token_id,
            "decoder": {
                "filename": "model.onnx",
                "session_options": {
                    "provider_options": [{"cuda": {}}] if target_named(self.target).may_need_gpu else []
                },
                "hidden_size": setting(text, "hidden_size") or heads * head_size,
                "num_hidden_layers": layers,
                "num_attention_heads": setting(text, "num_attention_heads") or heads,
                "num_key_value_heads": heads,
                "head_size": head_size,
                "inputs": inputs | {"past_key_names": f"{PAST}%d.key", "past_value_names": f"{PAST}%d.value"},
                "outputs": {
                    "logits": "logits",
                    "present_key_names": f"{PRESENT}%d.key",
                    "present_value_names": f"{PRESENT}%d.value",
                },
            },
        }

    def _search(self) -> dict[str, object]:
        own = {name: value for name in _SEARCH if (value := getattr(self.generation, name, None)) is not None}
        return own | {"max_length": self._context_length(), "past_present_share_buffer": shares_cache(self.model)}

    def _context_length(self) -> int:
        if restart := cache_restart_length(self.config):  # onnxruntime-genai would go on with a stale cache
            return min(restart, int(self.model.metadata_props.get("onnx_ops.context_length", restart)))
        if limit := self.model.metadata_props.get("onnx_ops.context_length"):
            return int(limit)
        positions = setting(self.config.get_text_config(decoder=True), "max_position_embeddings")
        return positions if positions and positions > 0 else _UNLIMITED


def shares_cache(model: ir.Model) -> bool:
    """Whether the graph finds each row's end by summing the mask, as a shared buffer needs. One that also reads the
    mask as a bias, or reads its length, takes rows that are padded on the left."""
    past = {value.name for value in model.graph.inputs if str(value.name).startswith(PAST)}
    attentions = [node for node in model.graph if node.op_type == "GroupQueryAttention"]
    has_bias = any(len(node.inputs) > 10 and node.inputs[10] is not None for node in attentions)
    return bool(past) and caches_updated_in_place(model).keys() == past and not has_bias


def _uniform_cache(graph: ir.Graph) -> tuple[int, int, int] | None:
    """Layers, heads and head size, if the inputs are only tokens and a key and a value of one shape for each layer."""
    cache = [value for value in graph.inputs if value.name not in _TOKEN_INPUTS and not value.is_initializer()]
    layers = len(cache) // 2
    names = [f"{PAST}{layer}.{kind}" for layer in range(layers) for kind in ("key", "value")]
    shapes = {_sizes(value) for value in cache}
    if [value.name for value in cache] != names or len(shapes) != 1:
        return None
    match shapes.pop():
        case (None, int(heads), None, int(head_size)):
            return layers, heads, head_size
    return None


def _sizes(value: ir.Value) -> tuple[int | None, ...]:
    return tuple(size if isinstance(size, int) else None for size in value.shape or ())
