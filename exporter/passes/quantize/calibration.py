"""Rounding the weights in graph order, each knowing the inputs that it will meet."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir
import torch

from exporter.passes.quantize.activations import Range, best_range, smoothing
from exporter.passes.quantize.forms import Ops, WeightForm
from exporter.passes.quantize.progress import tracked
from exporter.passes.quantize.rounding import Compensation, Rounded, round_matrix
from exporter.passes.quantize.streaming import Stream
from exporter.passes.quantize.text import Tensors
from exporter.passes.quantize.weights import WeightMatrix


def round_weights(
    model: ir.Model,
    forms: Mapping[WeightMatrix, WeightForm],
    samples: Sequence[Tensors],
    input_scales: Mapping[WeightMatrix, np.ndarray],
) -> dict[WeightMatrix, Rounded]:
    """The samples run twice, through the original weights and the rounded ones. Each layer is then fitted to give,
    from the inputs that it will really get, what the original gives from its own."""
    rounded: dict[WeightMatrix, Rounded] = {}
    original, quantized = Stream(model, samples), Stream(model, samples)

    @functools.lru_cache(maxsize=1)
    def compensation_for(x: ir.Value) -> Compensation | None:
        names = quantized.constants_before(x)
        weights = {weight.name: _as_stored(weight, rounded[weight]) for weight in rounded if weight.name in names}
        return Compensation.of(original.values_of(x), quantized.values_of(x, weights))

    compensated = (weight for weight in forms if samples and not forms[weight].ops.rounds_inputs)
    inputs = _first_inputs(model.graph, compensated)
    for weight in tracked([*(weight for weight in forms if weight not in inputs), *inputs], "quantizing"):
        compensation = compensation_for(inputs[weight]) if weight in inputs else None
        scales, matrix = input_scales.get(weight), weight.matrix()
        matrix = matrix if scales is None else (matrix / scales).astype(matrix.dtype)
        result = round_matrix(matrix, forms[weight].grid, compensation)
        rounded[weight] = dataclasses.replace(result, input_scales=scales)
    return rounded


def find_input_scales(
    model: ir.Model, forms: Mapping[WeightMatrix, WeightForm], samples: Sequence[Tensors]
) -> dict[WeightMatrix, np.ndarray]:
    """For the products that round each row of their input by one range."""
    weights = (weight for weight, form in forms.items() if form.ops.rounds_inputs and not weight.read_by("Gather"))
    inputs, stream = _first_inputs(model.graph, weights), Stream(model, samples)
    values = list(dict.fromkeys(inputs.values()))
    found = {x: smoothing(stream.values_of(x)) for x in tracked(values, "finding outliers")} if values else {}
    return {weight: scales for weight, x in inputs.items() if (scales := found[x]) is not None}


def find_ranges(
    model: ir.Model, values: Sequence[ir.Value], samples: Sequence[Tensors], *, is_symmetric: bool
) -> dict[str, Range]:
    stream = Stream(model, samples)
    ranges = (
        (x, best_range(stream.values_of(x), is_symmetric=is_symmetric)) for x in tracked(values, "finding ranges")
    )
    return {str(value.name): found for value, found in ranges if found is not None}


def find_input_ranges(
    model: ir.Model,
    forms: Mapping[WeightMatrix, WeightForm],
    samples: Sequence[Tensors],
    input_scales: Mapping[WeightMatrix, np.ndarray],
) -> dict[str, Range]:
    """Of what each static product multiplies, by the name of its result. One within a branch or a loop gets none."""
    owners = {node: x for x, form in forms.items() if form.ops is Ops.STATIC for node in x.read_by("Gemm", "MatMul")}
    stream, ranges = Stream(model, samples), {}
    for node in (node for node in model.graph if node in owners):
        if (x := node.inputs[0]) is not None and not x.is_initializer():
            scales = torch.as_tensor(input_scales.get(owners[node], 1.0))
            ranges[str(node.outputs[0].name)] = best_range(
                [rows * scales for rows in stream.values_of(x)], is_symmetric=True
            )
    return {name: found for name, found in ranges.items() if found is not None}


def _first_inputs(graph: ir.Graph, weights: Iterable[WeightMatrix]) -> dict[WeightMatrix, ir.Value]:
    """What each weight multiplies, in graph order. Products within a branch or a loop are not seen."""
    owners = {node: weight for weight in weights for node in weight.read_by("Gemm", "MatMul")}
    inputs: dict[WeightMatrix, ir.Value] = {}
    for node in graph:
        if node in owners and (x := node.inputs[0]) is not None and not x.is_initializer():
            inputs.setdefault(owners[node], x)
    return inputs


def _as_stored(weight: WeightMatrix, rounded: Rounded) -> np.ndarray:
    values = rounded.values()
    return values.T if weight.is_transposed else values.reshape(-1, *weight.parts[0].shape[1:])
