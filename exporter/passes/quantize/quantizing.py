"""The quantization pass, which runs on the finished graph."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence

import onnx_ir as ir

from exporter.errors import InvalidInputError, ProviderError
from exporter.graph.cleanup import remove_dead_nodes
from exporter.graph.editing import Editor
from exporter.graph.naming import register_constants
from exporter.graph.rewriting import apply_rules
from exporter.interface.caches import PAST
from exporter.passes.quantize.activations import Range, activations_around, round_activation, without_rounding
from exporter.passes.quantize.calibration import find_input_scales, find_ranges, round_weights
from exporter.passes.quantize.forms import Ops, WeightForm, choose_forms
from exporter.passes.quantize.rounding import Rounded
from exporter.passes.quantize.samples import example_feeds, feeds_of, listed_samples
from exporter.passes.quantize.text import LanguageModel, Tensors
from exporter.passes.quantize.weights import WeightMatrix, find_weights
from exporter.passes.quantize.writing import write_weight
from exporter.passes.simplify.common_subexpressions import merge_repeat
from exporter.passes.target import Target
from exporter.text import counted

_BITS = {"int4": 4, "int8": 8}
_SAMPLED_ROWS, _ROWS_IN_A_SAMPLE = 64, 4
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
    kept: Mapping[str, str]  # why each weight that stays as it is does so
    calibration: str
    given: Sequence[Tensors]  # the user's samples
    language_model: LanguageModel | None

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
            write_weight(editor, twin, self.rounded[weight], ops, self.target, static=is_static)
        for name, (scale, zero) in self.ranges.items():
            round_activation(editor, values[name], scale, zero)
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
    eager: Callable[..., Tensors],
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> Quantization:
    """`eager` is the PyTorch model, and `args` and `kwargs` its example."""
    graph, bits = model.graph, _BITS[request.name]
    language_model = None if args else LanguageModel.of(eager, kwargs, graph)
    samples = given = feeds_of(request.samples, model, language_model)
    weights, kept = find_weights(graph)
    is_decoder = any(str(value.name).startswith(PAST) for value in graph.inputs)
    is_static = bool(given) and bits == 8 and target.has_integer_products
    forms = choose_forms(weights, bits, target, is_decoder=is_decoder, is_static=is_static)
    kept |= {weight.name: "rows that are no multiple of 16 long" for weight in weights if weight not in forms}
    if model.opset_imports[""] < _BLOCKS_SINCE and any(form.ops is Ops.DEQUANTIZED for form in forms.values()):
        raise InvalidInputError(f"{request.name} in standard ops needs opset {_BLOCKS_SINCE} or later")

    calibration = counted(len(given), "given sample") if given else "none"
    if not given and language_model is not None and bits == 4:
        text = language_model.sampled(_SAMPLED_ROWS, seed=0)
        samples = feeds_of(text.split(_ROWS_IN_A_SAMPLE), model, language_model)
        calibration = f"{text.numel()} tokens that the model sampled"
    convolutions = [node for weight in forms for node in weight.read_by("Conv")]
    in_float32 = (node for node in convolutions if is_static and node.outputs[0].dtype == ir.DataType.FLOAT)
    try:
        input_scales = find_input_scales(model, forms, given or example_feeds(model, args, kwargs))
        activations = activations_around(graph, in_float32)
        ranges = find_ranges(model, activations, samples) if activations else {}
        rounded = round_weights(model, forms, samples, input_scales)
    except ProviderError as error:
        if given:
            raise InvalidInputError(f"the graph does not run on the calibration inputs: {error}") from error
        ranges, rounded, calibration = {}, round_weights(model, forms, (), {}), f"none, since {error}"
    return Quantization(request.name, model, target, forms, rounded, ranges, kept, calibration, given, language_model)
