"""Rewrite rules, and the driver that applies them.

@rule("Neg")
def double_negation(build: Builder, node: ir.Node, x: ir.Value) -> ir.Value | None:
    return operands(x, "Neg", 1)[0]

apply_rules(model, [double_negation])
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

import onnx_ir as ir

from exporter.graph.cleanup import is_read, remove, remove_dead_nodes, subgraphs_of
from exporter.graph.editing import Builder, Editor
from exporter.graph.guards import is_guard

Replacement = ir.Value | Sequence[ir.Value] | None
Rewrite = Callable[..., Replacement]


@dataclasses.dataclass(frozen=True)
class Rule:
    """`rewrite(build, node, *node.inputs)` returns values that equal the node's first results, new or not.

    It declines with None. It has then built nothing that is read, unless it changed the node in place.
    """

    ops: Sequence[str]  # "Add" or "com.microsoft::BiasGelu"; none stands for every op
    rewrite: Rewrite

    def only_if(self, condition: Callable[[ir.Node], bool]) -> Rule:
        def rewrite(build: Builder, node: ir.Node, *inputs: ir.Value | None) -> Replacement:
            return self.rewrite(build, node, *inputs) if condition(node) else None

        return Rule(self.ops, rewrite)

    def given(self, **settings: object) -> Rule:
        return Rule(self.ops, functools.partial(self.rewrite, **settings))


def rule(*ops: str) -> Callable[[Rewrite], Rule]:
    return functools.partial(Rule, ops)


class RuleList(list[Rule]):
    """Rules in the order in which they are defined, each under `@rules.add("Op")`."""

    def add(self, *ops: str) -> Callable[[Rewrite], None]:
        return lambda rewrite: self.append(Rule(ops, rewrite))


def apply_rules(model: ir.Model, rules: Sequence[Rule], *, keep_inputs: bool = False) -> None:
    """Give each node, in graph order and in every body, to the rules for its op until one replaces it.

    What a rule builds goes to the other rules in turn, and what is left unread is removed. No rule sees a
    guard. The nodes that tie a guard to a tensor are left alone too, unless the rules `keep_inputs`, which means that
    a replacement reads all that its node did.
    """
    driver = _Driver(model, rules, keep_inputs)
    driver.visit_graph(model.graph)
    if driver.editor.has_replaced:
        remove_dead_nodes(model.graph)


class _Driver:
    def __init__(self, model: ir.Model, rules: Sequence[Rule], keep_inputs: bool) -> None:
        self.editor = Editor(model)
        self._keep_inputs = keep_inputs
        self._guarded: set[ir.Value] = set()  # the sizes that descend from a guard
        self._for_any_op = [entry.rewrite for entry in rules if not entry.ops]
        ops = {op for entry in rules for op in entry.ops}
        self._by_op = {op: [entry.rewrite for entry in rules if op in entry.ops or not entry.ops] for op in ops}

    def visit_graph(self, graph: ir.Graph, makers: tuple[Rewrite, ...] = ()) -> None:
        for node in list(graph):
            if node.graph is not None:
                self._visit(node, makers)

    def _visit(self, node: ir.Node, makers: tuple[Rewrite, ...]) -> None:
        """`makers` are the rules that the node comes from."""
        for body in subgraphs_of(node):
            self.editor.in_scope = self.editor.in_scope.new_child()
            self.visit_graph(body, makers)
            self.editor.in_scope = self.editor.in_scope.parents
        if is_guard(node) or (self._guarded and not self._guarded.isdisjoint(node.inputs)):
            if not self._keep_inputs:
                self._guarded.update(filter(_could_be_sizes, node.outputs))
            return
        op = f"{node.domain}::{node.op_type}" if node.domain else node.op_type
        for rewrite in self._by_op.get(op, self._for_any_op):
            if rewrite in makers:
                continue
            build = Builder(self.editor, node)
            results = rewrite(build, node, *node.inputs)
            if results is not None:
                self._replace(node, [results] if isinstance(results, ir.Value) else results, build.nodes)
            for new_node in build.nodes:
                if new_node.graph is not None:
                    self._visit(new_node, (*makers, rewrite))
            if results is not None:
                return

    def _replace(self, node: ir.Node, results: Sequence[ir.Value], added: Sequence[ir.Node]) -> None:
        for old, new in zip(node.outputs, results, strict=False):
            if new.producer() in added and not new.is_graph_output():
                self.editor.take_over(old, new)
            else:
                self.editor.forward(old, new)
        if not any(map(is_read, node.outputs)):
            remove(node)


def _could_be_sizes(value: ir.Value) -> bool:
    return value.dtype in (ir.DataType.INT64, ir.DataType.BOOL) and (value.shape is None or len(value.shape) <= 1)
