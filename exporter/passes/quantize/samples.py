"""The user's calibration inputs, as feeds of the graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

import onnx_ir as ir
import torch

from exporter.errors import InvalidInputError
from exporter.interface.metadata import Interface
from exporter.passes.quantize.text import LanguageModel, Tensors
from exporter.passes.serving.rewriting import CONTEXT_LENGTH_KEY
from exporter.runtime.signature import Signature
from exporter.runtime.trees import bind_arguments


def listed_samples(calibration: object) -> list[object]:
    if isinstance(calibration, torch.Tensor | Mapping | str | bytes) or not isinstance(calibration, Iterable):
        raise InvalidInputError(
            "calibration takes a list of samples, each a tensor, a tuple of arguments or a dict of inputs by name, "
            f"not a {type(calibration).__name__}"
        )
    if not (samples := list(calibration)):
        raise InvalidInputError("calibration holds no sample")
    return samples


def feeds_of(samples: Iterable[object], model: ir.Model, language_model: LanguageModel | None) -> list[Tensors]:
    interface = Interface.of(model)
    signature, feeds = Signature(model, interface), []
    for number, sample in enumerate(samples, 1):
        try:
            if language_model is not None and (tokens := _tokens_in(sample)) is not None:
                given = _text_inputs(tokens, language_model)
                sample = {name: argument for name, argument in given.items() if name in signature.slots}
            args = () if isinstance(sample, Mapping) else sample if isinstance(sample, tuple | list) else [sample]
            bound = bind_arguments(interface, args, sample if isinstance(sample, Mapping) else {})
            feed = signature.checked(in_dtypes_of(signature, bound))
            for name, tensor in feed.items():
                if tensor.is_floating_point() and tensor.isnan().any():
                    raise InvalidInputError(f"input {name!r} holds NaN")
        except InvalidInputError as error:
            raise InvalidInputError(f"calibration sample {number} does not fit the model: {error}") from error
        feeds.append({name: tensor.detach().cpu() for name, tensor in feed.items()})
    return feeds


def example_feed(
    model: ir.Model, eager: Callable[..., Tensors], args: Sequence[object], kwargs: Mapping[str, object]
) -> Tensors:
    """A serving graph takes other inputs than the model, so it gets the example's tokens as a prompt."""
    if CONTEXT_LENGTH_KEY in model.metadata_props:
        return feeds_of([kwargs["input_ids"]], model, LanguageModel.of(eager, kwargs, model.graph))[0]
    interface = Interface.of(model)
    signature = Signature(model, interface)
    feed = signature.checked(in_dtypes_of(signature, bind_arguments(interface, args, kwargs)))
    return {name: tensor.detach().cpu() for name, tensor in feed.items()}


def in_dtypes_of(signature: Signature, feeds: Mapping[str, object]) -> dict[str, object]:
    """The model's inputs, for a file that may take some in half precision, or may count positions itself."""

    def fitted(name: str, value: object) -> object:
        is_half = name in signature.slots and signature.slots[name].dtype in (torch.float16, torch.bfloat16)
        is_wide = isinstance(value, torch.Tensor) and value.dtype == torch.float32
        return (
            value.to(signature.slots[name].dtype) if is_half and is_wide and isinstance(value, torch.Tensor) else value
        )

    return {
        name: fitted(name, value) for name, value in feeds.items() if name in signature.slots or name != "position_ids"
    }


def _tokens_in(sample: object) -> torch.Tensor | None:
    """A language model's sample may be its tokens alone."""
    if isinstance(sample, Mapping) and {*sample} <= {"input_ids", "attention_mask"}:
        sample = sample.get("input_ids")
    return sample if isinstance(sample, torch.Tensor) else None


def _text_inputs(tokens: torch.Tensor, language_model: LanguageModel) -> Tensors:
    if tokens.ndim != 2 or tokens.dtype != torch.int64 or not tokens.numel():
        raise InvalidInputError("input_ids must be int64[batch, length], with at least one token")
    if tokens.min() < 0 or tokens.max() >= language_model.vocabulary:
        raise InvalidInputError(f"input_ids must be from 0 to {language_model.vocabulary - 1}")
    return language_model.inputs(tokens)
