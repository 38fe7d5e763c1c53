"""The zoo: well-known models, each with its real weights or as a tiny configuration that needs no download.

    example = zoo.load("bert", tiny=True)
    exporter.export(example.model, kwargs=example.kwargs, dynamic_shapes=example.dynamic_shapes)

`torch.onnx.export` takes the same arguments.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
import transformers


@dataclasses.dataclass(frozen=True)
class Entry:
    repository: str
    architecture: str
    tiny: dict[str, Any]  # arguments of the configuration class
    full: dict[str, Any] = dataclasses.field(default_factory=dict)  # those that give it its real size


@dataclasses.dataclass(frozen=True)
class Example:
    model: torch.nn.Module
    kwargs: dict[str, torch.Tensor]
    dynamic_shapes: dict[str, dict[int, str]]


_LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
_TEXT = {**_LAYERS, "vocab_size": 128, "bos_token_id": 1, "eos_token_id": 2}

ZOO = {
    "minilm": Entry(
        "sentence-transformers/all-MiniLM-L6-v2",
        "BertModel",
        _TEXT,
        {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536},
    ),
    "bert": Entry("google-bert/bert-base-uncased", "BertForMaskedLM", _TEXT),
    "gpt2": Entry("openai-community/gpt2", "GPT2LMHeadModel", _TEXT),
    "smollm2": Entry(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "LlamaForCausalLM",
        {**_TEXT, "num_key_value_heads": 2, "tie_word_embeddings": True},
        {
            "vocab_size": 49152,
            "hidden_size": 576,
            "num_hidden_layers": 30,
            "num_attention_heads": 9,
            "num_key_value_heads": 3,
            "intermediate_size": 1536,
            "tie_word_embeddings": True,
        },
    ),
    "resnet50": Entry(
        "microsoft/resnet-50",
        "ResNetForImageClassification",
        {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [2, 1], "image_size": 32, "num_labels": 10},
        {"num_labels": 1000},
    ),
    "vit": Entry(
        "google/vit-base-patch16-224",
        "ViTForImageClassification",
        {**_LAYERS, "image_size": 32, "patch_size": 8, "num_labels": 10},
        {"num_labels": 1000},
    ),
}


def load(
    name: str,
    *,
    tiny: bool = False,
    pretrained: bool = True,
    dtype: torch.dtype = torch.float32,
    batch: int = 2,
    length: int = 16,
    **config: Any,
) -> Example:
    """A model in eval mode, with inputs. `config` overrides fields of its configuration, as in `num_hidden_layers=60`.

    A tiny model has random weights, and so has one of full size that is not `pretrained`.
    Language models come without a cache. The result is the same on every call, and the random state is left alone.
    """
    entry = ZOO[name]
    architecture = getattr(transformers, entry.architecture)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        if tiny or not pretrained:
            sizes = entry.tiny if tiny else entry.full
            model = architecture(architecture.config_class(**sizes | config)).to(dtype).eval()
            randomize_constants(model)
        else:
            model = architecture.from_pretrained(entry.repository, dtype=dtype, **config)
    model.config.use_cache = False
    kwargs = inputs_for(model, batch, length)
    axes = {0: "batch_size", 1: "sequence_length"} if "input_ids" in kwargs else {0: "batch_size"}
    return Example(model, kwargs, {key: dict(axes) for key in kwargs})


def inputs_for(model: Any, batch: int, length: int = 16) -> dict[str, torch.Tensor]:
    """Seeded inputs of any size for a model of the zoo. Every row of text but the first is padded."""
    generator = torch.Generator().manual_seed(0)
    if model.main_input_name == "pixel_values":
        size = getattr(model.config, "image_size", 224)
        return {"pixel_values": torch.randn(batch, 3, size, size, generator=generator).to(model.dtype)}
    lengths = length - torch.arange(batch) * length // (batch + 1)
    return {
        "input_ids": torch.randint(3, model.config.vocab_size, (batch, length), generator=generator),
        "attention_mask": (torch.arange(length) < lengths[:, None]).long(),
    }


@torch.no_grad()
def randomize_constants(model: torch.nn.Module) -> None:
    """Fresh biases, scales and statistics are all 0 or all 1, which would hide an export that drops one."""
    statistics = [buffer for name, buffer in model.named_buffers() if name.endswith(("running_mean", "running_var"))]
    for tensor in (*model.parameters(), *statistics):
        if tensor.is_floating_point() and tensor.numel() and tensor.min() == tensor.max():
            tensor.add_(0.2 * torch.rand_like(tensor))
