"""The quantization pass, which runs on the finished graph."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import onnx_ir as ir

from exporter.errors import InvalidInputError, ProviderError
from exporter.graph.cleanup import remove_dead_nodes
from exporter.graph.editing import Editor
from exporter.graph.naming import register_constants
from exporter.graph.rewriting import apply_rules
from exporter.interface.caches import PAST
from exporter.passes.precision.kept import BY_BUDGET, BY_NAME, KeptModules
from exporter.passes.quantize.activations import (
    Range,
    activations_around,
    before_clipping,
    round_activation,
    without_rounding,
)
from exporter.passes.quantize.calibration import find_input_ranges, find_input_scales, find_ranges, round_weights
from exporter.passes.quantize.forms import Ops, WeightForm, choose_forms
from exporter.passes.quantize.rounding import Rounded
from exporter.passes.quantize.samples import example_feed, feeds_of, listed_samples
from exporter.passes.quantize.text import LanguageModel, Tensors
from exporter.passes.quantize.weights import WeightMatrix, find_weights
from exporter.passes.quantize.writing import write_weight
from exporter.passes.simplify.common_subexpressions import merge_repeat
from exporter.passes.target import Target
from exporter.text import counted

_BITS = {"int4": 4, "int8": 8}
_SAMPLED_ROWS, _ROWS_IN_A_SAMPLE = 64, 4
_HELD_BACK_EVERY, _MOST_HELD_BACK = 4, 32  # samples
_BLOCKS_SINCE = 21  # the opset that gives DequantizeLinear blocks


@dataclasses.dataclass(frozen=True)
class QuantizationRequest:
    name: str
    samples: Sequence[object]

    @classmethod
    def of(cls, quantize: object, calibration: object) -> QuantizationRequest | None:
        """From the arguments of `exporter.export`."""
        if quantize is None:
            if calibration is not None:
                raise InvalidInputError("calibration is for quantizing; ask for int4 or int8 too")
            return None
        if not isinstance(quantize, str) or quantize not in _BITS:
            raise InvalidInputError(f"quantize must be 'int4' or 'int8', not {quantize!r}")
        return cls(quantize, () if calibration is None else listed_samples(calibration))


@dataclasses.dataclass(frozen=True)
class Quantization:
    """What was decided for a float model, which stays as it is."""

    name: str
    original: ir.Model
    target: Target
    forms: Mapping[WeightMatrix, WeightForm]
    rounded: Mapping[WeightMatrix, Rounded]
    ranges: Mapping[str, Range]  # of the activations that have a fixed one
    input_ranges: Mapping[str, Range]  # of the inputs of static products, by the name of the result
    kept: Mapping[str, str]  # why each weight that stays as it is does so
    calibration: str
    held_back: Sequence[Tensors]  # of the user's samples, to measure the loss on

    @property
    def layers(self) -> dict[str, int]:
        """Those that a budget can restore, by the name of their weight, with its size."""
        return {weight.name: math.prod(weight.shape) for weight in self.forms}

    def restoring(self, layers: Collection[str]) -> Quantization:
        forms = {weight: form for weight, form in self.forms.items() if weight.name not in layers}
        around = {value.name for value in activations_around(self.original.graph, _static_readers(forms))}
        return dataclasses.replace(
            self,
            forms=forms,
            rounded={weight: self.rounded[weight] for weight in forms},
            ranges={name: found for name, found in self.ranges.items() if name in around},
            kept={**self.kept, **dict.fromkeys(layers, BY_BUDGET)},
        )

    def widths(self) -> dict[int, int]:
        """The number of weights at each width."""
        return dict(sorted(collections.Counter(form.grid.bits for form in self.forms.values()).items()))

    def model(self, only: Collection[WeightMatrix] | None = None) -> ir.Model:
        model = self.original.clone()
        editor, values = Editor(model), ir.convenience.create_value_mapping(model.graph)
        twins = {weight.name: weight for weight in find_weights(model.graph)[0]}
        for weight in self.forms if only is None else only:
            is_static = all(node.inputs[0].name in self.ranges for node in weight.readers if node.inputs[0])
            twin, ops = twins[weight.name], self.forms[weight].ops
            write_weight(editor, twin, self.rounded[weight], ops, self.target, self.input_ranges, static=is_static)
        is_signed_on_cpu = self.target.has_symmetric_ranges and self.target.has_integer_products
        for name, found in self.ranges.items():
            for value in filter(None, [before_clipping(values[name]) if is_signed_on_cpu else None, values[name]]):
                round_activation(editor, value, found, for_each_reader=is_signed_on_cpu)
        remove_dead_nodes(model.graph)
        apply_rules(model, [merge_repeat])
        register_constants(model.graph)
        return model

    def unrounded_model(self, only: Collection[WeightMatrix]) -> ir.Model:
        """With these weights quantized, and no activation rounded: what eager PyTorch can be held to closely."""
        model = self.model(only)
        apply_rules(model, [without_rounding])
        register_constants(model.graph)
        return model


def plan_quantization(
    model: ir.Model,
    request: QuantizationRequest,
    target: Target,
    kept_modules: KeptModules,
    eager: Callable[..., Tensors],
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> Quantization:
    """`eager` is the PyTorch model, and `args` and `kwargs` its example."""
    graph, bits = model.graph, _BITS[request.name]
    language_model = None if args else LanguageModel.of(eager, kwargs, graph)
    given, held_back = _split(feeds_of(request.samples, model, language_model))
    samples, (weights, kept) = given, find_weights(graph)
    kept |= {weight.name: BY_NAME for weight in weights if any(map(kept_modules.holds, weight.readers))}
    weights = [weight for weight in weights if weight.name not in kept]
    is_decoder = any(str(value.name).startswith(PAST) for value in graph.inputs)
    is_static = bool(given) and bits == 8 and not is_decoder
    forms = choose_forms(weights, bits, target, is_decoder=is_decoder, is_static=is_static)
    kept |= {weight.name: "rows that are no multiple of 16 long" for weight in weights if weight not in forms}
    if model.opset_imports[""] < _BLOCKS_SINCE and any(form.ops is Ops.DEQUANTIZED for form in forms.values()):
        raise InvalidInputError(f"{request.name} in standard ops needs opset {_BLOCKS_SINCE} or later")

    calibration = counted(len(given), "given sample") if given else "none"
    if not given and language_model is not None and bits == 4:
        text = language_model.sampled(_SAMPLED_ROWS, seed=0)
        samples = feeds_of(text.split(_ROWS_IN_A_SAMPLE), model, language_model)
        calibration = f"{text.numel()} tokens that the model sampled"
    try:
        input_scales = find_input_scales(model, forms, given or [example_feed(model, eager, args, kwargs)])
        activations = activations_around(graph, _static_readers(forms) if is_static else ())
        ranges = (
            find_ranges(model, activations, samples, is_symmetric=target.has_symmetric_ranges) if activations else {}
        )
        input_ranges = find_input_ranges(model, forms, samples, input_scales)
        rounded = round_weights(model, forms, samples, input_scales)
    except ProviderError as error:
        if given:
            raise InvalidInputError(f"the graph does not run on the calibration inputs: {error}") from error
        ranges, input_ranges, calibration = {}, {}, f"none, since {error}"
        rounded = round_weights(model, forms, (), {})
    return Quantization(request.name, model, target, forms, rounded, ranges, input_ranges, kept, calibration, held_back)


def _split(samples: Sequence[Tensors]) -> tuple[list[Tensors], list[Tensors]]:
    """Those to fit to, and those to measure on. The latter are spread evenly, as the samples may be sorted."""
    count = min(_MOST_HELD_BACK, -(-len(samples) // _HELD_BACK_EVERY)) if len(samples) > 1 else 0
    held = {(2 * place + 1) * len(samples) // (2 * count) for place in range(count)}
    return [x for at, x in enumerate(samples) if at not in held], [samples[at] for at in sorted(held)]


def _static_readers(weights: Iterable[WeightMatrix]) -> list[ir.Node]:
    convolutions = (node for weight in weights for node in weight.read_by("Conv"))
    return [node for node in convolutions if node.outputs[0].dtype == ir.DataType.FLOAT]
