"""A model of how ONNX Runtime splits a graph between CUDA and the CPU, and where it then copies tensors."""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
from collections.abc import Iterable, Iterator

import onnx_ir as ir

from exporter.graph.cleanup import nodes_within, subgraphs_of
from exporter.graph.matching import attribute
from onnx_ops.kernels.registry import Binding, Operator, find_operator, tensor_dtypes
from onnx_ops.kernels.widening import Form

T = ir.DataType

LONGEST_SHAPE = 8
_SMALL_CONSTANT = 100  # elements; a node that reads a larger one is never moved to the CPU as shape arithmetic
_NEVER_FOLDED = ("Random", "Bernoulli", "Multinomial", "Dropout", "DequantizeLinear", "If", "Loop", "Scan")
_SIZED_BY_DATA = frozenset({"Compress", "If", "Loop", "NonMaxSuppression", "NonZero", "Unique"})
_CUDNN_ACTIVATIONS = {"GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"], "RNN": ["tanh"]}


class Place(enum.Enum):
    CUDA = enum.auto()
    CPU = enum.auto()  # for want of a CUDA kernel
    SHAPES = enum.auto()  # on the CPU, as arithmetic on sizes
    NOWHERE = enum.auto()  # so the model does not load


@dataclasses.dataclass(frozen=True)
class Support:
    """What the providers can do with one op on given dtypes."""

    operator: Operator | None
    binding: Binding
    cuda: bool = False
    cpu: bool = False
    foldable: bool = False
    is_valid: bool = True  # by the op's schema


@dataclasses.dataclass(frozen=True)
class Copy:
    """One Memcpy node: a value, and the nodes that need it on the other side."""

    value: ir.Value
    to_device: bool
    readers: list[ir.Node]


@functools.cache
def _support(domain: str, op: str, opset: int, ins: tuple[T | None, ...], outs: tuple[T | None, ...]) -> Support:
    operator = find_operator(domain, op, opset)
    if operator is None:
        return Support(None, {})
    binding = operator.bind(ins, outs)
    if not operator.accepts(binding) or _mixes_dtypes(operator, binding, ins):
        return Support(operator, binding, is_valid=False)
    # The CPU provider runs float16 in float32 by itself.
    widened = {variable: T.FLOAT if dtype == T.FLOAT16 else dtype for variable, dtype in binding.items()}
    native, cuda = operator.runs_on("cpu", binding), operator.runs_on("cuda", binding)
    cpu = native or operator.runs_on("cpu", widened)
    if not cuda and not native and (op == "CastLike" or Form(operator).expands_on("cuda", binding)):
        cuda, cpu, native = True, True, op == "CastLike"
    return Support(operator, binding, cuda, cpu, native and not op.startswith(_NEVER_FOLDED))


def _mixes_dtypes(operator: Operator, binding: Binding, ins: tuple[T | None, ...]) -> bool:
    is_uniform = operator.name not in ("Loop", "Scan", "SequenceMap") and "::" not in operator.name
    return is_uniform and any(
        dtype not in (None, binding.get(operator.input_variable(index))) for index, dtype in enumerate(ins)
    )


def attribute_against_cuda(node: ir.Node) -> str | None:
    """What makes the CUDA provider decline a node for which it has a kernel."""
    op = node.op_type
    if op in ("ArgMax", "ArgMin") and attribute(node, "select_last_index"):
        return "select_last_index=1"
    if op == "ConvTranspose":
        pads = list(attribute(node, "pads", ()))
        if pads[: len(pads) // 2] != pads[len(pads) // 2 :] or attribute(node, "auto_pad", "").startswith("SAME"):
            return "uneven pads"
    if op in _CUDNN_ACTIVATIONS:
        activations = [name.lower() for name in attribute(node, "activations", ())]
        if any(name != usual for name, usual in zip(activations, _CUDNN_ACTIVATIONS[op] * 2, strict=False)):
            return "other activations than the default"
        if op == "GRU" and not attribute(node, "linear_before_reset"):
            return "linear_before_reset=0"
        if op == "LSTM" and len(node.inputs) == 8 and node.inputs[7] is not None:
            return "peepholes"
        unusual = ("activation_alpha", "activation_beta", "clip", "input_forget")
        return next((name for name in unusual if attribute(node, name)), None)
    return None


class Partition:
    """Where each node of a model runs. Nodes that ONNX Runtime folds or drops while loading have no place."""

    def __init__(self, model: ir.Model) -> None:
        self._opsets = model.opset_imports
        self._constants: set[ir.Value] = set()
        self._static: set[ir.Value] = set()  # values whose shape ONNX Runtime will know
        self._forwarded: dict[ir.Value, ir.Value] = {}
        self.places: dict[ir.Node, Place] = {}
        self.copies: list[Copy] = []
        self._partition(model.graph)

    def support(self, node: ir.Node) -> Support:
        opset = self._opsets.get(node.domain, 1)
        return _support(node.domain, node.op_type, opset, tensor_dtypes(node.inputs), tensor_dtypes(node.outputs))

    def source(self, value: ir.Value) -> ir.Value:
        """The value itself, or the one that it repeats through nodes that do nothing."""
        return self._forwarded.get(value, value)

    def drags_input_to_host(self, node: ir.Node) -> bool:
        """Whether a node is taken for shape arithmetic, though it joins a size with a whole input tensor."""
        inputs = (value for _, value in self._operands(node) if value.is_graph_input())
        return self.places.get(node) is Place.SHAPES and not all(map(_could_be_a_shape, inputs))

    def _partition(self, graph: ir.Graph) -> None:
        self._constants.update(value for value in graph.initializers.values() if not value.is_graph_input())
        self._static.update(value for value in (*graph.inputs, *graph.initializers.values()) if _is_static(value))
        nodes = self._needed(graph, [node for node in graph if not self._disappears(node)])
        sizes: set[ir.Value] = set()
        for node in nodes:
            self.places[node] = self._place(node, sizes)
            for body in subgraphs_of(node):
                self._partition(body)
        self.copies += self._copies(nodes)

    def _disappears(self, node: ir.Node) -> bool:
        """Whether constant folding or the removal of no-ops takes the node away. Also follows the static shapes."""
        op, support = node.op_type, self.support(node)
        inputs = [self.source(value) for value in node.inputs if value is not None]
        if inputs and _does_nothing(node) and (support.cpu or support.cuda):
            self._forwarded[node.outputs[0]] = inputs[0]
            return True
        data = inputs[:1] if op == "CastLike" else inputs
        static = self._static.issuperset(inputs)
        if op == "Constant" or (op == "Shape" and static) or (support.foldable and self._constants.issuperset(data)):
            self._constants.update(node.outputs)
            self._static.update(node.outputs)
            return True
        if static and support.operator is not None and op not in _SIZED_BY_DATA:
            size_inputs = [node.inputs[index] for index in support.operator.host_inputs if index < len(node.inputs)]
            static = all(value is None or self.source(value) in self._constants for value in size_inputs)
        else:
            static = False
        self._static.update(value for value in node.outputs if static or _is_static(value))
        return False

    def _needed(self, graph: ir.Graph, nodes: list[ir.Node]) -> list[ir.Node]:
        wanted = set(map(self.source, graph.outputs))
        kept = []
        for node in reversed(nodes):
            if not wanted.isdisjoint(node.outputs):
                kept.append(node)
                wanted.update(value for reader in nodes_within(node) for _, value in self._operands(reader))
        return kept[::-1]

    def _place(self, node: ir.Node, sizes: set[ir.Value]) -> Place:
        """`sizes` holds the values on the host that descend from a Shape; what reads only those stays on the CPU."""
        support = self.support(node)
        operands = list(self._operands(node))
        reads_sizes = any(value in sizes for _, value in operands)
        only_sizes = reads_sizes and all(value in sizes or self._is_at_hand(value) for _, value in operands)
        if support.operator is None or not support.cuda or attribute_against_cuda(node):
            if reads_sizes:
                sizes.update(node.outputs)
            harmless = only_sizes and not any(value.is_graph_input() for _, value in operands)
            return Place.NOWHERE if not support.cpu else Place.SHAPES if harmless else Place.CPU
        if only_sizes and len(operands) == len(node.inputs):
            hosted = support.operator.host_inputs
            if not any(_is_half(value) or (index in hosted and value in sizes) for index, value in operands):
                sizes.update(node.outputs)
                return Place.SHAPES if support.cpu else Place.NOWHERE
        sizes.update(value for index, value in enumerate(node.outputs) if index in support.operator.host_outputs)
        return Place.CUDA

    def _is_at_hand(self, value: ir.Value) -> bool:
        if value in self._constants or value.is_initializer():
            return value.shape is None or not _is_static(value) or math.prod(value.shape.numpy()) <= _SMALL_CONSTANT
        return value.is_graph_input()

    def _copies(self, nodes: Iterable[ir.Node]) -> Iterator[Copy]:
        readers: dict[bool, dict[ir.Value, list[ir.Node]]] = {True: {}, False: {}}  # by whether they read the device
        made_on_device: dict[ir.Value, bool] = {}
        for node in nodes:
            operator = self.support(node).operator if self.places[node] is Place.CUDA else None
            for index, value in self._operands(node):
                if value not in self._constants and not value.is_initializer():
                    on_device = operator is not None and index not in operator.host_inputs
                    readers[on_device].setdefault(value, []).append(node)
            for index, value in enumerate(node.outputs):
                made_on_device[value] = operator is not None and index not in operator.host_outputs
        for on_device, read in readers.items():
            for value, its_readers in read.items():
                # A value from outside arrives where it is read, unless that is on both sides.
                both_sides = on_device and value in readers[False]
                if made_on_device[value] != on_device if value in made_on_device else both_sides:
                    yield Copy(value, on_device, its_readers)

    def _operands(self, node: ir.Node) -> Iterator[tuple[int, ir.Value]]:
        inputs = node.inputs[:1] if node.op_type == "CastLike" else node.inputs
        return ((index, self.source(value)) for index, value in enumerate(inputs) if value is not None)


def _does_nothing(node: ir.Node) -> bool:
    if node.op_type in ("Cast", "CastLike"):
        before, after = tensor_dtypes([node.inputs[0], node.outputs[0]])
        return before is not None and before == after
    return node.op_type == "Identity"


def _is_static(value: ir.Value) -> bool:
    return value.shape is not None and value.shape.is_static()


def _could_be_a_shape(value: ir.Value) -> bool:
    is_short = value.shape is not None and _is_static(value) and math.prod(value.shape.numpy()) <= LONGEST_SHAPE
    return is_short and value.dtype == T.INT64


def _is_half(value: ir.Value) -> bool:
    (dtype,) = tensor_dtypes([value])
    return dtype is not None and dtype.is_floating_point() and dtype.bitwidth <= 16
