"""Which inputs a model of transformers takes, and their axes: read from its signature, config and processor."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
import torch
import transformers


class Dim(NamedTuple):
    size: int
    name: str = ""
    is_dynamic: bool = False


Layout = dict[str, tuple[Dim, ...]]
# What AutoProcessor makes. A repository without a class for its processor gets a stand-in with the same members.
Processor: TypeAlias = "transformers.ProcessorMixin | transformers.PreTrainedTokenizerBase"
_Member = TypeVar("_Member")

BATCH = Dim(2, "batch_size", True)
SEQUENCE = Dim(17, "sequence_length", True)  # odd: a model that pads to whole blocks takes its general path
_IMAGE_BATCH = Dim(3, "image_batch_size", True)
_CHOICES = Dim(3, "num_choices", True)
_DECODER_SEQUENCE = Dim(5, "decoder_sequence_length", True)
_SAMPLES = Dim(8000, "num_samples", True)
_FRAMES = Dim(96, "num_frames", True)
_HEIGHT, _WIDTH = Dim(256, "height", True), Dim(320, "width", True)

MEDIA = ("pixel_values", "pixel_values_videos", "input_features", "input_values")


def parameters_of(model: torch.nn.Module) -> list[str]:
    return list(inspect.signature(model.forward).parameters)


def candidate_layouts(model: transformers.PreTrainedModel, processor: Processor | None) -> Iterator[Layout]:
    """Layouts to try on the model, the most complete and the most general first."""
    accepted = parameters_of(model)
    texts = [text_layout(model, processor, dims) for dims in ((BATCH, SEQUENCE), (BATCH, _CHOICES, SEQUENCE))]
    media = itertools.chain(_processor_layouts(processor), _config_layouts(model.config))
    media_layouts = [kept for layout in media if (kept := _only(layout, accepted))]
    if "input_ids" not in accepted:
        layouts = media_layouts
    else:
        apart = [{name: (_IMAGE_BATCH, *dims[1:]) for name, dims in layout.items()} for layout in media_layouts]
        layouts = [*(layout | texts[0] for layout in apart + media_layouts), *texts, *media_layouts]
    decoder = {"decoder_input_ids": (BATCH, _DECODER_SEQUENCE)} if model.config.is_encoder_decoder else {}
    # A classifier on an encoder-decoder makes the decoder's input itself.
    has_own_head = not model.can_generate() and model.base_model is not model
    for extra, layout in itertools.product([{}, decoder] if decoder and has_own_head else [decoder], layouts):
        yield _only(layout | extra, accepted)


def text_layout(model: transformers.PreTrainedModel, processor: Processor | None, dims: tuple[Dim, ...]) -> Layout:
    tokenizer = tokenizer_of(processor)
    has_segments = (setting(model.config, "type_vocab_size") or 0) > 1
    if tokenizer is not None:
        has_segments = "token_type_ids" in tokenizer.model_input_names
    is_padded_left = model.can_generate() and not model.config.is_encoder_decoder
    optional = {"token_type_ids": has_segments, "position_ids": is_padded_left}
    return dict.fromkeys(["input_ids", "attention_mask", *filter(optional.get, optional)], dims)


def tokenizer_of(processor: Processor | None) -> transformers.PreTrainedTokenizerBase | None:
    return member_of(processor, "tokenizer", transformers.PreTrainedTokenizerBase)


def member_of(processor: Processor | None, name: str, kind: type[_Member]) -> _Member | None:
    """The tokenizer, image processor or feature extractor of a processor, which may be that very thing."""
    return next((member for member in (processor, getattr(processor, name, None)) if isinstance(member, kind)), None)


def setting(config: transformers.PreTrainedConfig, *names: str) -> Any:
    """The first of these fields that the config, or one nested in it, has."""
    configs = [config, *(getattr(config, name, None) for name in config.sub_configs)]
    values = (getattr(owner, name, None) for name in names for owner in configs)
    return next((value for value in values if value is not None), None)


def cache_restart_length(config: transformers.PreTrainedConfig) -> int | None:
    """Past this length longrope turns every position by other angles, and a model that says so drops its cache."""
    kinds = (getattr(transformers, name, object) for name in config.architectures or ())
    restarts = any("prepare_inputs_for_generation" in vars(kind) for kind in kinds)
    is_longrope = (getattr(config, "rope_parameters", None) or {}).get("rope_type") == "longrope"
    return getattr(config, "original_max_position_embeddings", None) if restarts and is_longrope else None


def _only(layout: Layout, accepted: list[str]) -> Layout:
    return {name: layout[name] for name in accepted if name in layout}


def _processor_layouts(processor: Processor | None) -> Iterator[Layout]:
    """An axis is dynamic if the model's own processor makes it differ from one sample to the next."""
    if images := member_of(processor, "image_processor", transformers.ImageProcessingMixin):
        samples = [np.zeros((*size, 3), np.uint8) for size in ((300, 500), (600, 400))]
        yield _observed(lambda image: images([image], return_tensors="pt"), samples, _image_dims)
    if audio := member_of(processor, "feature_extractor", transformers.SequenceFeatureExtractor):
        rate = audio.sampling_rate
        samples = [np.sin(np.arange(length, dtype=np.float32)) for length in (rate, 2 * rate)]
        yield _observed(lambda wave: audio([wave], sampling_rate=rate, return_tensors="pt"), samples, _audio_dims)


def _observed(
    process: Callable[[np.ndarray], transformers.BatchFeature],
    samples: list[np.ndarray],
    dims_of: Callable[..., list[Dim]],
) -> Layout:
    try:
        first, second = map(process, samples)
    except Exception:  # it wants more than a sample, such as a prompt; the config is the next resort
        return {}
    return {
        name: (BATCH, *dims_of(tensor.shape[1:], second[name].shape[1:]))
        for name, tensor in first.items()
        if hasattr(tensor, "is_floating_point") and (tensor.is_floating_point() or name.endswith("_mask"))
    }


def _image_dims(first: tuple[int, ...], second: tuple[int, ...]) -> list[Dim]:
    if len(first) < 2:
        return [Dim(size) for size in first]
    fixed = Dim(first[-2], "height"), Dim(first[-1], "width")
    return [*map(Dim, first[:-2]), *(fixed if first[-2:] == second[-2:] else (_HEIGHT, _WIDTH))]


def _audio_dims(first: tuple[int, ...], second: tuple[int, ...]) -> list[Dim]:
    return [
        Dim(size) if size == other else _SAMPLES if size >= _SAMPLES.size else _FRAMES
        for size, other in zip(first, second, strict=True)
    ]


def _config_layouts(config: transformers.PreTrainedConfig) -> Iterator[Layout]:
    size = setting(config, "image_size") or (setting(config, "pretrained_cfg") or {}).get("input_size") or 224
    height, width = (size, size) if isinstance(size, int) else size[-2:]
    image = Dim(setting(config, "num_channels") or 3), Dim(height, "height"), Dim(width, "width")
    if frames := setting(config, "num_frames", "frames_per_clip"):
        yield {"pixel_values": (BATCH, Dim(frames), *image)}
        yield {"pixel_values_videos": (BATCH, Dim(frames), *image)}
    yield {"pixel_values": (BATCH, *image)}
    if bins := setting(config, "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim"):
        yield {"input_features": (BATCH, _FRAMES, Dim(bins))}
        yield {"input_features": (BATCH, Dim(bins), _FRAMES)}
        yield {"input_features": (BATCH, Dim(bins), Dim(2 * (setting(config, "max_source_positions") or 1500)))}
        yield {"input_values": (BATCH, Dim(setting(config, "max_length") or 1024), Dim(bins))}
    yield {"input_values": (BATCH, _SAMPLES)}
    yield {"input_values": (BATCH, Dim(setting(config, "audio_channels") or 1), _SAMPLES)}
