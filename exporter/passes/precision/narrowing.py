"""The mixed-precision pass: bound every value, choose the nodes, give their values exponents, and write them."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Collection, Mapping

import onnx_ir as ir
import torch

from exporter.graph.origin import Origin
from exporter.interface.caches import PAST, PRESENT
from exporter.interface.metadata import UPDATED
from exporter.passes.precision import roles
from exporter.passes.precision.analysis import Analysis, FullRange
from exporter.passes.precision.choosing import Choice, Mode, choose
from exporter.passes.precision.exponents import assign_exponents
from exporter.passes.precision.kept import BY_BUDGET, BY_NAME, KeptModules
from exporter.passes.precision.magnitudes import measure_magnitudes
from exporter.passes.precision.request import Precision
from exporter.passes.precision.roles import constant_behind, float_inputs, op_of
from exporter.passes.precision.writing import Writer
from exporter.passes.serving.rewriting import CONTEXT_LENGTH_KEY

_SLACKS = (None, 2.0**28, 2.0**20)  # from proofs alone to more and more that is assumed
_FEW_PRODUCTS = 6  # so few that a caller's own work outweighs some more launches
_AFFORDABLE = 1.05  # times the nodes of the leanest graph
_PRODUCTS = roles.PRODUCTS | roles.ATTENTIONS


@dataclasses.dataclass(frozen=True)
class Outcome:
    products: int
    half_products: int
    rescaled: int  # of those, how many are scaled to fit in each call
    assumed: int  # and how many have a bound that is assumed
    kept: Mapping[str, Mapping[str, list[str]]]  # what stays in float32: by reason, the ops of each module


@dataclasses.dataclass(frozen=True)
class Narrowing:
    """What was decided for a float32 graph, which stays as it is."""

    precision: Precision
    original: ir.Model
    runnable: ir.Model  # that graph after the remaining passes
    analysis: Analysis
    kept: KeptModules
    restored: Collection[str] = ()

    @property
    def name(self) -> str:
        return self.precision.name

    @property
    def layers(self) -> dict[str, int]:
        """Those that a budget can restore, by the name of their result, with the number of their weights."""
        is_layer = (_PRODUCTS | roles.RECURRENT) - {"GroupQueryAttention"}
        layers = (node for node in self._choice.modes if op_of(node) in is_layer or roles.is_lookup(node))
        return {str(node.outputs[0].name): _weights_of(node) for node in layers}

    def restoring(self, layers: Collection[str]) -> Narrowing:
        return dataclasses.replace(self, restored=layers)

    def model(self) -> ir.Model:
        model = self.original.clone()
        choice, ports = self._choose(model.graph)
        exponents = assign_exponents(model.graph, choice, self.analysis)
        Writer(model, self.precision.dtype, choice, exponents, self.analysis).write(ports)
        return model

    @property
    def leaves_gpu(self) -> bool:
        return any(op_of(node) == "GroupQueryAttention" for node in self._choice.reasons)

    @property
    def outcome(self) -> Outcome:
        choice, nodes = self._choice, self.original.graph.all_nodes()
        products = [node for node in nodes if op_of(node) in _PRODUCTS and roles.float_outputs(node)]
        kept = collections.defaultdict[str, dict[str, list[str]]](dict)
        for node, reason in choice.reasons.items():
            if roles.is_lookup(node) or node.op_type not in (*roles.MOVES, "Cast", "ConstantOfShape", "If", "Loop"):
                ops = kept[reason].setdefault(Origin.of(node).module, [])
                ops += [node.op_type] * (node.op_type not in ops)
        half = [node for node in products if choice.is_half(node)]
        rescaled = sum(mode is Mode.RESCALED for mode in choice.modes.values())
        return Outcome(len(products), len(half) + rescaled, rescaled, sum(map(self._is_assumed, half)), dict(kept))

    @functools.cached_property
    def _choice(self) -> Choice:
        return self._choose(self.original.graph)[0]

    def _choose(self, graph: ir.Graph) -> tuple[Choice, set[ir.Value]]:
        def held(node: ir.Node) -> str | None:
            return BY_NAME if self.kept.holds(node) else BY_BUDGET if node.outputs[0].name in self.restored else None

        ports = self._half_ports(graph)
        return choose(graph, self.analysis, held, ports), ports

    def _half_ports(self, graph: ir.Graph) -> set[ir.Value]:
        """A serving file's cache is its attention's own memory, so it has that op's dtype."""
        ports = {port for port in (*graph.inputs, *graph.outputs) if roles.is_float32(port)}
        if self.precision.narrows_ports:
            state = [str(value.name) for value in graph.inputs if value.is_initializer()]
            wide = {*self.precision.wide_ports, *state, *(name + UPDATED for name in state)}
            return {port for port in ports if port.name not in wide}
        is_serving = CONTEXT_LENGTH_KEY in self.original.metadata_props
        return {port for port in ports if is_serving and str(port.name).startswith((PAST, PRESENT))}

    def _is_assumed(self, product: ir.Node) -> bool:
        values = (*float_inputs(product).values(), product.outputs[0])
        is_assumed = any(self.analysis.range_of(x).is_assumed for x in values if constant_behind(x) is None)
        return is_assumed or (op_of(product) in roles.ATTENTIONS and not self.analysis.scores_are_proved(product))


def plan_narrowing(
    model: ir.Model, runnable: ir.Model, precision: Precision, kept: KeptModules, example: Mapping[str, torch.Tensor]
) -> Narrowing:
    """It assumes nothing, unless that would cost many launches."""
    if not precision.has_short_range:
        return Narrowing(precision, model, runnable, FullRange(), kept)
    measured, costs = measure_magnitudes(runnable, example), []
    for slack in _SLACKS:
        plan = Narrowing(precision, model, runnable, Analysis(model.graph, measured, slack), kept)
        outcome = plan.outcome
        if not plan.leaves_gpu and (outcome.products <= _FEW_PRODUCTS or not measured):
            return plan
        costs.append((plan, (plan.leaves_gpu, _launches(plan.model()))))
    leaves_gpu, fewest = min(cost for _, cost in costs)
    return next(plan for plan, cost in costs if cost <= (leaves_gpu, fewest * _AFFORDABLE))


def _launches(model: ir.Model) -> int:
    """Roughly: the nodes that compute floating-point numbers."""
    views = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
    nodes = (node for node in model.graph.all_nodes() if node.op_type not in views)
    return sum(node.outputs[0].dtype is not None and node.outputs[0].dtype.is_floating_point() for node in nodes)


def _weights_of(node: ir.Node) -> int:
    constants = filter(None, map(constant_behind, float_inputs(node).values()))
    return sum(constant.const_value.size for constant in constants if constant.const_value is not None)
