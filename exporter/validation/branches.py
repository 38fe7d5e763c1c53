"""Which sides of the model's own branches a call of the file takes, and inputs that may take the others."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass

from exporter.graph.origin import Origin
from exporter.runtime.session import Session
from exporter.validation.inputs.call import Inputs

_SIDES = {"then_branch": True, "else_branch": False}
_MOST_ITERATIONS = 1000  # of a `while` loop, which inputs of our own making may keep going for ever
_MOST_THRESHOLDS = 6
_REACH = 12  # nodes before a condition that are searched for the numbers it compares with


@dataclasses.dataclass(frozen=True)
class Side:
    place: int  # in the counts
    truth: bool
    where: str
    thresholds: tuple[float, ...]

    def __str__(self) -> str:
        return f"the {str(self.truth).lower()} side of {self.where}"


def has_branches(model: ir.Model) -> bool:
    return any(map(_is_users_branch, model.graph.all_nodes()))


class BranchCounter:
    """A copy of the file whose one output counts the runs of each side."""

    def __init__(self, model: ir.Model, provider: str) -> None:
        model = model.clone()
        self.sides: list[Side] = []
        self._size = 2 * sum(map(_is_users_branch, model.graph.all_nodes()))
        self._values = 0
        counts = self._total(model.graph, self._counts_in(model.graph))
        model.graph.outputs.clear()
        model.graph.outputs.append(counts)
        RemoveUnusedNodesPass()(model)
        self._session = Session(model, provider, graph_optimizations=False)

    def taken(self, feeds: Mapping[str, torch.Tensor]) -> set[Side]:
        (counts,) = self._session.run(feeds).values()
        return {side for side in self.sides if counts[side.place]}

    def _counts_in(self, graph: ir.Graph) -> list[ir.Value]:
        """Gives each If and Loop of the graph one more output, with the counts from within it."""
        found = []
        for node in list(graph):
            if node.op_type == "Loop" and node.inputs[0] is None:
                node.replace_input_with(0, self._add(graph, "Constant", [], before=node, value_int=_MOST_ITERATIONS))
            bodies = {
                name: attribute.as_graph()
                for name, attribute in node.attributes.items()
                if attribute.type == ir.AttributeType.GRAPH
            }
            counts = {name: self._counts_in(body) for name, body in bodies.items()}
            if _is_users_branch(node):
                for name, truth in _SIDES.items():
                    counts[name].append(self._constant(bodies[name], len(self.sides)))
                    where = Origin.of(node).source or f"the node {node.name!r}"
                    self.sides.append(Side(len(self.sides), truth, where, _thresholds_of(node)))
            if any(counts.values()) and node.op_type in ("If", "Loop"):
                for name, body in bodies.items():
                    body.outputs.append(self._total(body, counts[name]))
                node.resize_outputs(len(node.outputs) + 1)
                node.outputs[-1].name = self._name()
                found.append(node.outputs[-1])
                if node.op_type == "Loop":  # its iterations are stacked
                    axes = self._add(graph, "Constant", [], value_ints=[0])
                    found[-1] = self._add(graph, "ReduceSum", [found[-1], axes], keepdims=0)
        return found

    def _total(self, graph: ir.Graph, counts: list[ir.Value]) -> ir.Value:
        total = self._add(graph, "Sum", [self._constant(graph, None), *counts])
        total.dtype, total.shape = ir.DataType.FLOAT, ir.Shape([self._size])
        return total

    def _constant(self, graph: ir.Graph, place: int | None) -> ir.Value:
        return self._add(graph, "Constant", [], value=ir.tensor((np.arange(self._size) == place).astype(np.float32)))

    def _add(
        self,
        graph: ir.Graph,
        op_type: str,
        inputs: list[ir.Value],
        before: ir.Node | None = None,
        **attributes: int | list[int] | ir.TensorProtocol,
    ) -> ir.Value:
        name = self._name()
        node = ir.node(op_type, inputs, attributes, name=name, outputs=[ir.Value(name=name)])
        if before is None:
            graph.append(node)
        else:
            graph.insert_before(before, node)
        return node.outputs[0]

    def _name(self) -> str:
        self._values += 1
        return f"branch counts {self._values}"


def thresholds_of(sides: Iterable[Side]) -> list[float]:
    return list(dict.fromkeys(number for side in sides for number in side.thresholds))[:_MOST_THRESHOLDS]


def other_values(inputs: Inputs, thresholds: list[float]) -> Iterator[Inputs]:
    """Each change to all inputs at once, and then to one at a time. Masks and arrays of ids stay as they are."""
    data = {name: tensor for name, tensor in inputs.as_tensors().items() if "mask" not in name and tensor.numel()}
    reals: list[Callable[[torch.Tensor], torch.Tensor]] = [torch.neg, torch.abs, lambda x: -x.abs()]
    reals += [lambda x: x * 8, lambda x: x * (1 / 64)]
    reals += [functools.partial(_beyond, number, sign) for number in thresholds for sign in (1, -1)]
    reals += [torch.zeros_like, lambda x: x * 256]
    counts = dict.fromkeys([*(int(number) + step for number in thresholds for step in (0, 1, -1)), 0, 1, 2])
    changes = [(change, lambda x: x.is_floating_point()) for change in reals]
    changes += [(change, _is_flag) for change in (torch.logical_not, torch.zeros_like, torch.ones_like)]
    changes += [
        (functools.partial(torch.full_like, fill_value=count), _is_count) for count in counts if abs(count) < 128
    ]
    for singly in (False, True):
        for change, applies in changes:
            names = [name for name, tensor in data.items() if applies(tensor)]
            for group in ([[name] for name in names] if len(names) > 1 else []) if singly else filter(None, [names]):
                yield inputs.replaced({name: change(data[name]) for name in group})


def _beyond(threshold: float, sign: int, values: torch.Tensor) -> torch.Tensor:
    step = sign * max(abs(threshold), 1)
    return threshold + step + step * values.abs() / 2


def _is_flag(tensor: torch.Tensor) -> bool:
    return tensor.dtype == torch.bool


def _is_count(tensor: torch.Tensor) -> bool:
    return tensor.numel() == 1 and not (tensor.is_floating_point() or tensor.is_complex() or _is_flag(tensor))


def _is_users_branch(node: ir.Node) -> bool:
    """Lowerings make Ifs too, for cases that the model knows nothing of."""
    return node.op_type == "If" and Origin.of(node).op == "cond"


def _thresholds_of(branch: ir.Node) -> tuple[float, ...]:
    nodes, found = [branch], []
    for node in nodes:
        for value in filter(None, node.inputs):
            if (tensor := ir.convenience.get_const_tensor(value)) is not None:
                is_operand = node.op_type.startswith(("Equal", "Greater", "Less", "Mod", "Div", "Add", "Sub"))
                found += [float(tensor.numpy().item())] if is_operand and tensor.size == 1 else []
            elif (producer := value.producer()) is not None and len(nodes) < _REACH:
                nodes.append(producer)
    return tuple(filter(math.isfinite, found))
