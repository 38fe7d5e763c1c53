"""Which nodes of a model ONNX Runtime's CUDA provider would leave on the CPU, worked out without a GPU."""

from __future__ import annotations

import collections
import dataclasses
import importlib.metadata
import itertools
import os
import re
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, ShapeInferencePass

from exporter.cuda.diagnosis import Diagnosis, diagnose_copy, diagnose_node
from exporter.cuda.limits import LIMIT, limits_of
from exporter.cuda.partitioning import Copy, Partition, Place
from exporter.errors import ModelFileError
from exporter.files.reading import read_model
from exporter.graph.cleanup import is_read
from exporter.graph.origin import Origin
from exporter.text import counted, printable
from onnx_ops.kernels.registry import tables_version

FORMAT_VERSION = 1
_PEER_TRACE = "pkg.torch.onnx.stack_trace"
_FRAME = re.compile(r'File "([^"\n]+)", line (\d+), in .*\n\s*(.*)')


@dataclasses.dataclass(frozen=True)
class Finding:
    """The nodes of one op and one source line that leave the device, cost a copy or fail there, for one reason."""

    op: str
    # "op", "opset", "dtype" or "attribute"; "transfer" for a copy between nodes that have kernels; "limit" for what a
    # kernel rejects or gets wrong as it runs
    kind: str
    reason: str
    remedy: str
    source: str
    nodes: tuple[str, ...]
    copies: int
    loads: bool  # False if the CPU has no kernel either


@dataclasses.dataclass(frozen=True)
class Placement:
    """A prediction from kernel tables. Arithmetic on sizes runs on the CPU at no cost, and is not a finding."""

    findings: tuple[Finding, ...]
    on_cuda: int
    on_cpu: int
    shape_nodes: int
    onnxruntime: str  # the version that the tables describe
    installed_onnxruntime: str | None

    @property
    def copies(self) -> int:
        """The Memcpy nodes that a session would add."""
        return sum(finding.copies for finding in self.findings)

    @property
    def loads(self) -> bool:
        return all(finding.loads for finding in self.findings)

    def summary(self) -> str:
        """One line."""
        limits = [finding for finding in self.findings if finding.kind == LIMIT]
        moves = [finding for finding in self.findings if finding.kind != LIMIT]
        ops = list(dict.fromkeys(finding.op for finding in moves if finding.loads == self.loads))
        names = ", ".join(ops[:4]) + (", ..." if len(ops) > 4 else "")
        copies = "1 host-device copy" if self.copies == 1 else f"{self.copies or 'no'} host-device copies"
        if not self.loads:
            verdict = f"would not load: no kernel for {names}"
        elif moves:
            verdict = f"{counted(self.on_cpu, 'node')} on the CPU, {copies} ({names})"
        else:
            verdict = f"everything on the device, {copies}"
        if limits:
            others = f" (and {len(limits) - 1} more)" if len(limits) > 1 else ""
            verdict += f"; but {limits[0].reason}, at {_place_of(limits[0])}{others}"
        if self.installed_onnxruntime not in (None, self.onnxruntime):
            verdict += f"; predicted for ONNX Runtime {self.onnxruntime}, but {self.installed_onnxruntime} is installed"
        return printable(f"CUDA: {verdict}")

    def to_dict(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        fields["findings"] = [finding | {"nodes": list(finding["nodes"])} for finding in fields["findings"]]
        return {"format_version": FORMAT_VERSION, "loads": self.loads, "copies": self.copies, **fields}

    def __str__(self) -> str:
        lines = [self.summary()]
        for finding in self.findings:
            cost = f"copies: {finding.copies}" if finding.loads else "does not load"
            cost = "as it runs" if finding.kind == LIMIT else cost
            lines += ["", f"{finding.op} ({counted(len(finding.nodes), 'node')}, {cost}): {finding.reason}"]
            lines += [f"  at {_place_of(finding)}", f"  To avoid it: {finding.remedy}"]
        return printable("\n".join(lines))


def _place_of(finding: Finding) -> str:
    return finding.source or f"node {finding.nodes[0]}"


def placement(path: str | os.PathLike[str] | ir.Model) -> Placement:
    """Predict which nodes of any ONNX model CUDA leaves on the CPU, why, and how many copies that costs."""
    model = typed_and_flat(path if isinstance(path, ir.Model) else read_model(path), shared=isinstance(path, ir.Model))
    partition = Partition(model)
    diagnoses = {
        node: diagnose_node(node, partition.support(node), model.opset_imports.get(node.domain, 1))
        for node, place in partition.places.items()
        if place in (Place.CPU, Place.NOWHERE)
    }
    copies = collections.Counter[ir.Node]()
    for copy in partition.copies:
        node = _blamed(copy, partition)
        copies[node] += 1
        diagnoses.setdefault(node, diagnose_copy(copy, partition.places[node]))
    on_cuda = (node for node, place in partition.places.items() if place is Place.CUDA)
    limits = [(node, Diagnosis(LIMIT, *limit)) for node in on_cuda for limit in limits_of(node)]
    groups = collections.defaultdict[tuple[str, Diagnosis, str, bool], list[ir.Node]](list)
    for node, diagnosis in (*diagnoses.items(), *limits):
        groups[node.op_type, diagnosis, source_of(node), partition.places[node] is not Place.NOWHERE].append(node)
    findings = []
    for (op, diagnosis, source, loads), nodes in groups.items():
        cost = 0 if diagnosis.kind == LIMIT else sum(copies[node] for node in nodes)
        findings.append(Finding(op, *diagnosis, source, tuple(map(_name_of, nodes)), cost, loads))
    findings.sort(key=lambda finding: (finding.loads, -finding.copies))
    counts = collections.Counter(partition.places.values())
    places = counts[Place.CUDA], counts[Place.CPU], counts[Place.SHAPES]
    return Placement(tuple(findings), *places, tables_version(), _installed_version())


def typed_and_flat(model: ir.Model, *, shared: bool) -> ir.Model:
    """The model as ONNX Runtime sees it: functions inlined, and a type on every value."""
    nodes = ir.traversal.RecursiveGraphIterator(model.graph)
    if shared and not model.functions and all(v.type or not is_read(v) for node in nodes for v in node.outputs):
        return model
    model = model.clone() if shared else model
    try:
        InlinePass()(model)
        model.graph.sort()
        return ShapeInferencePass(check_type=False, strict_mode=False)(model).model
    except (ValueError, RecursionError, ir.passes.PassError, ir.passes.InvariantError) as error:
        raise ModelFileError(f"the model's graph is not valid ONNX: {error}") from error


def _blamed(copy: Copy, partition: Partition) -> ir.Node:
    """The node without a CUDA kernel at either end of a copy, or else the node that needs it."""
    ends = [node for node in (copy.value.producer(), *copy.readers) if node is not None]
    ends += [use.node for use in copy.value.uses()] if copy.value.is_graph_input() else []
    without_kernel = (node for node in ends if partition.places.get(node) in (Place.CPU, Place.NOWHERE))
    return next(itertools.chain(without_kernel, filter(partition.drags_input_to_host, ends), copy.readers))


def _name_of(node: ir.Node) -> str:
    return node.name or next((value.name for value in node.outputs if value.name), "")


def source_of(node: ir.Node) -> str:
    """The line that this exporter recorded, or the innermost one outside PyTorch that torch.onnx.export did."""
    frames = _FRAME.findall(node.metadata_props.get(_PEER_TRACE, ""))
    own = [frame for frame in frames if not re.search(r"[/\\]torch[/\\]", frame[0])] or frames
    return Origin.of(node).source or ("{}:{}: {}".format(*own[-1]) if own else "")


def _installed_version() -> str | None:
    for distribution in ("onnxruntime-gpu", "onnxruntime"):
        try:
            return importlib.metadata.version(distribution)
        except importlib.metadata.PackageNotFoundError:
            continue
    return None
