"""Tiny decoders of transformers, and their export as one step with a cache."""

import torch
import transformers

import exporter
from exporter.hub.graphs.transformers_graphs import parts_of

VOCABULARY = 96
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 64,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def decoder(kind, dtype=torch.float32, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **_SIZES | settings)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def export_step(model, path=None, **options):
    (part,) = parts_of(model)
    return exporter.export(part.model, part.args, path, kwargs=part.kwargs, **part.options, **options)
