"""From the demand on tokens to a plan: what is packed, what goes row by row, and what must be checked at run time."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping, Sequence

import onnx_ir as ir

from exporter.graph.constants import is_constant
from exporter.graph.matching import dims_of, present_inputs
from exporter.passes.skipping.axes import sizes_of
from exporter.passes.skipping.bounds import Bound, Bounds, is_normalized
from exporter.passes.skipping.demand import Window, computed_from, results_of
from exporter.passes.skipping.sizes import ONE, Size
from exporter.passes.skipping.tokens import Mean, Selection, TokenDemands, Tokens

CHECKED_LIMIT = 1e3  # a vector that the weights do not bound is checked against this; past it, nothing is skipped
_VANISHING = 128  # exp(-128) is 0 in float32


@dataclasses.dataclass(frozen=True)
class Plan:
    tokens: TokenDemands
    blocks: Mapping[ir.Node, Sequence[ir.Node]]  # for each node that goes row by row, all that go with it
    depths: Mapping[Mean, float]  # how far below a query's highest bias a key has no weight
    selections: Sequence[Selection | Window]
    checked: Sequence[ir.Value]

    @classmethod
    def of(cls, tokens: TokenDemands) -> Plan | None:
        """None unless skipping is proved to change no output."""
        nodes = set(tokens.nodes)
        means = {node: mean for node, mean in tokens.means.items() if node in nodes}
        sinks = {
            node: value
            for node in tokens.selections
            for value, _ in tokens.demands.read_by(node)
            if value.producer() in nodes
        }
        if not means or (blocks := _blocks(tokens)) is None:
            return None
        bounds, checked = _bounds(tokens, [mean.softmax.node for mean in means.values()])
        depths = {mean: _depth(mean, bounds) for mean in means.values()}
        zeroed = [present_inputs(node)[1] for node in means] + [v for n, v in sinks.items() if n.op_type == "Mul"]
        if not all(map(math.isfinite, [*depths.values(), *(bounds.of(value).peak for value in zeroed)])):
            return None
        return cls(tokens, blocks, depths, [tokens.selections[node] for node in sinks], checked)


def _depth(mean: Mean, bounds: Bounds) -> float:
    """Two scores differ by twice their bound, and each sum may round by as much again. The rest is a margin."""
    scores = mean.softmax.scores
    return 4 * (len(scores) + 1) * sum(bounds.of(term).peak for term in scores) + _VANISHING


def _bounds(tokens: TokenDemands, softmaxes: Sequence[ir.Node]) -> tuple[Bounds, list[ir.Value]]:
    """The list fills as bounds are asked for. That the weights of these softmaxes are finite is proved by `_depth`."""
    within = computed_from(tokens.encoder.graph, results_of(tokens.nodes), by_shape=True)
    weights = set(results_of(softmaxes))
    checked: list[ir.Value] = []

    def given(value: ir.Value) -> Bound | None:
        if value in within:
            return Bound(1) if value in weights else None
        bound = tokens.encoder.bounds.of(value)
        if bound.peak <= CHECKED_LIMIT or is_constant(value) or value.dtype != ir.DataType.FLOAT or not dims_of(value):
            return bound
        if is_normalized(value):  # checking what it comes from proves more
            return None
        checked.append(value)
        return Bound(CHECKED_LIMIT, CHECKED_LIMIT)

    return Bounds(given), checked


def token_width(value: ir.Value, part: Tokens) -> Size | None:
    """The size of each token's vector, if the value is just those, a row or a place after another."""
    if len(part.places) != 1:
        return None
    (places,), total = part.places, Size.of(*dims_of(value))
    strides = {axis.stride(value): axis.size for axis in part.axes}
    width = total // math.prod((axis.size for axis in part.axes), start=ONE)
    is_leading = width in strides and (len(strides) == 1 or width * strides[width] in strides)
    return width if is_leading and not width.names and places.index < len(dims_of(value)) - 1 else None


def is_shared_by_rows(value: ir.Value, part: Tokens) -> bool:
    """Like a table of positions."""
    return part.rows is None and [sizes_of(value)[axis.index] == axis.size for axis in part.places] == [True]


def _blocks(tokens: TokenDemands) -> dict[ir.Node, Sequence[ir.Node]] | None:
    """Nodes go together while their values are in some other form than a vector for each token.

    Such a group goes row by row if it mixes tokens. None if one cannot run in one piece.
    """
    order = {node: at for at, node in enumerate(tokens.encoder.graph)}
    groups = {node: [node] for node in tokens.nodes}
    mixing = groups.keys() & {*tokens.means, *(mean.softmax.node for mean in tokens.means.values())}
    for node in tokens.nodes:
        for value, part in tokens.demands.read_by(node):
            producer, is_packed = value.producer(), token_width(value, part) is not None
            is_packed &= part.rows is not None or tokens.rows == ONE
            if producer is None or producer not in groups or not tokens.part_of(producer).places:
                mixing |= set() if is_packed or is_shared_by_rows(value, part) else {node}
            elif (not is_packed or len(dims_of(value)) > 3) and groups[producer] is not groups[node]:
                groups[producer] += groups[node]
                groups |= dict.fromkeys(groups[node], groups[producer])
            mixing |= {node} if len(part.places) > 1 else set()
    blocks: dict[ir.Node, Sequence[ir.Node]] = {}
    for node in mixing:
        if node not in blocks:
            block = sorted(groups[node], key=order.__getitem__)
            readers = (reader for value in results_of(block) for reader in _readers_beyond(block, value))
            if any(order.get(reader, -1) < order[block[-1]] for reader in readers):
                return None
            blocks |= dict.fromkeys(block, block)
    return blocks


def _readers_beyond(block: Collection[ir.Node], value: ir.Value) -> Iterator[ir.Node]:
    return (reader for reader in value.consumers() if reader not in block and reader.op_type != "Shape")
