"""Giving each node its dtypes, with the casts and the factors that its operands then need."""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from exporter.graph.cleanup import remove_dead_nodes, subgraphs_of
from exporter.graph.constants import elements, new_constant
from exporter.graph.editing import Builder, Editor
from exporter.graph.matching import attribute, dims_of, number
from exporter.graph.naming import register_constants
from exporter.passes.precision import roles
from exporter.passes.precision.analysis import Analysis, window_for
from exporter.passes.precision.biases import NarrowBias, narrow_bias
from exporter.passes.precision.bounds import weight_matrix
from exporter.passes.precision.choosing import Choice, Mode, narrow_weights
from exporter.passes.precision.exponents import Exponents
from exporter.passes.precision.roles import constant_behind, float_inputs, float_outputs, op_of

FLOAT = ir.DataType.FLOAT

_LARGEST_HALF_FACTOR = 14  # as a power of two
_PEAK_OF_RESCALED = 8  # as a power of two, which leaves 22 more for the small elements of the row
_SMALLEST_PEAK = 2.0**-100  # keeps a row of zeros from a division by zero
_DEFAULT_EPSILON = {"": 1e-5, "com.microsoft": 1e-12}


class Form(NamedTuple):
    """A value is stored in this dtype, divided by 2**exponent."""

    dtype: ir.DataType
    exponent: int = 0


PLAIN = Form(FLOAT)


class Writer:
    def __init__(
        self,
        model: ir.Model,
        half: ir.DataType,
        choice: Choice,
        exponents: Mapping[ir.Node, Exponents],
        analysis: Analysis,
    ) -> None:
        self._model, self._editor, self._half = model, Editor(model), half
        self._choice, self._exponents, self._analysis = choice, exponents, analysis
        self._forms: dict[ir.Value, Form] = {}  # of the values that are no longer plain
        self._converted: collections.ChainMap[tuple[ir.Value, Form], ir.Value] = collections.ChainMap()
        self._biases: collections.ChainMap[ir.Value, NarrowBias] = collections.ChainMap()
        self._constants: dict[tuple[ir.Value, Form], ir.Value] = {}
        nodes = list(model.graph.all_nodes())
        self._operands = {node: float_inputs(node) for node in nodes}
        self._epsilons = {norm.epsilon for norm in choice.norms.values()}
        whole = (node for node in nodes if node not in choice.modes and constant_behind(node.outputs[0]) is None)
        read = (constant_behind(x) for node in whole if node.op_type != "Shape" for x in float_inputs(node).values())
        self._stored_whole = {constant for constant in read if constant is not None and roles.is_large(constant)}

    def write(self, half_ports: set[ir.Value]) -> None:
        graph = self._model.graph
        for value in half_ports.intersection(graph.inputs):
            self._store(value, Form(self._half))
        self._visit(graph, half_ports)
        remove_dead_nodes(graph)
        register_constants(graph)

    def _visit(self, graph: ir.Graph, half_ports: set[ir.Value]) -> None:
        outputs = dict.fromkeys(value for value in graph.outputs if roles.is_float32(value))
        for node in list(graph):
            for body in subgraphs_of(node):
                self._converted, self._biases = self._converted.new_child(), self._biases.new_child()
                self._visit(body, set())
                self._converted, self._biases = self._converted.parents, self._biases.parents
            self._write(Builder(self._editor, node), node)
        for output in outputs:
            form = Form(self._half) if output in half_ports else PLAIN
            if self._forms.get(output, PLAIN) != form:
                build = Builder(self._editor, output.producer() or graph[-1], after=True)
                result = self._convert(build, output, form)
                self._editor.take_over_output(output, result)
                result.type = ir.TensorType(form.dtype)

    def _write(self, build: Builder, node: ir.Node) -> None:
        mode, operands = self._choice.modes.get(node), self._operands[node]
        if mode is Mode.HALF:
            self._write_half(build, node)
        elif mode is Mode.RESCALED:
            self._write_rescaled(build, node)
        elif op_of(node) not in ("Shape", "Size"):
            norm = self._choice.norms.get(node)
            exponent = self._forms.get(norm.x, PLAIN).exponent if norm and norm.epsilon else 0
            narrow = narrow_weights(node, self._analysis) if mode is Mode.HALF_WEIGHTS else ()
            for index, value in operands.items():
                if index in narrow:
                    read = build.cast(self._read(build, value, Form(self._half)), FLOAT)
                elif exponent and node in self._epsilons and index == 1:
                    read = self._editor.constant(number(value) * 4.0**-exponent, FLOAT)
                else:
                    read = self._read(build, value, Form(FLOAT, exponent if norm and value is norm.x else 0))
                node.replace_input_with(index, read)

    def _write_half(self, build: Builder, node: ir.Node) -> None:
        exponents, op, operands = self._exponents[node], op_of(node), self._operands[node]
        bias = roles.bias_index(node)
        for index, value in operands.items():
            if index != bias and (index == 0 or op != "Resize"):
                form = Form(self._half, exponents.inputs.get(index, 0))
                node.replace_input_with(index, self._read(build, value, form))
            else:
                node.replace_input_with(index, self._read(build, value, PLAIN))
        if bias is not None:
            if operands[bias] not in self._biases:
                self._biases[operands[bias]] = narrow_bias(build, node.inputs[bias], self._half, self._analysis)
            self._biases[operands[bias]].give_to(build, node, bias)
        if op in roles.NORMS and (exponent := exponents.inputs[0]):
            epsilon = attribute(node, "epsilon", _DEFAULT_EPSILON[node.domain])
            node.attributes.add(ir.AttrFloat32("epsilon", epsilon * 4.0**-exponent))
        for value in float_outputs(node):
            self._store(value, Form(self._half, exponents.outputs.get(node.outputs.index(value), 0)))

    def _write_rescaled(self, build: Builder, node: ir.Node) -> None:
        """Each row, or each image, is divided by its own peak, and its result multiplied by that in float32."""
        x, weight, *bias = self._operands[node].values()
        matrix, result = weight_matrix(node), node.outputs[0]
        assert matrix is not None
        exponent = self._analysis.window_of(weight).preferred
        gain = float(np.abs(matrix).sum(0).max()) * 2.0**-exponent
        room = min(_PEAK_OF_RESCALED, -window_for(gain, gain).lowest)
        spatial = list(range(1, len(dims_of(weight)) - 1)) if op_of(node).startswith("Conv") else []
        x = self._read(build, x, PLAIN)
        peak = build("ReduceMax", build("Abs", x), [*spatial, len(spatial) + 1] if spatial else [-1])
        unit = build("Mul", build("Max", peak, _SMALLEST_PEAK), 2.0**-room)
        operands = [
            build.cast(build("Div", x, unit), self._half),
            self._read(build, weight, Form(self._half, exponent)),
        ]
        product = self._editor.value(self._half, result.shape)
        build.add(node.op_type, operands, [product], **dict(node.attributes))
        total = build("Mul", build.cast(product, FLOAT), build("Mul", unit, 2.0**exponent) if exponent else unit)
        for term in (self._read(build, value, PLAIN) for value in bias):
            total = build("Add", total, build("Unsqueeze", term, spatial) if spatial else term)
        # Later nodes know their operands as they were, so this node stays to make its result.
        node.op_type = "Identity"
        node.attributes.clear()
        node.resize_inputs(1)
        node.replace_input_with(0, total)

    def _store(self, value: ir.Value, form: Form) -> None:
        self._forms[value], value.type = form, ir.TensorType(form.dtype)

    def _read(self, build: Builder, value: ir.Value, form: Form) -> ir.Value:
        if self._forms.get(value, PLAIN) == form:
            return value
        if (value, form) not in self._converted:
            self._converted[value, form] = self._convert(build, value, form)
        return self._converted[value, form]

    def _convert(self, build: Builder, value: ir.Value, form: Form) -> ir.Value:
        constant, stored = constant_behind(value), self._forms.get(value, PLAIN)
        if constant is not None and constant not in self._stored_whole and not value.is_graph_output():
            narrow, transpose = self._constant(constant, form), value.producer()
            perm = None if transpose is None else attribute(transpose, "perm")
            return narrow if transpose is None else build("Transpose", narrow, perm=perm, dims=value.shape)
        shift = stored.exponent - form.exponent
        if not (stored.dtype == form.dtype and abs(shift) <= _LARGEST_HALF_FACTOR):
            value = build.cast(value, FLOAT)
        return build.cast(build("Mul", value, 2.0**shift, dims=value.shape) if shift else value, form.dtype)

    def _constant(self, constant: ir.Value, form: Form) -> ir.Value:
        if (constant, form) not in self._constants:
            array = elements(constant)
            assert array is not None
            scaled = array * np.float32(math.ldexp(1, -form.exponent)) if form.exponent else array
            self._constants[constant, form] = new_constant(scaled.astype(form.dtype.numpy()), constant.name, form.dtype)
        return self._constants[constant, form]
