"""Example inputs for a model of transformers."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Iterable, Mapping

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from exporter.errors import InvalidInputError
from exporter.hub.graphs.layouts import BATCH, MEDIA, Layout, Processor, candidate_layouts, parameters_of, setting
from exporter.hub.parts import Choices, in_precision
from exporter.runtime.signature import describe, listed


@dataclasses.dataclass(frozen=True)
class ExampleInputs:
    tensors: dict[str, torch.Tensor]
    axes: dict[str, dict[int, str]]  # the dynamic ones


@torch.no_grad()
def example_for(model: PreTrainedModel, processor: Processor | None, choices: Choices) -> ExampleInputs:
    """The user's inputs, or else the first guess that the model accepts."""
    layouts = list(candidate_layouts(model, processor))
    if choices.inputs is not None:
        return _given(model, choices.inputs, layouts)
    failure = "its forward takes no text, image or audio input"
    for index, layout in enumerate(layouts):
        example = filled(layout, model, choices.sizes)
        try:
            model(**example.tensors, **without_cache(model))
        except Exception as error:  # a wrong guess can fail in any way
            if index == 0:
                tried = ", ".join(
                    f"{name} {describe(tensor.dtype, tensor.shape)}" for name, tensor in example.tensors.items()
                )
                failure = f"on {tried} it raises {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            continue
        check_size_names(choices.sizes, [layout])
        if not any(name in layout for name in MEDIA):
            warn_if_text_only(model)
        return example
    raise InvalidInputError(
        f"cannot work out the inputs of {type(model).__name__}: {failure}\nGive an example with --inputs FILE."
    )


def without_cache(model: PreTrainedModel) -> dict[str, bool]:
    return {"use_cache": False} if "use_cache" in parameters_of(model) else {}


def warn_if_text_only(model: PreTrainedModel) -> None:
    if left_out := [name for name in MEDIA if name in parameters_of(model)]:
        warnings.warn(f"the graph takes text only, not {listed(left_out)}; --inputs can add those", stacklevel=2)


def check_size_names(sizes: Mapping[str, int], layouts: Iterable[Layout]) -> None:
    names = dict.fromkeys(dim.name for layout in layouts for dims in layout.values() for dim in dims if dim.name)
    if unknown := [name for name in sizes if name not in names]:
        raise InvalidInputError(f"--size names the axis {unknown[0]!r}; this model's axes are {listed(names)}")


def filled(layout: Layout, model: PreTrainedModel, sizes: Mapping[str, int]) -> ExampleInputs:
    """Seeded values that are valid for each input. Rows after the first are padded."""
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for name, dims in layout.items():
        shape = [sizes.get(dim.name, dim.size) for dim in dims]
        if name.endswith("input_ids"):
            tensors[name] = _token_ids(model.config, shape, generator, is_decoder=name != "input_ids")
        elif name == "token_type_ids":
            has_second = (setting(model.config, "type_vocab_size") or 0) > 1
            tensors[name] = ((torch.arange(shape[-1]) >= shape[-1] // 2) & has_second).long().repeat(*shape[:-1], 1)
        elif name == "position_ids":
            tensors[name] = torch.arange(shape[-1]).repeat(*shape[:-1], 1)
        elif name.endswith("_mask"):
            tensors[name] = torch.ones(shape, dtype=torch.long)
            tensors[name][1:, ..., shape[-1] - shape[-1] // 4 :] = 0
        else:
            tensors[name] = torch.randn(shape, generator=generator).to(model.dtype)
    axes = {name: {at: dim.name for at, dim in enumerate(dims) if dim.is_dynamic} for name, dims in layout.items()}
    return ExampleInputs(tensors, axes)


def _token_ids(
    config: PreTrainedConfig, shape: list[int], generator: torch.Generator, *, is_decoder: bool
) -> torch.Tensor:
    """From the middle of the vocabulary, since special tokens sit at its ends."""
    text_config = config.get_text_config(decoder=True) if is_decoder else config
    vocabulary = setting(text_config, "vocab_size") or 256
    ids = torch.randint(vocabulary // 8, max(vocabulary // 2, 1), shape, generator=generator)
    if config.is_encoder_decoder and not is_decoder and isinstance(end := setting(config, "eos_token_id"), int):
        ids[..., -1] = min(end, vocabulary - 1)  # their classifiers read the state at this token
    return ids


def _given(model: PreTrainedModel, inputs: Mapping[str, torch.Tensor], layouts: list[Layout]) -> ExampleInputs:
    accepted = [name for name in parameters_of(model) if name != "kwargs"]
    if unknown := [name for name in inputs if name not in accepted]:
        raise InvalidInputError(f"{type(model).__name__} has no input {listed(unknown)}; it has {listed(accepted)}")
    tensors = {name: inputs[name] for name in accepted if name in inputs}
    axes = {}
    for name, tensor in tensors.items():
        known = (layout[name] for layout in layouts if len(layout.get(name, ())) == tensor.ndim > 0)
        dims = next(known, (BATCH,)[: tensor.ndim])
        axes[name] = {at: dim.name for at, dim in enumerate(dims) if dim.is_dynamic}
    return ExampleInputs(
        {name: in_precision(tensor, model.dtype) for name, tensor in tensors.items()},
        axes,
    )
