"""The demand analysis: going back from the outputs, which part of each value is read?"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Generic, TypeVar

import onnx_ir as ir

from exporter.graph.cleanup import is_read, nodes_within
from exporter.graph.matching import attribute, dims_of, integers, number
from exporter.passes.skipping.axes import Axis, has_known_shape, sizes_of
from exporter.passes.skipping.sizes import Size, Sizes

END = 2**63 - 1

Part = TypeVar("Part")  # some places of a value; None stands for all of it
Reads = Sequence[Part | None]  # of each operand


@dataclasses.dataclass
class Demands(Generic[Part]):
    """`partial` nodes need compute only a part of their results. `sinks` make all of theirs from parts of operands."""

    parts: dict[ir.Value, Part | None] = dataclasses.field(default_factory=dict)
    partial: dict[ir.Node, Reads[Part]] = dataclasses.field(default_factory=dict)
    sinks: dict[ir.Node, Reads[Part]] = dataclasses.field(default_factory=dict)

    def part_of(self, node: ir.Node) -> Part | None:
        """The one part that every reader of every result reads."""
        wanted = {self.parts.get(value) for value in node.outputs if is_read(value)}
        return wanted.pop() if len(wanted) == 1 else None

    def downstream_of(self, graph: ir.Graph, starts: Callable[[ir.Node], object]) -> list[ir.Node]:
        """In order, the partial nodes that `starts` picks, and those that read a part from one of them."""
        found: dict[ir.Node | None, None] = {}
        for node in graph:
            if node in self.partial and (starts(node) or any(v.producer() in found for v, _ in self.read_by(node))):
                found[node] = None
        return [node for node in found if node is not None]

    def read_by(self, node: ir.Node) -> Iterator[tuple[ir.Value, Part]]:
        for value, part in zip(node.inputs, self.partial.get(node) or self.sinks.get(node) or (), strict=False):
            if value is not None and part is not None:
                yield value, part


def find_demands(
    graph: ir.Graph,
    sizes: Sizes,
    through: Callable[[ir.Node, Part], Reads[Part] | None],
    as_sink: Callable[[ir.Node], Reads[Part] | None],
    outputs: Mapping[ir.Value, Part] | None = None,
) -> Demands[Part]:
    """A value whose readers want different parts is needed whole, as is an output that `outputs` does not list."""
    demands = Demands[Part]({value: (outputs or {}).get(value) for value in graph.outputs})
    for node in reversed(graph):
        if _asks_known_sizes(node, sizes):
            continue
        if (part := demands.part_of(node)) is not None and (reads := through(node, part)) is not None:
            demands.partial[node] = reads
        elif (reads := as_sink(node)) is not None:
            demands.sinks[node] = reads
        wanted = zip(node.inputs, reads, strict=True) if reads else ((value, None) for value in inputs_within(node))
        for value, part in wanted:
            if value is not None and demands.parts.setdefault(value, part) != part:
                demands.parts[value] = None
    return demands


def _asks_known_sizes(node: ir.Node, sizes: Sizes) -> bool:
    source = node.inputs[0] if node.op_type == "Shape" and not node.domain else None
    return source is not None and has_known_shape(source) and all(map(sizes.knows, sizes_of(source)))


def inputs_within(node: ir.Node) -> Iterator[ir.Value]:
    return (value for inner in nodes_within(node) for value in inner.inputs if value is not None)


def computed_from(graph: ir.Graph, sources: Iterable[ir.Value], *, by_shape: bool = False) -> set[ir.Value]:
    """These values, and all that depend on their elements; with `by_shape`, or on their sizes."""
    found = set(sources)
    for node in graph:
        if (by_shape or node.op_type != "Shape") and not found.isdisjoint(inputs_within(node)):
            found.update(node.outputs)
    return found


def results_of(nodes: Collection[ir.Node]) -> list[ir.Value]:
    return [value for node in nodes for value in node.outputs]


@dataclasses.dataclass(frozen=True)
class Window:
    """`start:stop` along an axis, as Python reads it."""

    axis: Axis
    start: int
    stop: int

    @classmethod
    def taken_by(cls, node: ir.Node) -> Window | None:
        """By `x[:, i]` or `x[:, i:j]`, with constant bounds."""
        if node.domain or node.op_type not in ("Gather", "Slice") or (source := node.inputs[0]) is None:
            return None
        if node.op_type == "Gather":
            if (start := number(node.inputs[1])) is None:
                return None
            index, stop = attribute(node, "axis", 0), start + 1 or END
        else:
            bounds = [integers(bound) or [] for bound in node.inputs[1:]]
            if len(bounds) < 3 or any(len(bound) != 1 for bound in bounds) or bounds[3:] not in ([], [[1]]):
                return None
            start, stop, index = (bound[0] for bound in bounds[:3])
        if not has_known_shape(source) or (dim := dims_of(source)[index]) == 1:
            return None
        return cls(Axis(index % len(dims_of(source)), Size.of(dim)), start, stop)
