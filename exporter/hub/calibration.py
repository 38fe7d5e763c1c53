"""Calibration inputs from a file: text for a model with a tokenizer, or the model's own input tensors."""

from __future__ import annotations

from pathlib import Path

import torch

from exporter.errors import InvalidInputError, ModelFileError
from exporter.hub.input_files import read_inputs
from exporter.hub.parts import Part, Source, in_precision
from exporter.interface.caches import PAST
from exporter.passes.serving.rewriting import context_length_of

Sample = dict[str, torch.Tensor] | tuple[torch.Tensor, ...]

_PASSAGE = 256  # tokens
_MOST_TOKENS = 1 << 16  # more would cost time and memory, and change next to nothing


def read_calibration(file: str, source: Source) -> dict[int, list[Sample]]:
    """The samples, by the id of the part that they are for: the first whose inputs they name."""
    first = source.traced_parts[0]
    if Path(file).suffix.lower() == ".txt":
        return {id(first): _from_text(Path(file), first, source)}
    tensors = read_inputs(file)
    if len({tensor.shape[:1] for tensor in tensors.values()}) != 1 or not all(
        tensor.ndim for tensor in tensors.values()
    ):
        raise InvalidInputError(f"the tensors in {file} must each have a first axis, with one entry for each sample")
    owner = next((part for part in source.traced_parts if tensors.keys() <= part.kwargs.keys()), first)
    return {id(owner): _in_batches(tensors, owner)}


def _in_batches(tensors: dict[str, torch.Tensor], part: Part) -> list[Sample]:
    """As large as the example's, which is the one size that is sure to fit, and in the example's precision."""
    examples = [
        value for value in (*part.args, *part.kwargs.values()) if isinstance(value, torch.Tensor) and value.ndim
    ]
    size = max(1, len(examples[0])) if examples else 1
    dtype = next((tensor.dtype for tensor in examples if tensor.is_floating_point()), None)
    columns = [in_precision(tensor, dtype).split(size) for tensor in tensors.values()]
    batches = list(zip(*columns, strict=True))
    batches = [batch for batch in batches if len(batch[0]) == size] or batches
    is_named = not all(name.startswith("arr_") for name in tensors)
    return [dict(zip(tensors, batch, strict=True)) if is_named else batch for batch in batches]


def _from_text(path: Path, part: Part, source: Source) -> list[Sample]:
    """A decoder reads the text in passages, and an encoder each line by itself."""
    from exporter.hub.folder.tokenizer_files import ProcessorFiles
    from exporter.hub.graphs.layouts import tokenizer_of

    processor = next((sidecar.processor for sidecar in source.sidecars if isinstance(sidecar, ProcessorFiles)), None)
    tokenizer = tokenizer_of(processor)
    if tokenizer is None or "input_ids" not in part.kwargs:
        raise InvalidInputError(f"{path} is text, which this model does not take; give its input tensors instead")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ModelFileError(f"cannot read {path} as UTF-8 text: {error}") from error
    if not text.strip():
        raise ModelFileError(f"cannot read {path}: the file is empty")
    length = min(_PASSAGE, context_length_of(part.model))
    if any(name.startswith(PAST) for name in part.kwargs):
        tokens = tokenizer(text, return_tensors="pt", truncation=True, max_length=_MOST_TOKENS)["input_ids"]
        return [{"input_ids": passage} for passage in tokens.split(length, 1)]
    samples: list[Sample] = []
    count, length = 0, min(length, tokenizer.model_max_length)
    for line in filter(str.strip, text.splitlines()):
        encoded = tokenizer(line, return_tensors="pt", truncation=True, max_length=length, return_token_type_ids=True)
        samples.append({name: tensor for name, tensor in encoded.items() if name in part.kwargs})
        if (count := count + encoded["input_ids"].numel()) >= _MOST_TOKENS:
            break
    return samples
