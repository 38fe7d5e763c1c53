"""Which storages may be the same memory, once tensors have passed through branches, loops and lists.

An If or a Loop gives its results as values. That is exact unless something is written while another name for it is
still to be read. The storages that can meet in that way are kept together in one heap instead.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Iterable

from exporter.program import lists
from exporter.program.statements import Block, If, Loop, Op, Program, operands_of, variables_in, walk
from exporter.program.tensors import Storage, Variable
from onnx_ops.torch_internals import OpOverload

_ALIAS_OR_COPY = {"reshape", "reshape_as", "contiguous", "flatten", "ravel"}
_BY_ADDRESS = {"as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter", "set_", "resize_"}


@dataclasses.dataclass(frozen=True)
class Aliasing:
    written: set[Storage]  # directly or under another name
    heaps: dict[Storage, int]
    obstacle: tuple[Storage, str] | None  # a merged storage that cannot be followed, and why


def analyze(program: Program) -> Aliasing:
    flow = _Flow()
    outside = variables_in(list(program.inputs)) + [weight.variable for weight in program.weights]
    flow.define(outside)
    flow.visit(program.body)
    written = {storage for _, storage in flow.writes}
    if not flow.edges:
        return Aliasing(written, {}, None)
    flow.last_read |= {variable.storage: math.inf for variable in outside}
    targets, groups = _targets(flow), _groups(flow)
    members = collections.defaultdict(list)
    for storage, group in groups.items():
        members[group].append(storage)

    def is_live(storage: Storage, time: int) -> bool:
        return flow.born[storage] < time < flow.last_read.get(storage, 0)

    def others(storage: Storage) -> list[Storage]:
        group = members[groups[storage]] if storage in groups else []
        return [other for other in group if other is not storage and not targets[other].isdisjoint(targets[storage])]

    hazards = {groups[home] for time, home in flow.writes if any(is_live(other, time) for other in others(home))}
    heaps = {storage: group for storage, group in groups.items() if group in hazards}
    written |= {other for storage in written for other in others(storage)}
    obstacle = None
    for time, name, source, result, cause in flow.layout_dependent:
        if name in _BY_ADDRESS or flow.can_tell_apart(source, result, time, is_shared=source.storage in heaps):
            obstacle = cause, f"its paths lay out a tensor differently, and `{name}` then depends on that"
    for source, result in flow.reinterpreted:
        if source.storage in heaps or result.storage in heaps:
            merged = next(edge[0] for edge in flow.edges if groups[edge[0]] == groups[source.storage])
            obstacle = merged, "memory that its paths share is written, and also read as another dtype"
    merged_storages = {edge[0] for edge in flow.edges}
    for _, home in flow.writes:
        if home in merged_storages and any(groups[other] == groups[home] for other in flow.expanded):
            cause = next(other for other in flow.expanded if groups[other] == groups[home])
            obstacle = cause, "a tensor that is expanded on one path is then written"
    return Aliasing(written, heaps, obstacle)


def origins(body: Block) -> dict[Storage, set[Storage]]:
    """For each storage that comes out of a branch, a loop or a list, those that it may be."""
    flow = _Flow()
    flow.define(variables_in([list(operands_of(statement)) for statement in walk(body)]))
    flow.visit(body)
    return {storage: {source for source, _ in found} for storage, found in _targets(flow).items()} if flow.edges else {}


class _Flow:
    """When each storage is made, read and written, and which ones flow into which."""

    def __init__(self) -> None:
        self.born: dict[Storage, int] = {}
        self.last_read: dict[Storage | Variable, float] = {}
        self.writes: list[tuple[int, Storage]] = []
        self.edges: list[tuple[Storage, Storage, int | None]] = []  # to, from, and the start of the loop it goes round
        self.layout_dependent: list[tuple[int, str, Variable, Variable, Storage]] = []
        self.reinterpreted: list[tuple[Variable, Variable]] = []
        self.expanded: list[Storage] = []  # merged ones, whose elements overlap on some path
        self._written: list[tuple[int, Variable]] = []
        self._parents: dict[Variable, Variable] = {}  # of each view
        self._defined: dict[Variable, int] = {}
        self._unsure: dict[Storage, Storage] = {}  # of unknown layout, with the merged storage that is the cause
        self._time = 0

    def define(self, variables: Iterable[Variable]) -> None:
        for variable in variables:
            self._defined.setdefault(variable, self._time)
            self.born.setdefault(variable.storage, self._time)

    def can_tell_apart(self, source: Variable, result: Variable, time: int, *, is_shared: bool) -> bool:
        """Whether it shows if the result is a view or a copy: one of the two is written, and the other then read."""
        ours = {result}
        for view, parent in self._parents.items():
            ours.update([view] if parent in ours else [])
        theirs = {variable for variable in self._defined if variable.storage is source.storage} - ours
        is_shared |= self.last_read.get(source.storage) == math.inf
        for later, written in self._written:
            readers = theirs if written in ours else ours if written in theirs else ()
            is_read = any(self.last_read.get(reader, 0) > later for reader in readers)
            if later > time and (is_read or (is_shared and written in ours)):
                return True
        return False

    def visit(self, block: Block) -> None:
        for statement in block.statements:
            self._time += 1
            if isinstance(statement, Op):
                self._op(statement)
            elif isinstance(statement, If):
                self.visit(statement.then)
                self.visit(statement.otherwise)
                self._merge(statement.results, statement.then.outputs)
                self._merge(statement.results, statement.otherwise.outputs)
            elif isinstance(statement, Loop):
                self._loop(statement)
        self._time += 1
        self._read(variables_in(block.outputs))

    def _op(self, op: Op) -> None:
        operands, results = variables_in(list(operands_of(op))), variables_in(op.results)
        self._read(operands)
        self.define(results)
        self.writes += [(self._time, variable.storage) for variable in op.written]
        self._written += [(self._time, variable) for variable in op.written]
        if op.target in (lists.list_insert, lists.list_erase, lists.list_item):
            for operand in operands:
                self._merge(results, [operand])
        elif isinstance(op.target, OpOverload) and operands and results:
            name = op.target.overloadpacket.__name__
            cause = next(filter(None, (self._unsure.get(operand.storage) for operand in operands)), None)
            is_view = results[0].storage is operands[0].storage
            self._parents |= {result: operands[0] for result in results if is_view and result is not operands[0]}
            if is_view and results[0].dtype != operands[0].dtype:
                self.reinterpreted.append((operands[0], results[0]))
            if name in _BY_ADDRESS and operands[0].storage in {edge[0] for edge in self.edges}:
                cause = operands[0].storage
            may_copy = name in _ALIAS_OR_COPY or (name == "to" and op.kwargs.get("memory_format"))
            if cause and (name in _BY_ADDRESS or (may_copy and operands[0].storage in self._unsure)):
                self.layout_dependent.append((self._time, name, operands[0], results[0], cause))
            if cause and not is_view and name not in ("contiguous", "reshape"):
                self._unsure |= {result.storage: cause for result in results if result.rank > 1}

    def _loop(self, loop: Loop) -> None:
        start = self._time
        self._read(variables_in(loop.initial))
        self._merge(loop.parameters, loop.initial)
        self.visit(loop.body)
        self._merge(loop.parameters, loop.body.outputs[1:], start)
        for key, time in self.last_read.items():  # the next iteration reads these again
            born = self.born[key] if isinstance(key, Storage) else self._defined[key]
            if born < start < time:
                self.last_read[key] = self._time
        self._merge(loop.results, loop.initial)
        self._merge(loop.results, loop.body.outputs[1:])

    def _read(self, variables: Iterable[Variable]) -> None:
        for variable in variables:
            self.last_read[variable] = self.last_read[variable.storage] = self._time

    def _merge(self, merged: Iterable[object], sources: Iterable[object], loop: int | None = None) -> None:
        for result, source in zip(merged, sources, strict=True):
            if isinstance(result, Variable) and isinstance(source, Variable):
                self.define([result])
                self.edges.append((result.storage, source.storage, loop))
                if any(step == 0 and size != 1 for size, step in zip(source.shape, source.type.strides, strict=False)):
                    self.expanded.append(result.storage)
                if not result.storage.is_layout_known:
                    self._unsure[result.storage] = result.storage


def _targets(flow: _Flow) -> dict[Storage, set[tuple[Storage, int | None]]]:
    """The memory that each storage may be. What an earlier iteration of a loop made is not what this one makes."""
    merged = {edge[0] for edge in flow.edges}
    targets: dict[Storage, set[tuple[Storage, int | None]]]
    targets = {end: set() if end in merged else {(end, None)} for edge in flow.edges for end in edge[:2]}
    size = -1
    while size != (size := sum(map(len, targets.values()))):
        for to, source, loop in flow.edges:
            targets[to] |= {
                (storage, loop if loop is not None and flow.born[storage] > loop else made)
                for storage, made in targets[source]
            }
    return targets


def _groups(flow: _Flow) -> dict[Storage, int]:
    neighbours = collections.defaultdict(list)
    for first, second, _ in flow.edges:
        neighbours[first].append(second)
        neighbours[second].append(first)
    groups: dict[Storage, int] = {}
    for number, start in enumerate(neighbours):
        pending = [start]
        while pending:
            if (storage := pending.pop()) not in groups:
                groups[storage] = number
                pending += neighbours[storage]
    return groups
