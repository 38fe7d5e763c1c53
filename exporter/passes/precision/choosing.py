"""Which nodes run in half precision.

A product does, unless something magnifies its rounding. Another node does only between half-precision neighbours, where
that saves casts, and only if float16 holds all that it can read and make.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Collection, Mapping

import onnx_ir as ir

from exporter.graph.cleanup import is_read
from exporter.graph.matching import made_by
from exporter.interface.metadata import UPDATED
from exporter.passes.precision import roles
from exporter.passes.precision.analysis import ANYWHERE, UNSCALED, Analysis, Window
from exporter.passes.precision.bounds import weight_matrix
from exporter.passes.precision.norms import SpelledNorm
from exporter.passes.precision.roles import constant_behind, data_inputs, float_inputs, float_outputs, is_large, op_of

UNBOUNDED = "as nothing bounds its values"
OUT_OF_RANGE = "as its values may not fit float16"
MAGNIFIED = "as a later op would magnify its rounding"
SENSITIVE = "as the op is not safe in half precision"

_PASS_MAGNIFICATION = (roles.HOMOGENEOUS - roles.POOLS - {"ReduceSum"}) | {"Mul", "Pow", "Sqrt"}
_LAYERS = roles.PRODUCTS | roles.ATTENTIONS


class Mode(enum.Enum):
    HALF = enum.auto()
    RESCALED = enum.auto()  # a product in half precision, on an operand that is scaled to fit in each call
    HALF_WEIGHTS = enum.auto()  # in float32, on weights that are stored in half precision


class Need(enum.IntEnum):
    """How exact the readers of a value need it to be."""

    ROUNDED = 0
    EXACT = 1  # in float32 from the last product on
    MAGNIFIED = 2  # that product too


@dataclasses.dataclass
class Choice:
    modes: dict[ir.Node, Mode]
    reasons: dict[ir.Node, str]  # why a node stays in float32, unless it is only that its neighbours do
    norms: Mapping[ir.Node, SpelledNorm]  # by each of their nodes
    needs: Mapping[ir.Value, Need]

    def is_half(self, node: ir.Node | None) -> bool:
        return node is not None and self.modes.get(node) is Mode.HALF


def choose(
    graph: ir.Graph, analysis: Analysis, held: Callable[[ir.Node], str | None], half_ports: Collection[ir.Value]
) -> Choice:
    """`held` says why a node is to stay as it is, if it is."""
    nodes = [node for node in graph.all_nodes() if float_outputs(node) and constant_behind(node.outputs[0]) is None]
    found = (SpelledNorm.ending_at(node) for node in nodes)
    norms = {node: norm for norm in found if norm is not None for node in norm.nodes}
    choice = Choice({}, {}, norms, _needs(graph, norms))
    for node in nodes:
        # CUDA has GroupQueryAttention in half precision only.
        reason = None if op_of(node) == "GroupQueryAttention" else held(node)
        reason = reason or _obstacle(node, choice, analysis)
        if reason is None:
            choice.modes[node] = Mode.HALF
        elif reason in (UNBOUNDED, OUT_OF_RANGE) and _can_be_rescaled(node, analysis):
            choice.modes[node] = Mode.RESCALED
        else:
            choice.reasons[node] = reason
            if reason in (UNBOUNDED, OUT_OF_RANGE, SENSITIVE) and narrow_weights(node, analysis):
                choice.modes[node] = Mode.HALF_WEIGHTS
    between = [
        node for node in nodes if choice.is_half(node) and op_of(node) not in _LAYERS and not roles.is_lookup(node)
    ]
    for node in between:
        if not any(_is_made_half(value, choice, half_ports) for value in float_inputs(node).values()):
            del choice.modes[node]
    for node in reversed(between):
        is_wanted = any(_is_read_half(value, choice, half_ports) for value in node.outputs)
        if not is_wanted and not _ends_a_norm(node, choice):
            choice.modes.pop(node, None)
    return choice


def factor_window(operand: ir.Value, analysis: Analysis) -> Window:
    """A weight with several readers is stored once, so at one exponent."""
    window, constant = analysis.window_of(operand), constant_behind(operand)
    if window and constant is not None and is_large(constant) and len(constant.uses()) + len(operand.uses()) > 2:
        return Window(window.preferred, window.preferred)
    return window


def data_window(node: ir.Node, analysis: Analysis) -> Window:
    """The exponents at which a homogeneous op or a norm can work, or a product can give its result."""
    op, window = op_of(node), ANYWHERE
    terms = list(float_inputs(node).values())[2:] if is_bilinear(node) else list(data_inputs(node).values())
    for term in terms:
        window &= analysis.window_of(term).without_overflow
    results = node.outputs[3:] if op in roles.SKIP_NORMS else terms if op in roles.NORMS else node.outputs
    for result in filter(roles.is_float32, results):
        window &= analysis.window_of(result)
    return window


def is_bilinear(node: ir.Node) -> bool:
    return op_of(node) in roles.PRODUCTS or op_of(node) == "Mul"


def narrow_weights(node: ir.Node, analysis: Analysis) -> list[int]:
    """The inputs of a float32 node that can be stored in half precision all the same."""
    if op_of(node) not in roles.PRODUCTS | roles.RECURRENT:
        return []
    constants = {index: constant_behind(value) for index, value in float_inputs(node).items()}
    return [index for index, found in constants.items() if found and is_large(found) and 0 in analysis.window_of(found)]


def _obstacle(node: ir.Node, choice: Choice, analysis: Analysis) -> str | None:
    op, results = op_of(node), float_outputs(node)
    need = max(choice.needs.get(result, Need.ROUNDED) for result in results)
    is_layer = op in _LAYERS or roles.is_lookup(node)
    if need >= (Need.MAGNIFIED if is_layer else Need.EXACT):
        return MAGNIFIED
    if node in choice.norms or not _has_half_form(node):
        return SENSITIVE
    if _fits(node, analysis):
        return None
    values = [*float_inputs(node).values(), *filter(is_read, results)]
    return OUT_OF_RANGE if all(analysis.range_of(constant_behind(x) or x).is_bounded for x in values) else UNBOUNDED


def _has_half_form(node: ir.Node) -> bool:
    op, operands = op_of(node), float_inputs(node)
    if is_bilinear(node):
        return 0 in operands and 1 in operands and (op != "Einsum" or len(operands) == 2)
    if op == "Div":
        return constant_behind(node.inputs[1]) is not None
    if op in roles.NORMS:  # its statistics stay float32
        return not any(map(is_read, node.outputs[1:3]))
    return op in roles.HOMOGENEOUS | roles.ACTIVATIONS | roles.ATTENTIONS and bool(operands)


def _fits(node: ir.Node, analysis: Analysis) -> bool:
    op, operands = op_of(node), float_inputs(node)
    if is_bilinear(node):
        first, second = (factor_window(operands[index], analysis) for index in (0, 1))
        return bool((first + second) & data_window(node, analysis))
    if op in roles.HOMOGENEOUS or op in roles.NORMS:
        parameters = [value for index, value in operands.items() if index not in data_inputs(node) and op != "Resize"]
        unscaled = [*parameters, *node.outputs[: op in roles.NORMS]]
        return bool(data_window(node, analysis)) and all(_fits_unscaled(value, node, analysis) for value in unscaled)
    unscaled = [value for index, value in operands.items() if index != roles.bias_index(node)]
    fits = all(_fits_unscaled(value, node, analysis) for value in (*unscaled, *filter(is_read, float_outputs(node))))
    return fits and (op not in roles.ATTENTIONS or analysis.scores_fit(node))


def _fits_unscaled(value: ir.Value, node: ir.Node, analysis: Analysis) -> bool:
    window, constant = analysis.window_of(value), constant_behind(value)
    is_divisor = value is node.inputs[-1] and op_of(node) in ("BatchNormalization", "Div")
    if is_divisor and window != UNSCALED:  # no element of it may vanish
        return 0 in window and abs(analysis.range_of(constant or value)).low.min() >= 2**-14
    is_offset = constant is not None and analysis.window_of(node.outputs[0]).highest >= 0  # so it may vanish
    return 0 in (window.without_overflow if is_offset else window)


def _can_be_rescaled(node: ir.Node, analysis: Analysis) -> bool:
    weight = node.inputs[1] if op_of(node) in roles.PRODUCTS else None
    return weight is not None and weight_matrix(node) is not None and bool(analysis.window_of(weight))


def _is_made_half(value: ir.Value, choice: Choice, half_ports: Collection[ir.Value]) -> bool:
    producer = value.producer()
    if producer is not None and (norm := choice.norms.get(producer)) is not None and norm.epsilon is not None:
        return _is_made_half(norm.x, choice, half_ports)  # ONNX Runtime fuses it with a cast at each end
    return value in half_ports if producer is None else choice.is_half(producer)


def _is_read_half(value: ir.Value, choice: Choice, half_ports: Collection[ir.Value]) -> bool:
    readers = value.consumers()
    is_normalized = any(reader in choice.norms and choice.norms[reader].epsilon for reader in readers)
    return value in half_ports or is_normalized or any(map(choice.is_half, readers))


def _ends_a_norm(node: ir.Node, choice: Choice) -> bool:
    is_weighted = op_of(node) == "Mul" and any(made_by(x, "Div") in choice.norms for x in node.inputs)
    return is_weighted or op_of(node) in roles.NORMS


def _needs(graph: ir.Graph, norms: Mapping[ir.Node, SpelledNorm]) -> dict[ir.Value, Need]:
    """What is carried to another call or iteration is exact too, or its errors would add up."""
    needs = {value: Need.EXACT for value in graph.outputs if str(value.name).endswith(UPDATED)}
    needs |= {value: Need.EXACT for body in graph.subgraphs() for value in body.outputs}
    for node in reversed(list(graph.all_nodes())):
        for index, value in float_inputs(node).items():
            needs[value] = max(
                needs.get(value, Need.ROUNDED), Need.ROUNDED if node in norms else _need(node, index, needs)
            )
    return needs


def _need(node: ir.Node, index: int, needs: Mapping[ir.Value, Need]) -> Need:
    op, result = op_of(node), node.outputs[0].dtype
    is_truncated = op == "Cast" and result is not None and result.is_integer()
    if op in roles.MAGNIFYING or is_truncated or (op, index) == ("Div", 1):
        return Need.MAGNIFIED
    if op in roles.COMPARING or index == roles.bias_index(node):
        return Need.EXACT
    if op in roles.SKIP_NORMS:
        return needs.get(node.outputs[-1], Need.ROUNDED) if len(node.outputs) > 3 else Need.ROUNDED
    if op in _LAYERS or op in roles.NORMS:
        return Need.ROUNDED
    need = max(needs.get(value, Need.ROUNDED) for value in node.outputs)
    return need if op in _PASS_MAGNIFICATION else min(need, Need.EXACT)
