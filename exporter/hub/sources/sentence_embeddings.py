"""A checkpoint of sentence-transformers: the modules that follow its transformer, and the files that describe them."""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
import json
import operator
import tempfile
import warnings
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

import torch
import transformers

from exporter.hub.folder.tokenizer_files import ProcessorFiles
from exporter.hub.graphs.cached_graphs import are_same_logits
from exporter.hub.parts import Part
from exporter.hub.sources.checkpoints import Checkpoint, CopiedFiles, first_line, loading_errors
from exporter.isolation.imports import importing

if TYPE_CHECKING:
    from sentence_transformers import SentenceTransformer

_MODULES, _SETTINGS, _TRANSFORMER = "modules.json", "config_sentence_transformers.json", "sentence_bert_config.json"
_OUTPUT, _PROMPT_LENGTH = "sentence_embedding", "prompt_length"
_LONGEST_TRIED = 1 << 18  # tokens; a tokenizer without a limit gives a far larger one


class SentenceEmbedder(torch.nn.Module):
    """The transformer's own outputs, and then the embedding that `SentenceTransformer.encode` returns."""

    def __init__(self, model: transformers.PreTrainedModel, original: SentenceTransformer) -> None:
        super().__init__()
        first, *later = original
        settings = vars(first)  # to a type checker, any attribute of a module is a tensor
        self.model = model
        self.head = torch.nn.Sequential(*later)
        self.size = original.truncate_dim
        keys = settings["modality_config"]["text"]["method_output_name"]
        self.keys = [keys] if isinstance(keys, str) else list(keys or ())  # lead to what the modules read
        self.feature = settings["module_output_name"]
        self.train(False)

    def forward(self, prompt_length: torch.Tensor | None = None, **inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        extra = {"output_hidden_states": True} if "hidden_states" in self.keys else {}
        outputs = self.model(**inputs, **extra)
        features = {**inputs, self.feature: functools.reduce(operator.getitem, self.keys, outputs)}
        if self.model.config.output_hidden_states:
            features["all_layer_embeddings"] = outputs["hidden_states"]
        else:
            outputs = {name: output for name, output in outputs.items() if name != "hidden_states"}
        if prompt_length is not None:  # the library would read it as a Python number
            mask = inputs["attention_mask"]
            features["attention_mask"] = mask * (mask.cumsum(1) > prompt_length)
        return {**outputs, _OUTPUT: self.head(features)[_OUTPUT][..., : self.size]}


def is_embedder(checkpoint: Checkpoint) -> bool:
    kind = checkpoint.read(_SETTINGS).get("model_type", "SentenceTransformer")
    return checkpoint.has(_MODULES) and kind == "SentenceTransformer"


def with_text_settings(files: ProcessorFiles, checkpoint: Checkpoint) -> ProcessorFiles:
    """The length at which it cuts a text, and whether it lowers the case first."""
    settings = checkpoint.read(_TRANSFORMER)
    processing = settings.get("processing_kwargs") or {}
    lengths = [processing.get(kind, {}).get("max_length") for kind in ("text", "common")]
    length = next(filter(None, [*lengths, settings.get("max_seq_length")]), None)
    return dataclasses.replace(files, max_length=length, lowercase=bool(settings.get("do_lower_case")))


def module_files(checkpoint: Checkpoint) -> CopiedFiles:
    patterns = [f"{path}/*" for _, path in _modules(checkpoint)[1:] if path]
    if patterns:
        checkpoint.fetch(patterns)
    return CopiedFiles(checkpoint.folder, [_MODULES, _SETTINGS, "sentence_*_config.json", *patterns])


def with_sentence_embedding(
    part: Part, files: ProcessorFiles | None, checkpoint: Checkpoint, trust_remote_code: bool, *, is_adapted: bool
) -> tuple[Part, ProcessorFiles | None]:
    """The library's own modules compute it. Validation sees only our module, so that is compared here with `encode`."""
    foreign = [kind for kind, _ in _modules(checkpoint) if not kind.startswith("sentence_transformers.")]
    if not importlib.util.find_spec("sentence_transformers"):
        return _without(part, "that needs sentence-transformers, which is in the hub extra"), files
    if foreign and not trust_remote_code:
        cause = f"its module {foreign[0]} is code of its own; read it, then pass --trust-remote-code"
        return _without(part, cause), files
    if files is None or "input_ids" not in part.kwargs:
        return _without(part, "it takes no text, so it cannot be compared with `encode`"), files
    original = _load(checkpoint, part.model, trust_remote_code, is_adapted=is_adapted)
    if files.max_length is None and (original.max_seq_length or _LONGEST_TRIED) < _LONGEST_TRIED:
        files = dataclasses.replace(files, max_length=original.max_seq_length)
    prompt = original.prompts.get(original.default_prompt_name or "") or ""
    try:
        embedding = _embedding_part(part, original, prompt)
        _compare_with_encode(embedding, files, original, prompt, trust_remote_code)
    except Exception as error:  # a module that reads what the graph does not have fails in any way
        return _without(part, first_line(error)), files
    if prompt:
        warnings.warn(f"`encode` puts the prompt {prompt!r} before each text; do that for this graph too", stacklevel=2)
    return embedding, files


def _load(
    checkpoint: Checkpoint, model: transformers.PreTrainedModel, trust_remote_code: bool, *, is_adapted: bool
) -> SentenceTransformer:
    with importing():
        from sentence_transformers import SentenceTransformer

    with loading_errors(checkpoint.name), warnings.catch_warnings(action="ignore"):
        original = SentenceTransformer(
            str(checkpoint.folder),
            device="cpu",
            trust_remote_code=trust_remote_code,
            model_kwargs={"dtype": model.dtype},
        )
    if is_adapted:  # the modules are its base's
        original[0].model = model
    return original


def _embedding_part(part: Part, original: SentenceTransformer, prompt: str) -> Part:
    embedding = dataclasses.replace(part, model=SentenceEmbedder(part.model, original))
    if all(getattr(module, "include_prompt", True) for module in original):
        return embedding
    example = part.kwargs | {_PROMPT_LENGTH: torch.tensor([1])}
    return dataclasses.replace(embedding, kwargs=example, optional=_prompt_length(original, prompt))


def _prompt_length(original: SentenceTransformer, prompt: str) -> dict[str, torch.Tensor]:
    return {_PROMPT_LENGTH: torch.tensor([original.preprocess(["text"], prompt=prompt).get(_PROMPT_LENGTH, 0)])}


@torch.no_grad()
def _compare_with_encode(
    part: Part, files: ProcessorFiles, original: SentenceTransformer, prompt: str, trust_remote_code: bool
) -> None:
    """As a user of the folder would go about it, with the tokenizer that is saved there."""
    with tempfile.TemporaryDirectory(prefix="onnx-ops-") as folder:
        part.model.model.config.save_pretrained(folder)
        files.save_pretrained(Path(folder))
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    words = tokenizer.decode(part.kwargs["input_ids"].flatten()[:12], skip_special_tokens=True)
    for before, text in ((prompt, f"{words} {words.upper()}"), ("a prompt: ", f"{words}, as people write it. ")):
        tokens = tokenizer([before + text], truncation=True, return_tensors="pt")
        inputs = {name: tokens[name] for name in part.kwargs if name in tokens}
        got = part.model(**inputs, **(_prompt_length(original, before) if part.optional else {}))[_OUTPUT]
        expected = original.encode([text], prompt=before, convert_to_tensor=True)
        if not are_same_logits(got, expected, part.model.model.dtype):
            raise ValueError("from the tokenizer's own tokens, it would not be what `encode` returns")
    overlong = "a " * min(files.max_length or 0, _LONGEST_TRIED) + words
    own = original.preprocess([overlong])["input_ids"]
    if files.max_length and own[0].tolist() != tokenizer(overlong, truncation=True)["input_ids"]:
        raise ValueError("`encode` cuts long texts otherwise than the tokenizer can")


def _without(part: Part, cause: str) -> Part:
    warnings.warn(f"the graph has no output {_OUTPUT}: {cause}", stacklevel=3)
    return part


def _modules(checkpoint: Checkpoint) -> list[tuple[str, str]]:
    """The class and the folder of each."""
    if not checkpoint.has(_MODULES):
        return []
    with loading_errors(checkpoint.folder / _MODULES):
        modules = [(entry["type"], entry["path"]) for entry in json.loads((checkpoint.folder / _MODULES).read_bytes())]
        for path in (PurePosixPath(path) for _, path in modules):
            if path.is_absolute() or ".." in path.parts:
                raise ValueError(f"the module in {str(path)!r} is outside the checkpoint")
    return modules
