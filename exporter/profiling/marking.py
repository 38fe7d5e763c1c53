"""Following a file's nodes through ONNX Runtime's optimizations.

A fused node has no metadata, but its name or the names of its outputs are made from those of the nodes that it
replaced. So the profiled copy of a file has a mark, such as `@12@`, for the name of each node and of its outputs.
"""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator

import onnx
import onnx_ir as ir

from exporter.cuda.partitioning import Partition
from exporter.cuda.placement import source_of, typed_and_flat
from exporter.files import protos
from exporter.graph.guards import GUARD_PREFIX, is_named_as_guard
from exporter.profiling.modules import common_module, module_of
from exporter.profiling.work import is_product

_LOCATION = re.compile(r"([^/\\]+?:\d+)(?::|$)")
_MARK = re.compile(r"@(\d+)@")


@dataclasses.dataclass(frozen=True)
class FileNode:
    name: str
    op_type: str
    module: str | None
    source: str | None
    on_cuda: str | None
    guard: str | None
    producers: tuple[int, ...]  # the numbers of the nodes that it reads


@dataclasses.dataclass(frozen=True)
class Attribution:
    """What a node of the optimized graph stands for."""

    nodes: tuple[FileNode, ...] = ()
    principal: FileNode | None = None  # of those, the one that does the work; for an added node, a neighbour's
    module: str | None = None


class MarkedModel:
    def __init__(self, model: ir.Model) -> None:
        """Takes the model over, and renames all that is in it."""
        self.model = typed_and_flat(model, shared=False)
        graph, places = self.model.graph, Partition(self.model).places
        numbers = {node: number for number, node in enumerate(graph.all_nodes())}
        self._nodes = [
            FileNode(
                node.name or node.op_type,
                node.op_type,
                module_of(node),
                _file_and_line(source_of(node)),
                places[node].name.lower() if node in places else None,
                (node.name or "").removeprefix(GUARD_PREFIX) if is_named_as_guard(node) else None,
                tuple(numbers[producer] for producer in node.predecessors()),
            )
            for node in numbers
        ]
        inputs = {value.name or "": value for value in graph.inputs}
        _rename(graph, numbers)
        self.input_names = {name: value.name or "" for name, value in inputs.items()}

    def attributions(self, optimized: onnx.ModelProto) -> Iterator[tuple[onnx.NodeProto, Attribution]]:
        """For each node of what ONNX Runtime made of the marked model."""
        graphs = [body for body in protos.bodies(optimized) if isinstance(body, onnx.GraphProto)]
        seeds = [[self._seeds(node) for node in graph.node] for graph in graphs]
        taken = {number for of_graph in seeds for of_node in of_graph for number in of_node}
        taken.update(_marks_in(tensor.name for graph in graphs for tensor in graph.initializer))  # folded
        for graph, of_graph in zip(graphs, seeds, strict=True):
            found = [self._attribution(node, own, taken) for node, own in zip(graph.node, of_graph, strict=True)]
            _lend_to_added_nodes(graph, found)
            yield from zip(graph.node, found, strict=True)

    def _seeds(self, node: onnx.NodeProto) -> list[int]:
        """The nodes of the file that it certainly computes."""
        named = _marks_in([node.name])
        exact = _marks_in(name for name in node.output if _MARK.match(name))
        if not exact and node.op_type in ("Cast", "Transpose", "MemcpyFromHost", "MemcpyToHost"):
            named = [number for number in named if self._nodes[number].op_type == node.op_type]  # or it was added
        return list(dict.fromkeys([*named, *exact])) or _marks_in(node.output)

    def _attribution(self, node: onnx.NodeProto, seeds: list[int], taken: set[int]) -> Attribution:
        """A fusion replaces the nodes that lead to its outputs, back to those that other nodes compute."""
        numbers, pending = set(seeds), [*seeds]
        is_unfused = len(seeds) == 1 and self._nodes[seeds[0]].op_type == node.op_type
        while pending and not is_unfused:
            if (current := self._nodes[pending.pop()]).op_type != node.op_type:
                pending += (fresh := [number for number in current.producers if number not in taken])
                numbers.update(fresh)
                taken.update(fresh)
        if not (nodes := tuple(self._nodes[number] for number in sorted(numbers))):
            return Attribution()
        products = [member for member in nodes if is_product(member.op_type)] if is_product(node.op_type) else []
        workers = products or [member for member in nodes if member.op_type in node.op_type][-1:] or [nodes[-1]]
        modules = [worker.module for worker in workers if worker.module is not None]
        modules = modules or [member.module for member in nodes if member.module is not None]
        return Attribution(nodes, workers[-1], common_module(modules) if modules else None)


def _file_and_line(source: str) -> str | None:
    """Without a folder or the line's text, so that the files of different exporters agree."""
    found = _LOCATION.search(source)
    return found[1] if found else source or None


def _marks_in(names: Iterable[str]) -> list[int]:
    return [int(number) for name in names for number in _MARK.findall(name)]


def _rename(graph: ir.Graph, numbers: dict[ir.Node, int]) -> None:
    """No name of the user's is left, since ONNX Runtime's profiler writes names into JSON as they are."""
    names = (f"given_{number}" for number in itertools.count())
    for owner in (graph, *graph.subgraphs()):
        weights = list(owner.initializers.values())
        owner.initializers.clear()
        for value in dict.fromkeys((*owner.inputs, *weights)):
            value.name = next(names)
        for weight in weights:
            owner.initializers.add(weight)
    for node, number in numbers.items():
        node.name = f"@{number}@"
        for index, value in enumerate(node.outputs):
            value.name = value.name and f"@{number}@{index}"


def _lend_to_added_nodes(graph: onnx.GraphProto, found: list[Attribution]) -> None:
    """A Reshape, a Cast or a change of layout counts for the node that it serves, or else the one before it."""
    producers = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    edges = [
        (producers[name], index) for index, node in enumerate(graph.node) for name in node.input if name in producers
    ]
    for borrower, lender in (*reversed(edges), *((reader, producer) for producer, reader in edges)):
        if found[borrower].principal is None:
            found[borrower] = dataclasses.replace(found[lender], nodes=())
