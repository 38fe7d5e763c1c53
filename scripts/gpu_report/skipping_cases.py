"""Files that skip work: pruned to one token, with some outputs left out, and an encoder's serving form."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch
import transformers

import exporter
from exporter.runtime.live_placement import live_placement
from scripts.gpu_report.case import Case, Figures, require, validated

_CONFIG = {"vocab_size": 999, "hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
_AXES = [{0: "batch", 1: "length"}] * 2


def cases() -> Iterator[Case]:
    for dtype in (torch.float32, torch.float16):
        yield Case("skipping", f"the class token, {dtype}", functools.partial(_class_token, dtype))
        yield Case("skipping", f"the last token, {dtype}", functools.partial(_last_token, dtype))
    yield Case("skipping", "an encoder's serving form", _serving)


def _texts(device: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Rows padded on the right, on the left and not at all."""
    mask = torch.ones(3, 24, dtype=torch.int64, device=device)
    mask[0, 5:] = mask[1, :17] = 0
    return torch.randint(3, 999, mask.shape, device=device), mask


def _bert(device: str, dtype: torch.dtype) -> torch.nn.Module:
    model: torch.nn.Module = transformers.AutoModel.from_config(transformers.AutoConfig.for_model("bert", **_CONFIG))
    return model.to(device, dtype).eval()


def _without_copies(exported: exporter.ExportedModel, provider: str) -> Figures:
    copies = live_placement(exported.model, provider).copies
    require(not copies, f"{copies} copies between the host and the device")
    return validated(exported, provider)


def _class_token(dtype: torch.dtype, provider: str) -> Figures:
    model, texts = _bert(provider, dtype), _texts(provider)
    exported = exporter.export(model, texts, dynamic_shapes=_AXES, target=provider, outputs=["pooler_output"])
    return _without_copies(exported, provider)


def _last_token(dtype: torch.dtype, provider: str) -> Figures:
    config = transformers.AutoConfig.for_model("llama", **_CONFIG, intermediate_size=512, num_key_value_heads=2)
    model = transformers.AutoModelForCausalLM.from_config(config).to(provider, dtype).eval()

    def next_logits(ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = model(ids, mask, use_cache=False).logits
        return logits[:, -1]

    return _without_copies(
        exporter.export(next_logits, _texts(provider), dynamic_shapes=_AXES, target=provider), provider
    )


def _serving(provider: str) -> Figures:
    model, texts = _bert(provider, torch.float32), _texts(provider)
    return _without_copies(exporter.export(model, texts, dynamic_shapes=_AXES, target=provider, serving=True), provider)
