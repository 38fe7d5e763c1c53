"""Which nodes need work only on the tokens that matter in each row, and what tells those from the padding."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Literal

import onnx_ir as ir

from exporter.graph.matching import attribute, behind, dims_of, made_by, present_inputs
from exporter.passes.skipping.axes import Axis, has_known_shape, operand_axes, sizes_of, weight_of
from exporter.passes.skipping.bounds import Bounds
from exporter.passes.skipping.demand import Demands, Reads, Window, computed_from, find_demands, results_of
from exporter.passes.skipping.hiding import MaskedSoftmax
from exporter.passes.skipping.sizes import ONE, Size, Sizes


@dataclasses.dataclass(frozen=True)
class Tokens:
    """The part of a value that lies, along each of the `places` axes, within the span of its row."""

    rows: Axis | None  # None if all rows share the value, or if there is just one
    places: frozenset[Axis]

    @property
    def axes(self) -> list[Axis]:
        return [*filter(None, [self.rows]), *self.places]


@dataclasses.dataclass(frozen=True)
class Selection:
    """A node that reads only some tokens: where `by` is other than 0, where it is 0, or those that it lists."""

    part: Tokens
    by: ir.Value
    reads: Literal["nonzero", "zero", "listed"]


@dataclasses.dataclass(frozen=True)
class Mean:
    softmax: MaskedSoftmax
    skips_queries: bool  # or else it has them all


class Encoder:
    """What the analysis needs to know of a graph whatever its axes of rows and tokens are."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph, self.sizes, self.bounds = graph, Sizes(graph), Bounds()
        self.late = computed_from(graph, results_of([node for node in graph if weight_of(node)]), by_shape=True)
        given = computed_from(graph, graph.inputs)
        found = ((node, MaskedSoftmax.read_by(node, self.late, self.bounds)) for node in graph)
        self.means = {product: softmax for product, softmax in found if softmax is not None}
        self._lengths = {sizes_of(softmax.mask)[-1] for softmax in self.means.values() if softmax.mask in given}

    def batches(self) -> list[tuple[Size, Size]]:
        """The rows and the length of each input whose tokens are the keys of a masked attention."""
        leading = (sizes_of(value)[:2] for value in self.graph.inputs if has_known_shape(value))
        pairs = (pair if pair[1] in self._lengths else pair[::-1] for pair in leading if len(pair) == 2)
        found = {length: rows for rows, length in reversed(list(pairs)) if length in self._lengths - {ONE}}
        return [(rows, length) for length, rows in reversed(found.items()) if self.sizes.knows(rows * length)]


class TokenDemands:
    """The demand analysis for one batch. The outputs that are `given_up` count as read only at real tokens."""

    def __init__(self, encoder: Encoder, rows: Size, length: Size, given_up: Iterable[ir.Value] = ()) -> None:
        self.encoder, self.rows, self.length = encoder, rows, length
        self.means: dict[ir.Node, Mean] = {}  # the products that skip hidden keys
        self.selections: dict[ir.Node, Selection | Window] = {}
        self._softmaxes: set[ir.Node] = set()
        outputs = {value: part for value in given_up if (part := next(self.layouts_of(value), None))}
        self.demands: Demands[Tokens] = find_demands(
            encoder.graph, encoder.sizes, self._through, self._as_sink, outputs
        )
        self._with_few_queries = self.means.keys() & self.demands.sinks.keys()
        for product in self._with_few_queries:  # they go row by row
            self.demands.partial[product] = self.demands.sinks.pop(product)

    @functools.cached_property
    def nodes(self) -> list[ir.Node]:
        """Those that skip places: from the first products with a weight on."""
        return self.demands.downstream_of(self.encoder.graph, weight_of)

    @property
    def weight_count(self) -> int:
        return sum(Size.of(*dims_of(weight)).number for weight in map(weight_of, self.nodes) if weight is not None)

    def part_of(self, node: ir.Node) -> Tokens:
        """Of the results of one of `nodes`."""
        part = self._rows_of(node) if node in self._with_few_queries else self.demands.part_of(node)
        assert part is not None
        return part

    def layouts_of(self, value: ir.Value) -> Iterator[Tokens]:
        """As a batch of token vectors, with the rows or with the tokens first."""
        sizes = sizes_of(value) if has_known_shape(value) else []
        for rows, places in ((0, 1), (1, 0)):
            if len(sizes) > 2 and (sizes[rows], sizes[places]) == (self.rows, self.length):
                yield Tokens(
                    None if self.rows == ONE else Axis(rows, self.rows), frozenset([Axis(places, self.length)])
                )

    def _is_of_rows(self, part: Tokens) -> bool:
        return bool(part.places) and (part.rows is not None or self.rows == ONE)

    def _rows_of(self, product: ir.Node) -> Tokens:
        rows = None if self.rows == ONE else Axis(0, self.rows, sizes_of(product.outputs[0])[0] // self.rows)
        return Tokens(rows, frozenset())

    def _through(self, node: ir.Node, part: Tokens) -> Reads[Tokens] | None:
        if not self._is_of_rows(part):
            return None
        if node in self._softmaxes:
            return [part] if self._has_queries_in_rows(node.outputs[0], part) else None
        reads = self._operand_parts(node, part)
        return reads and (self._without_hidden_keys(node, reads) or reads)

    def _has_queries_in_rows(self, weights: ir.Value, part: Tokens) -> bool:
        """[rows, ..., queries, keys], which is how the mask will be read."""
        sizes = sizes_of(weights)
        queries, keys = (Axis(len(sizes) - back, self.length) for back in (2, 1))
        is_first = part.rows is None or (part.rows.index == 0 and part.rows.inner * self.rows == sizes[0])
        is_whole = all(sizes[axis.index] == self.length for axis in part.places)
        return is_first and is_whole and part.places in ({keys}, {queries, keys})

    def _operand_parts(self, node: ir.Node, part: Tokens) -> Reads[Tokens] | None:
        found = {axis: operand_axes(node, axis, self.encoder.sizes) for axis in part.axes}
        followed = {axis: operands for axis, operands in found.items() if operands is not None}
        if len(followed) < len(found):
            return None
        reads = [
            Tokens(
                part.rows and followed[part.rows][at], frozenset(filter(None, (followed[a][at] for a in part.places)))
            )
            for at in range(len(node.inputs))
        ]
        return [read if read.axes else None for read in reads]

    def _without_hidden_keys(self, node: ir.Node, reads: Reads[Tokens]) -> Reads[Tokens] | None:
        """A mean by masked weights reads only the keys that are shown."""
        softmax = self.encoder.means.get(node)
        if softmax is None or sizes_of(softmax.mask)[-1] != self.length:
            return None
        if not all(map(self.encoder.sizes.knows, sizes_of(softmax.mask))):
            return None
        (weights, values), nothing = present_inputs(node), Tokens(None, frozenset())
        if not has_known_shape(weights) or not has_known_shape(values) or len(dims_of(values)) < 2:
            return None
        keys = Axis(len(dims_of(weights)) - 1, self.length), Axis(len(dims_of(values)) - 2, self.length)
        given = [read or nothing for read in reads]
        narrowed = [Tokens(read.rows, read.places | {axis}) for read, axis in zip(given, keys, strict=True)]
        if (part := self._part_of_softmax(weights, narrowed[0], softmax)) is None:
            return None
        self.means[node] = Mean(softmax, skips_queries=len(part.places) == 2)
        self._softmaxes.add(softmax.node)
        return narrowed

    def _part_of_softmax(self, weights: ir.Value, part: Tokens, softmax: MaskedSoftmax) -> Tokens | None:
        while (view := weights.producer()) is not None and view is not softmax.node:
            if (reads := self._operand_parts(view, part)) is None or reads[0] is None:
                return None
            weights, part = present_inputs(view)[0], reads[0]
        return part if self._is_of_rows(part) and self._has_queries_in_rows(weights, part) else None

    def _as_sink(self, node: ir.Node) -> Reads[Tokens] | None:
        if node in self.encoder.means:
            return self._attention_of_few_queries(node)
        for at, value in enumerate(node.inputs):
            for part in self.layouts_of(value) if value is not None and value in self.encoder.late else ():
                if (selection := self._selection(node, at, part)) is not None:
                    self.selections[node] = selection
                    return [part if index == at else None for index in range(len(node.inputs))]
        return None

    def _attention_of_few_queries(self, product: ir.Node) -> Reads[Tokens] | None:
        result = product.outputs[0]
        if not has_known_shape(result) or len(dims_of(result)) < 3 or not self.rows.divides(sizes_of(result)[0]):
            return None
        is_few = not self.length.divides(sizes_of(result)[-2])
        reads = self._operand_parts(product, self._rows_of(product)) if is_few else None
        return reads and self._without_hidden_keys(product, reads)

    def _selection(self, node: ir.Node, at: int, part: Tokens) -> Selection | Window | None:
        if (window := Window.taken_by(node)) is not None:
            return window if at == 0 and window.axis in part.places else None
        if at == 0 and made_by(node.outputs[0], "GatherND") and not attribute(node, "batch_dims"):
            pairs = present_inputs(node)[1]
            is_usable = dims_of(pairs)[-1:] == (2,) and pairs not in self.encoder.late
            return Selection(part, pairs, "listed") if is_usable else None
        if node.domain or (node.op_type, at) not in (("Mul", 0), ("Mul", 1), ("Where", 1), ("Where", 2)):
            return None
        by = present_inputs(node)[1 - at if node.op_type == "Mul" else 0]
        # A Cast keeps a zero. It may make one too, which `masked_fill` would read as the other side.
        by = behind(by, "Expand", *["Cast"] * (node.op_type == "Mul"))
        rank = len(dims_of(node.inputs[at]))
        is_per_token = part in self.layouts_of(by) and dims_of(by)[2:] == (1,) * (rank - 2)
        is_usable = is_per_token and by not in self.encoder.late and len(dims_of(node.outputs[0])) == rank
        return Selection(part, by, "zero" if at == 2 else "nonzero") if is_usable else None
