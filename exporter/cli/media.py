"""`--text` and `--image`: inputs through the tokenizer or processor that was saved with a file, and its labels."""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from exporter.errors import InvalidInputError, ModelFileError
from exporter.isolation.imports import hide_packages, importing

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedTokenizerBase

    from exporter.runtime.signature import Slot

_TOP = 5
_CLASSIFIERS = ("ForSequenceClassification", "ForImageClassification", "ForImageClassificationWithTeacher")


def add_media_options(add: Callable[..., object], *, has_trust_option: bool = False) -> None:
    add("--text", action="append", default=[], help="goes through the file's own tokenizer; repeat it for a batch")
    add("--image", action="append", default=[], metavar="FILE", help="goes through the file's own image processor")
    if not has_trust_option:
        add("--trust-remote-code", action="store_true", help="run the Python code that the model brings")


def encoded_media(options: argparse.Namespace, graph: Path, slots: Mapping[str, Slot]) -> dict[str, torch.Tensor]:
    """The graph's inputs that `--text` and `--image` give."""
    if not options.text and not options.image:
        return {}
    from exporter.hub.folder.sidecar_files import find_sidecar_files
    from exporter.hub.sources.resolving import require_hub_extra

    for flag, given, name in (("--text", options.text, "input_ids"), ("--image", options.image, "pixel_values")):
        if given and name not in slots:
            raise InvalidInputError(f"{flag} gives the input {name!r}, which {graph} does not take")
    require_hub_extra("--text or --image")
    from exporter.hub.sources.checkpoints import Checkpoint

    folder, is_all_that_loads = find_sidecar_files(graph), not getattr(options, "against", None)
    checkpoint = Checkpoint.open(str(folder))
    hide_packages(checkpoint.unused_packages(options.trust_remote_code) if is_all_that_loads else ())
    with importing():
        import transformers

        from exporter.generation.media import read_image
        from exporter.hub.graphs.layouts import member_of, tokenizer_of
        from exporter.hub.sources.pretrained import load_processor, quiet_transformers

    tensors: dict[str, torch.Tensor] = {}
    with quiet_transformers():
        processor = load_processor(checkpoint, options.trust_remote_code)
        if options.text:
            if (tokenizer := tokenizer_of(processor)) is None:
                raise ModelFileError(f"there is no tokenizer in {folder}")
            tensors |= _tokens(tokenizer, options.text, slots)
        if options.image:
            if (preprocess := member_of(processor, "image_processor", transformers.ImageProcessingMixin)) is None:
                raise ModelFileError(f"there is no image processor in {folder}")
            tensors |= preprocess(list(map(read_image, options.image)), return_tensors="pt")
    return {name: tensor.to(slots[name].dtype) for name, tensor in tensors.items() if name in slots}


def _tokens(
    tokenizer: PreTrainedTokenizerBase, texts: Sequence[str], slots: Mapping[str, Slot]
) -> dict[str, torch.Tensor]:
    """Padded to the longest text, or to the file's length where that is fixed."""
    import torch

    from exporter.interface.caches import PAST

    fixed = length if isinstance(length := (slots["input_ids"].shape or ("?",))[-1], int) else None
    limit = min(fixed or tokenizer.model_max_length, tokenizer.model_max_length)
    try:
        lengths = list(map(len, tokenizer(list(texts))["input_ids"]))
    except TypeError as error:
        raise InvalidInputError("--text is not valid Unicode") from error
    if not min(lengths):
        raise InvalidInputError("--text is empty, and gives no tokens")
    if max(lengths) > limit:
        warnings.warn(f"a text has {max(lengths):,} tokens, and is cut to the model's {limit:,}", stacklevel=1)
    width = fixed or min(max(lengths), limit)
    if min(lengths) < width and "attention_mask" not in slots:
        raise InvalidInputError(f"the model takes no attention_mask, so every text must have {width} tokens")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    settings = {"padding": "max_length", "truncation": True, "max_length": width, "return_token_type_ids": True}
    tensors = dict(tokenizer(list(texts), return_tensors="pt", return_attention_mask=True, **settings))
    if any(name.startswith(PAST) for name in slots):  # a decoder's first step
        tensors["position_ids"] = (tensors["attention_mask"].cumsum(-1) - 1).clamp(min=0)
        for name, slot in slots.items():
            if name.startswith(PAST) and slot.shape:
                sizes = (size if isinstance(size, int) else 0 for size in slot.shape[1:])
                tensors[name] = torch.zeros(len(texts), *sizes)
    return tensors


def labels_of(graph: Path, outputs: Mapping[str, torch.Tensor]) -> list[list[dict[str, Any]]] | None:
    """For each row of a classifier's logits, the likeliest labels, scored as transformers' pipelines do."""
    from exporter.hub.folder.sidecar_files import find_sidecar_files
    from exporter.hub.input_files import read_json
    from exporter.hub.sources.file_names import CONFIG

    logits = outputs.get("logits")
    if logits is None or logits.ndim != 2 or logits.isnan().any() or logits.isposinf().any():
        return None
    config = read_json(find_sidecar_files(graph) / CONFIG)
    if not isinstance(config, dict) or not any(
        name.endswith(_CLASSIFIERS) for name in config.get("architectures") or ()
    ):
        return None
    names = config.get("id2label") or dict(enumerate(config.get("label_names") or ()))
    names = {int(index): name for index, name in names.items()}
    problem, logits = config.get("problem_type"), logits.float()
    is_independent = problem == "multi_label_classification" or logits.shape[1] == 1
    scores = logits if problem == "regression" else logits.sigmoid() if is_independent else logits.softmax(-1)
    top = scores.topk(min(_TOP, scores.shape[1]))
    return [
        [{"label": names.get(index, f"LABEL_{index}"), "score": score} for index, score in zip(*row, strict=True)]
        for row in zip(top.indices.tolist(), top.values.tolist(), strict=True)
    ]
