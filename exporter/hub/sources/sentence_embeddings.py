"""A checkpoint of sentence-transformers: the modules that follow its transformer, and the files that describe them."""

from __future__ import annotations

import dataclasses
import importlib.util
import json
import warnings
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

import torch

from exporter.hub.parts import Part
from exporter.hub.sources.checkpoints import Checkpoint, CopiedFiles, loading_errors

_MODULES, _SETTINGS, _TRANSFORMER = "modules.json", "config_sentence_transformers.json", "sentence_bert_config.json"
_OUTPUT = "sentence_embedding"


class SentenceEmbedder(torch.nn.Module):
    """The transformer's own outputs, and then the embedding that `SentenceTransformer.encode` returns."""

    def __init__(self, model: torch.nn.Module, modules: Sequence[torch.nn.Module], size: int | None) -> None:
        super().__init__()
        self.model = model
        self.head = torch.nn.Sequential(*modules)
        self.size = size
        self.train(False)

    def forward(self, **inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        outputs = self.model(**inputs)
        features = self.head({**inputs, "token_embeddings": outputs["last_hidden_state"]})
        return {**outputs, _OUTPUT: features[_OUTPUT][..., : self.size]}


def is_embedder(checkpoint: Checkpoint) -> bool:
    kind = checkpoint.read(_SETTINGS).get("model_type", "SentenceTransformer")
    return checkpoint.has(_MODULES) and kind == "SentenceTransformer"


def text_settings(checkpoint: Checkpoint) -> tuple[int | None, bool]:
    """The length at which it cuts a text, and whether it lowers the case first."""
    settings = checkpoint.read(_TRANSFORMER)
    return settings.get("max_seq_length"), bool(settings.get("do_lower_case"))


def module_files(checkpoint: Checkpoint) -> CopiedFiles:
    patterns = [f"{path}/*" for _, path in _later_modules(checkpoint) if path]
    if patterns:
        checkpoint.fetch(patterns)
    return CopiedFiles(checkpoint.folder, [_MODULES, _SETTINGS, "sentence_*_config.json", *patterns])


def with_sentence_embedding(part: Part, checkpoint: Checkpoint, trust_remote_code: bool) -> Part:
    """The library's own modules compute it, so every option of theirs is kept."""
    listed = _later_modules(checkpoint)
    foreign = [kind for kind, _ in listed if not kind.startswith("sentence_transformers.")]
    if not importlib.util.find_spec("sentence_transformers"):
        return _without(part, "that needs sentence-transformers, which is in the hub extra")
    if foreign and not trust_remote_code:
        return _without(part, f"its module {foreign[0]} is code of its own; read it, then pass --trust-remote-code")
    with loading_errors(checkpoint.name), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # checkpoints name the modules by their first import paths
        modules = [
            _class_named(kind).load(str(checkpoint.folder), subfolder=path).to(part.model.dtype)
            for kind, path in listed
        ]
    embedder = SentenceEmbedder(part.model, modules, checkpoint.read(_SETTINGS).get("truncate_dim"))
    try:
        with torch.no_grad():
            embedder(**part.kwargs)
    except KeyError as error:
        return _without(part, f"its modules need {error}, which the transformer's graph does not have")
    if any(getattr(module, "include_prompt", True) is False for module in modules):
        warnings.warn(f"{_OUTPUT} pools over all tokens, and this model leaves out those of a prompt", stacklevel=2)
    return dataclasses.replace(part, model=embedder)


def _class_named(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def _without(part: Part, cause: str) -> Part:
    warnings.warn(f"the graph has no output {_OUTPUT}: {cause}", stacklevel=3)
    return part


def _later_modules(checkpoint: Checkpoint) -> list[tuple[str, str]]:
    """The class and the folder of each module after the first."""
    if not checkpoint.has(_MODULES):
        return []
    with loading_errors(checkpoint.folder / _MODULES):
        modules = [
            (entry["type"], entry["path"]) for entry in json.loads((checkpoint.folder / _MODULES).read_bytes())[1:]
        ]
        for path in (PurePosixPath(path) for _, path in modules):
            if path.is_absolute() or ".." in path.parts:
                raise ValueError(f"the module in {str(path)!r} is outside the checkpoint")
    return modules
