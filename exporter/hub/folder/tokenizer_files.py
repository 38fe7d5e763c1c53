"""A tokenizer and a processor, saved so that the programs that load ONNX folders read them as transformers does."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path

import transformers

from exporter.hub.graphs.layouts import Processor, member_of, tokenizer_of
from exporter.hub.sources.checkpoints import CopiedFiles
from exporter.hub.sources.file_names import PROCESSOR_FILES

_CONFIG = "tokenizer_config.json"
_PREPROCESSORS = {"image_processor": "ImageProcessingMixin", "feature_extractor": "FeatureExtractionMixin"}


@dataclasses.dataclass(frozen=True)
class ProcessorFiles:
    processor: Processor
    originals: Path  # the checkpoint's own files replace what this version of transformers writes
    max_length: int | None = None  # where the checkpoint cuts texts sooner than its tokenizer says
    lowercase: bool = False  # where it lowers the case of texts before its tokenizer sees them

    def save_pretrained(self, folder: Path) -> None:
        self.processor.save_pretrained(folder)
        for name, kind in _PREPROCESSORS.items():
            if member := member_of(self.processor, name, getattr(transformers, kind)):
                member.save_pretrained(folder)  # as preprocessor_config.json, the only place where clients look
        written = _read(folder / _CONFIG)
        CopiedFiles(self.originals, PROCESSOR_FILES).save_pretrained(folder)
        if written:
            _write(folder / _CONFIG, self._tokenizer_config(_read(folder / _CONFIG), written))
        if self.lowercase and (backend := _read(folder / "tokenizer.json")):
            steps = [{"type": "Lowercase"}, *filter(None, [backend.get("normalizer")])]
            _write(folder / "tokenizer.json", backend | {"normalizer": {"type": "Sequence", "normalizers": steps}})

    def _tokenizer_config(self, own: dict[str, object], written: dict[str, object]) -> dict[str, object]:
        # What only the tokenizer's Python class knows, other languages must be told.
        implied = ("tokenizer_class", "bos_token", "eos_token", "unk_token", "pad_token", "model_max_length")
        config = {name: written[name] for name in implied if written.get(name)} | own
        if config.get("tokenizer_class") == "TokenizersBackend":
            config["tokenizer_class"] = "PreTrainedTokenizerFast"
        if isinstance(config.get("extra_special_tokens"), list):  # transformers 4 takes only a dict under this name
            config["additional_special_tokens"] = config.pop("extra_special_tokens")
        for name in ("name_or_path", "tokenizer_file", "special_tokens_map_file"):  # the author's folders
            config.pop(name, None)
        config.pop("max_length", None)  # left by some earlier call; fastembed would cut texts there
        if self.max_length:
            config["model_max_length"] = self.max_length
        tokenizer = tokenizer_of(self.processor)
        if isinstance(template := getattr(tokenizer, "chat_template", None), str):
            config["chat_template"] = template  # transformers.js does not read chat_template.jinja
        elif template:
            config["chat_template"] = [{"name": name, "template": text} for name, text in template.items()]
        return config


def _read(path: Path) -> dict[str, object]:
    return json.loads(path.read_bytes()) if path.is_file() else {}


def _write(path: Path, fields: dict[str, object]) -> None:
    path.write_text(json.dumps(fields, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
