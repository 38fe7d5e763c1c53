"""The power of two by which each half-precision value is stored.

Values that meet in a sum share one, as all of a residual stream does. Weights take it up on the way in, and a norm's
epsilon on the way out, so a stream that could overflow is made to fit without one more node.
"""

from __future__ import annotations

import dataclasses

import onnx_ir as ir

from exporter.passes.precision import roles
from exporter.passes.precision.analysis import Analysis, Window
from exporter.passes.precision.choosing import Choice, data_window, factor_window, is_bilinear
from exporter.passes.precision.roles import constant_behind, data_inputs, float_inputs, float_outputs, op_of


@dataclasses.dataclass(frozen=True)
class Exponents:
    """A node reads and makes value / 2**exponent. What is not listed has the exponent 0."""

    inputs: dict[int, int]
    outputs: dict[int, int]


@dataclasses.dataclass(eq=False)
class _Group:
    window: Window
    members: list[ir.Value]
    is_read_unscaled: bool = False
    wish: int | None = None

    @property
    def exponent(self) -> int:
        return self.window.preferred if self.wish is None else self.wish


def assign_exponents(graph: ir.Graph, choice: Choice, analysis: Analysis) -> dict[ir.Node, Exponents]:
    nodes = [node for node in graph.all_nodes() if choice.is_half(node)]
    solver = _Solver(analysis)
    for node in nodes:
        solver.join(node)
    for node in filter(is_bilinear, reversed(nodes)):
        solver.pass_back(node)
    return {node: solver.settle(node) for node in nodes}


class _Solver:
    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        self._groups: dict[ir.Value, _Group] = {}
        self._of_node: dict[ir.Node, ir.Value] = {}  # a member of the group at whose exponent it works
        self._stored: dict[ir.Value, int] = {}

    def join(self, node: ir.Node) -> None:
        """Groups that no one exponent suits stay apart, with a multiplication between them."""
        op = op_of(node)
        if not is_bilinear(node) and op not in roles.HOMOGENEOUS | roles.NORMS:
            for value in (*float_inputs(node).values(), *float_outputs(node)):
                self._group(value).is_read_unscaled = True
            return
        if op in roles.NORMS:
            self._group(node.outputs[0]).is_read_unscaled = True
        results = node.outputs[3:] if op in roles.NORMS else float_outputs(node)
        members = [*results] or [ir.Value()]
        group = _Group(data_window(node, self._analysis), members)
        self._groups |= dict.fromkeys(members, group)
        self._of_node[node] = members[0]
        for operand in () if is_bilinear(node) else data_inputs(node).values():
            if constant_behind(operand) is None and (other := self._group(operand)) is not group:
                group = self._merged(other, group) if group.window & other.window else group

    def pass_back(self, product: ir.Node) -> None:
        """Where a result is to be smaller than its factors make it, an earlier weight may see to that."""
        factors = [float_inputs(product)[index] for index in (0, 1)]
        groups = [self._group(factor) for factor in factors if constant_behind(factor) is None]
        weights = (factor_window(factor, self._analysis) for factor in factors if constant_behind(factor) is not None)
        reached = sum(group.exponent for group in groups) + sum(window.highest for window in weights)
        missing = self._group(product.outputs[0]).exponent - reached
        for group in groups:
            if missing > 0 and not group.is_read_unscaled:
                before, group.wish = group.exponent, group.window.nearest(group.exponent + missing)
                missing -= group.exponent - before

    def settle(self, node: ir.Node) -> Exponents:
        if node not in self._of_node:
            exponents = Exponents({}, {})
        elif is_bilinear(node):
            exponents = self._of_product(node)
        else:
            exponent = self._group(self._of_node[node]).exponent
            if (table := constant_behind(node.inputs[0])) is not None and roles.is_lookup(node):
                exponent = self._analysis.window_of(table).preferred
            outputs = [3] if op_of(node) in roles.NORMS else range(len(node.outputs))
            exponents = Exponents(dict.fromkeys(data_inputs(node), exponent), dict.fromkeys(outputs, exponent))
        self._stored |= {value: exponents.outputs.get(index, 0) for index, value in enumerate(node.outputs)}
        return exponents

    def _of_product(self, node: ir.Node) -> Exponents:
        """A weight moves to give the wished exponent. Another factor moves only as far as it must."""
        operands = float_inputs(node)
        windows = [factor_window(operands[index], self._analysis) for index in (0, 1)]
        chosen = [
            window.nearest(self._stored.get(operands[index], window.preferred)) for index, window in enumerate(windows)
        ]
        weights = [index for index in (1, 0) if constant_behind(operands[index]) is not None]
        for index in weights:
            chosen[index] = windows[index].nearest(self._group(node.outputs[0]).exponent - chosen[1 - index])
        goal = (data_window(node, self._analysis) & (windows[0] + windows[1])).nearest(sum(chosen))
        for index in (*weights, 0, 1):
            chosen[index] = windows[index].nearest(goal - chosen[1 - index])
        return Exponents(dict.fromkeys(operands, goal) | dict(enumerate(chosen)), {0: goal})

    def _group(self, value: ir.Value) -> _Group:
        if value not in self._groups:
            self._groups[value] = _Group(self._analysis.window_of(value), [value])
        return self._groups[value]

    def _merged(self, group: _Group, other: _Group) -> _Group:
        group.window &= other.window
        group.is_read_unscaled |= other.is_read_unscaled
        group.members += other.members
        self._groups |= dict.fromkeys(other.members, group)
        return group
