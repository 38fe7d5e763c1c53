"""Variables that some path may read before it binds them.

if test: y = a      ->  y = unbound(); if test: y = a
return y                return bound(y, "y")
"""

from __future__ import annotations

import ast
from collections.abc import Sequence

from exporter.capture.syntax.nodes import assign, helper, load, placed
from exporter.capture.syntax.scopes import FUNCTIONS, blocks_of, bound_names, may_suppress, own_nodes, read_names


def with_checked_reads(body: list[ast.stmt], formals: ast.arguments) -> list[ast.stmt]:
    nodes = list(own_nodes(body))
    given = {formal.arg for formal in ast.walk(formals) if isinstance(formal, ast.arg)}
    doubtful = set[str]()
    _bound_after(body, given, doubtful)
    doubtful &= bound_names(step for step in body if not isinstance(step, ast.Assign))
    doubtful -= {name for node in nodes if isinstance(node, (ast.Global, ast.Nonlocal)) for name in node.names}
    doubtful -= read_names(*(node for node in nodes if isinstance(node, (ast.ClassDef, ast.pattern))))
    if not doubtful:
        return body
    _Reads(doubtful).visit(ast.Module(body, []))
    return [*(assign(name, helper("unbound"), body[0]) for name in sorted(doubtful - given)), *body]


def _bound_after(block: Sequence[ast.stmt], bound: set[str], doubtful: set[str]) -> set[str] | None:
    """The names that are bound on every path through the block, or None if none comes to its end."""
    for step in block:
        inner = [] if isinstance(step, (*FUNCTIONS, ast.ClassDef)) else blocks_of(step)
        heads = [part for part in ast.iter_child_nodes(step) if isinstance(part, (ast.expr, ast.withitem))]
        deleted = {n.id for n in own_nodes([step]) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Del)}
        doubtful |= read_names(*(heads if inner else [step])) - bound
        bound = bound - deleted
        if isinstance(step, (ast.Return, ast.Raise, ast.Break, ast.Continue)):
            return None
        if not inner:
            bound = bound | _surely_bound(step)
            continue
        targets = bound_names(head for head in heads if not any(isinstance(n, ast.NamedExpr) for n in ast.walk(head)))
        ends: list[set[str] | None] = [_bound_after(inner[0], bound | targets, doubtful)]
        if isinstance(step, ast.If):
            ends.append(_bound_after(step.orelse, bound, doubtful))
        elif isinstance(step, ast.Try):
            ends = [_bound_after(step.orelse, bound if ends[0] is None else ends[0], doubtful)]
            for handler in step.handlers:
                end = _bound_after(handler.body, bound | {handler.name or ""}, doubtful)
                ends.append(end and end - {handler.name})
            _bound_after(step.finalbody, bound, doubtful)
        elif not isinstance(step, ast.With) or may_suppress(step):
            doubtful |= read_names(*(case.guard for case in getattr(step, "cases", ()))) - bound
            ends = [bound, *(_bound_after(other, bound, doubtful) for other in inner[1:])]
        if not (reached := [end for end in ends if end is not None]):
            return None
        bound = set.intersection(*reached)
    return bound


def _surely_bound(step: ast.stmt) -> set[str]:
    if isinstance(step, ast.Assign):
        return bound_names(step.targets)
    return bound_names([step]) if isinstance(step, (*FUNCTIONS, ast.ClassDef, ast.Import, ast.ImportFrom)) else set()


class _Reads(ast.NodeTransformer):
    """Also in nested functions. On another variable of that name the check does nothing."""

    def __init__(self, names: set[str]) -> None:
        self._names = names

    def visit_Name(self, node: ast.Name) -> ast.AST:
        is_read = node.id in self._names and isinstance(node.ctx, ast.Load)
        return placed(helper("bound", node, ast.Constant(node.id)), node) if is_read else node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST | list[ast.AST]:
        self.generic_visit(node)
        if (name := getattr(node.target, "id", "")) not in self._names:
            return node
        return [assign(name, self.visit(placed(load(name), node)), node), node]

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> ast.AST:
        """Python deletes the error's name at the end."""
        self.generic_visit(node)
        if (name := node.name) in self._names:
            node.name, start = "_flow_error", node.body[0]
            cleared = ast.Try(node.body, [], [], [assign(name, helper("unbound"), start)])
            node.body = [assign(name, load(node.name), start), placed(cleared, start)]
        return node

    def visit_Delete(self, node: ast.Delete) -> list[ast.AST]:
        names = [n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Del)]
        names = [name for name in names if name in self._names]
        checks = [placed(ast.Expr(self.visit(placed(load(name), node))), node) for name in names]
        return [*checks, self.generic_visit(node), *(assign(name, helper("unbound"), node) for name in names)]
