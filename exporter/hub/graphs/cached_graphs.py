"""The graphs of a model that generates with a cache. Its tensors and their axes are found by watching a few steps."""

from __future__ import annotations

import torch
from transformers import Cache, PreTrainedModel

from exporter.hub.folder.merging import USE_CACHE
from exporter.hub.graphs.examples import ExampleInputs, check_size_names, filled
from exporter.hub.graphs.layouts import BATCH, SEQUENCE, Dim
from exporter.hub.graphs.steps import (
    Decoder,
    Encoder,
    FirstStep,
    MergedDecoder,
    Tensors,
    decoder_context,
    is_cross_attention,
    with_whole_history,
)
from exporter.hub.parts import Choices, Part
from exporter.interface import caches
from exporter.interface.caches import PAST, as_past

_NEW = Dim(5, SEQUENCE.name, True)
_PAST = Dim(3, "past_sequence_length", True)
_TOTAL = "total_sequence_length"
_ENCODED = "encoder_sequence_length"

Axes = dict[str, dict[int, str]]


def decoder_only_part(model: PreTrainedModel, choices: Choices) -> Part:
    check_size_names(choices.sizes, [{"input_ids": (BATCH, _NEW, _PAST)}])
    batch, new, past = (choices.sizes.get(dim.name, dim.size) for dim in (BATCH, _NEW, _PAST))
    return _decoder_part(Decoder(model), {}, {}, batch, new, past)


def encoder_decoder_parts(model: PreTrainedModel, example: ExampleInputs, *, merged: bool = False) -> tuple[Part, Part]:
    inputs = {name: tensor for name, tensor in example.tensors.items() if not name.startswith("decoder_")}
    encoded = model.get_encoder()(**inputs, return_dict=True)
    states = encoded.last_hidden_state
    context = decoder_context(states, inputs)
    # A speech model shortens the mask itself, so there the mask is longer than the encoder's output.
    axes = {
        name: {0: BATCH.name, 1: _ENCODED if tensor.shape[1] == states.shape[1] else "encoder_input_length"}
        for name, tensor in context.items()
    }
    decoder = Decoder(model, type(encoded))
    new = example.tensors["decoder_input_ids"].shape[1] if "decoder_input_ids" in example.tensors else _NEW.size
    decoder_part = _decoder_part(decoder, context, axes, len(states), new, _PAST.size)
    encoder_axes = {name: example.axes[name] for name in inputs}
    encoder_part = Part(Encoder(decoder, projects=not merged), (), inputs, {"dynamic_axes": encoder_axes}, "encoder")
    return encoder_part, _merged_part(decoder_part) if merged else decoder_part


def _merged_part(cached: Part) -> Part:
    inputs = {name: tensor for name, tensor in cached.kwargs.items() if not name.startswith(PAST)}
    axes = {name: cached.options["dynamic_axes"][name] for name in inputs}
    first = Part(FirstStep(cached.model), (), inputs, {"dynamic_axes": axes}, "first step")
    example = cached.kwargs | {USE_CACHE: torch.tensor([True])}
    merged, free = MergedDecoder(cached.model), _axes_that_optimum_misjudges(cached)
    return Part(merged, (), example, role="merged decoder", branches=(cached, first), free_cache_axes=free)


def _axes_that_optimum_misjudges(cached: Part) -> tuple[int, ...]:
    """Its empty cache has the config's number of heads, which may be the encoder's, and the width over that."""
    config = getattr(cached.model.model.config, "decoder", cached.model.model.config)
    heads, width = (getattr(config, name, None) or 1 for name in ("num_attention_heads", "hidden_size"))
    shapes = [tensor.shape for name, tensor in cached.kwargs.items() if name.startswith(PAST)]
    if any(len(shape) != 4 for shape in shapes):
        return ()
    return tuple(
        axis for axis, size in ((1, heads), (3, width // heads)) if any(shape[axis] != size for shape in shapes)
    )


def _decoder_part(decoder: Decoder, context: Tensors, context_axes: Axes, batch: int, new: int, past: int) -> Part:
    (tokens,) = filled({"decoder_input_ids": (Dim(batch), Dim(past + new))}, decoder.model, {}).tensors.values()
    cache_axes, empty = _study_cache(decoder, tokens, context)
    prompt = decoder(**_step_inputs(decoder, tokens, 0, past), **context, **empty)
    cache = empty | as_past(prompt)
    inputs = _step_inputs(decoder, tokens, past, past + new) | context | cache
    _check_steps(decoder, tokens, context, torch.cat([prompt["logits"], decoder(**inputs)["logits"]], 1))
    own_axes = {name: {0: BATCH.name, 1: _TOTAL if name == "attention_mask" else _NEW.name} for name in inputs}
    axes = {name: (own_axes | context_axes | cache_axes)[name] for name in inputs}
    return Part(decoder, (), inputs, {"dynamic_axes": axes}, "decoder" if context else "model")


def _step_inputs(decoder: Decoder, tokens: torch.Tensor, start: int, end: int) -> Tensors:
    inputs = {"input_ids": tokens[:, start:end].clone(memory_format=torch.contiguous_format)}
    if decoder.encoder_output is None:
        mask = torch.ones(len(tokens), end, dtype=torch.long)
        mask[1:, 0] = 0  # padded on the left, as a batch of prompts is
        optional = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)[:, start:].contiguous()}
        inputs |= {name: tensor for name, tensor in optional.items() if name in decoder.accepted}
    return inputs


def _study_cache(decoder: Decoder, tokens: torch.Tensor, context: Tensors) -> tuple[Axes, Tensors]:
    """Give the decoder its template. Returns the dynamic axes of the cache, and its tensors before any token."""

    def cache_after_one_token(rows: torch.Tensor, context: Tensors) -> Cache:
        inputs = _step_inputs(decoder, tokens[rows], 0, 1)
        return with_whole_history(decoder.call(inputs.pop("input_ids"), inputs | context)[1])

    rows = torch.arange(len(tokens))
    decoder.template = cache_after_one_token(rows, context)
    first = {PAST + key: member for key, member in caches.members_of(decoder.template).items()}
    if odd := [name for name, member in first.items() if not isinstance(member, torch.Tensor)]:
        raise TypeError(f"it keeps {odd[0]} as a Python number")
    more_rows = torch.cat([rows, rows[:1]])
    wider = caches.members_of(
        cache_after_one_token(more_rows, {name: tensor[more_rows] for name, tensor in context.items()})
    )
    longer = as_past(decoder(**_step_inputs(decoder, tokens, 1, 2), **context, **first))
    axes, empty = {}, {}
    for name, tensor in first.items():
        axes[name] = dict.fromkeys(_changed_axes(tensor, wider[caches.CacheKey(name.removeprefix(PAST))]), BATCH.name)
        if is_cross_attention(name):
            axes[name][tensor.ndim - 2], empty[name] = _ENCODED, tensor.contiguous()
        else:
            growing = _changed_axes(tensor, longer[name])
            axes[name] |= dict.fromkeys(growing, _PAST.name)
            empty[name] = tensor.new_zeros([0 if at in growing else size for at, size in enumerate(tensor.shape)])
    return axes, empty


def _changed_axes(before: torch.Tensor, after: torch.Tensor) -> list[int]:
    return [at for at, (old, new) in enumerate(zip(before.shape, after.shape, strict=True)) if old != new]


def _check_steps(decoder: Decoder, tokens: torch.Tensor, context: Tensors, in_two_steps: torch.Tensor) -> None:
    """Validation compares the file with our module, so our module is compared here with the model left to itself."""
    inputs = _step_inputs(decoder, tokens, 0, tokens.shape[1])
    at_once, _ = decoder.call(inputs.pop("input_ids"), inputs | context)
    real = inputs.get("attention_mask", torch.ones_like(tokens)).bool()
    cause = "it gives other logits when it starts from a cache of zeros"
    check_same_logits(in_two_steps[real], at_once[real], decoder.model.dtype, cause)


def check_same_logits(got: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype, cause: str) -> None:
    if not are_same_logits(got, expected, dtype):
        raise ValueError(cause)


def are_same_logits(got: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> bool:
    if got.shape != expected.shape:
        return False
    finite = expected.isfinite()
    got, expected = got[finite].float(), expected[finite].float()
    return bool((got - expected).norm() <= torch.finfo(dtype).eps ** 0.5 * expected.norm())
