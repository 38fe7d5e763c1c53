"""Calibration inputs from files: text or images, through the model's own preprocessing, or its input tensors."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import torch

from exporter.errors import InvalidInputError, ModelFileError
from exporter.hub.input_files import read_inputs
from exporter.hub.parts import Part, Source, in_precision
from exporter.interface.caches import PAST
from exporter.passes.serving.rewriting import context_length_of

if TYPE_CHECKING:
    from transformers import ImageProcessingMixin

    from exporter.hub.graphs.layouts import Processor

Sample = dict[str, torch.Tensor] | tuple[torch.Tensor, ...]

_PIXELS = "pixel_values"
_IMAGE_FORMATS = ("AVIF", "BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
_MOST_IMAGES = 128
_PASSAGE = 256  # tokens
_MOST_TOKENS = 1 << 16  # more would cost time and memory, and change next to nothing


def read_calibration(file: str, source: Source) -> dict[int, list[Sample]]:
    """The samples, by the id of the part that they are for: the first whose inputs they name."""
    first = source.traced_parts[0]
    if Path(file).is_dir():
        return _from_images(Path(file), source)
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


def _processor_of(source: Source) -> Processor | None:
    from exporter.hub.folder.tokenizer_files import ProcessorFiles

    return next((sidecar.processor for sidecar in source.sidecars if isinstance(sidecar, ProcessorFiles)), None)


def _from_images(folder: Path, source: Source) -> dict[int, list[Sample]]:
    """Spread evenly over the folder and those within it, where it holds too many."""
    part = next((part for part in source.traced_parts if _PIXELS in part.kwargs), None)
    if part is None or (preprocess := _image_processor_of(source)) is None:
        raise InvalidInputError(f"{folder} is a folder, and this model brings no image processor; give input tensors")
    from PIL import Image
    from transformers.image_utils import load_image

    suffixes = {suffix for suffix, kind in Image.registered_extensions().items() if kind in _IMAGE_FORMATS}
    paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in suffixes and path.is_file())
    paths = [path for path in paths if not any(name.startswith(".") for name in path.relative_to(folder).parts)]
    if not paths:
        raise ModelFileError(f"the folder {folder} holds no images")
    count, samples = min(len(paths), _MOST_IMAGES), []
    for path in (paths[place * len(paths) // count] for place in range(count)):
        try:
            with Image.open(path) as file:
                image = load_image(file)  # upright, and in RGB
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            raise ModelFileError(f"cannot read {path} as an image: {error}") from error
        tensors = preprocess([image], return_tensors="pt")
        samples.append({name: tensors[name] for name in tensors if name in part.kwargs})
    if missing := [name for name in part.kwargs if name not in samples[0]]:
        raise InvalidInputError(f"this model also takes {missing[0]}, which images do not give; give input tensors")
    if len({sample[_PIXELS].shape for sample in samples}) > 1:
        return {id(part): [*samples]}
    return {id(part): _in_batches({name: torch.cat([x[name] for x in samples]) for name in samples[0]}, part)}


def _image_processor_of(source: Source) -> ImageProcessingMixin | None:
    if not source.sidecars:  # the user's own model, which may come without transformers
        return None
    import transformers

    from exporter.hub.graphs.layouts import member_of

    return member_of(_processor_of(source), "image_processor", transformers.ImageProcessingMixin)


def _from_text(path: Path, part: Part, source: Source) -> list[Sample]:
    """A decoder reads the text in passages, and an encoder each line by itself."""
    from exporter.hub.graphs.layouts import tokenizer_of

    tokenizer = tokenizer_of(_processor_of(source))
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
