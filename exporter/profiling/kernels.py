"""From the profiler's calls to the cost of each node of the optimized graph."""

from __future__ import annotations

import collections
import dataclasses
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence

import onnx
import onnx_ir as ir

from exporter.files import protos
from exporter.profiling.events import Call
from exporter.profiling.marking import Attribution
from exporter.profiling.results import Cost, Kernel
from exporter.profiling.work import Operand, bytes_of, flops_of
from exporter.runtime.signature import describe

_DTYPE_NAMES = {"float": "float32", "double": "float64"}


@dataclasses.dataclass
class _Tally:
    """Of one node."""

    node: onnx.NodeProto
    attribution: Attribution
    bodies: list[dict[str, _Tally]]
    seconds: list[float] = dataclasses.field(default_factory=list)  # for each run that called it
    calls: list[Call] = dataclasses.field(default_factory=list)  # in the last of those


def weights_of(optimized: onnx.ModelProto) -> dict[str, Operand]:
    graphs = (body for body in protos.bodies(optimized) if isinstance(body, onnx.GraphProto))
    tensors = (tensor for graph in graphs for tensor in graph.initializer)
    return {tensor.name: _operand(ir.DataType(tensor.data_type).name.lower(), tensor.dims) for tensor in tensors}


def kernels_of(
    optimized: onnx.ModelProto,
    attributions: Iterable[tuple[onnx.NodeProto, Attribution]],
    runs: Iterable[list[Call]],
    overhead: float,
) -> list[Kernel]:
    """A node's time is its median over the runs, less the `overhead` of the profiler for each call."""
    pairs = list(attributions)  # they keep the nodes, and so their ids, alive
    main = _tallies(optimized.graph, {id(node): attribution for node, attribution in pairs})
    count = 0
    for run in runs:
        count += 1
        calls = collections.defaultdict[int, list[Call]](list)
        tallies = {}
        for tally, call in _matched(main, run):
            tallies[id(tally)] = tally
            calls[id(tally)].append(call)
        for key, tally in tallies.items():
            tally.calls = calls[key]
            tally.seconds.append(max(sum(call.seconds - overhead for call in tally.calls), 0))
    weights = weights_of(optimized)
    return [_kernel(tally, count, weights) for tally in _flattened(main)]


def _tallies(graph: onnx.GraphProto, attributions: Mapping[int, Attribution]) -> dict[str, _Tally]:
    return {
        node.name or f"{node.op_type}_{number}": _Tally(
            node, attributions[id(node)], [_tallies(body, attributions) for body in protos.subgraphs(node)]
        )
        for number, node in enumerate(graph.node)
    }


def _flattened(tallies: Mapping[str, _Tally]) -> Iterator[_Tally]:
    for tally in tallies.values():
        yield tally
        for body in tally.bodies:
            yield from _flattened(body)


def _matched(tallies: dict[str, _Tally], calls: Sequence[Call]) -> Iterator[tuple[_Tally, Call]]:
    """A name is unique only within its graph, so the branch that ran is the one with most of the calls' names."""
    for call in calls:
        if call.node not in tallies:  # a part that a provider compiled, or a node that has no name
            tallies[call.node] = _Tally(onnx.NodeProto(op_type=call.details["op_name"]), Attribution(), [])
        yield (tally := tallies[call.node]), call
        for ran in call.bodies:
            tally.bodies = tally.bodies or [{}]
            yield from _matched(max(tally.bodies, key=lambda body: sum(inner.node in body for inner in ran)), ran)


def _kernel(tally: _Tally, runs: int, weights: Mapping[str, Operand]) -> Kernel:
    node, attribution, principal = tally.node, tally.attribution, tally.attribution.principal
    operands = [(_inputs(node, call, weights), _listed(call, "output_type_shape")) for call in tally.calls]
    cost = Cost(
        statistics.median([*tally.seconds, *[0] * (runs - len(tally.seconds))]),
        sum(flops_of(node, *pair) for pair in operands),
        sum(bytes_of(node, *pair) for pair in operands),
    )
    inputs, outputs = (tuple(describe(dtype, shape) for dtype, shape, _ in side) for side in [*operands, ([], [])][0])
    provider = tally.calls[0].details["provider"].removesuffix("ExecutionProvider").lower() if tally.calls else None
    return Kernel(
        operator=node.op_type,
        nodes=tuple(member.name for member in attribution.nodes),
        module=attribution.module,
        source=principal.source if principal else None,
        cost=cost,
        calls=len(tally.calls),
        inputs=inputs,
        outputs=outputs,
        provider=provider,
        on_cuda=principal.on_cuda if principal and attribution.nodes else None,
        guard=next((member.guard for member in attribution.nodes if member.guard), None),
    )


def _inputs(node: onnx.NodeProto, call: Call, weights: Mapping[str, Operand]) -> list[Operand]:
    """The profiler leaves out a weight that the kernel has packed in its own way."""
    listed, names = _listed(call, "input_type_shape"), list(filter(None, node.input))
    if len(listed) >= len(names):
        return listed
    operands = []
    for name in names:
        if name in weights and (not listed or listed[0].shape != weights[name].shape):
            operands.append(weights[name])
        elif listed:
            operands.append(listed.pop(0))
    return operands


def _listed(call: Call, key: str) -> list[Operand]:
    return [_operand(dtype, shape) for entry in call.details.get(key, ()) for dtype, shape in entry.items()]


def _operand(dtype: str, shape: Iterable[int]) -> Operand:
    known = ir.DataType.__members__.get(dtype.upper(), ir.DataType.STRING)
    return Operand(_DTYPE_NAMES.get(dtype, dtype), tuple(shape), 8 if known == ir.DataType.STRING else known.bitwidth)
