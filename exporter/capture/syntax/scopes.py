"""Which names a piece of a function binds, and which of them are read afterwards."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_SCOPES = (*FUNCTIONS, ast.ClassDef)


def own_nodes(roots: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Nested functions and classes are among them, but not what those hold."""
    for node in roots:
        yield node
        if not isinstance(node, _SCOPES):
            children = ast.iter_child_nodes(node)
            yield from own_nodes(child for child in children if child is not _comprehension_target(node))


def _comprehension_target(node: ast.AST) -> ast.AST | None:
    return node.target if isinstance(node, ast.comprehension) else None


def bound_names(roots: Iterable[ast.AST]) -> set[str]:
    names: set[str | None] = set()
    for node in own_nodes(roots):
        match node:
            case ast.Name(id=name, ctx=ast.Store() | ast.Del()):
                names.add(name)
            case ast.alias(name=name, asname=alias):
                names.add(alias or name.partition(".")[0])
            case ast.MatchMapping(rest=rest):
                names.add(rest)
            case _ if isinstance(node, (*_SCOPES, ast.ExceptHandler, ast.MatchAs, ast.MatchStar)):
                names.add(getattr(node, "name", None))
    return {name for name in names if name}


def read_names(*roots: ast.AST | None) -> set[str]:
    nodes = [node for root in roots if root for node in ast.walk(root)]
    updated = {
        node.target.id for node in nodes if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name)
    }
    return updated | {node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store)}


def captured_names(body: Sequence[ast.stmt]) -> set[str]:
    """Those that a closure or a generator may read at any time."""
    return read_names(*(node for node in own_nodes(body) if isinstance(node, (*_SCOPES, ast.GeneratorExp))))


class Liveness:
    """For statements without `break`, `continue` or a `return` before the last."""

    def __init__(self, body: Sequence[ast.stmt], always: set[str]) -> None:
        self.needed: dict[ast.AST, set[str]] = {}  # after each statement; at the start of each iteration of a loop
        self.after: dict[ast.AST, set[str]] = {}
        self._read_first: dict[ast.AST, set[str]] = {}  # by a loop's body, before it binds them
        self._before(body[:-1], read_names(body[-1]), always)

    def _before(self, statements: Sequence[ast.stmt], live: set[str], always: set[str]) -> set[str]:
        for statement in reversed(statements):
            self.after[statement] = live | always
            live = self._step(statement, live | always, always)
        return live

    def _step(self, statement: ast.stmt, after: set[str], always: set[str]) -> set[str]:
        match statement:
            case ast.If(test=test, body=body, orelse=orelse):
                self.needed[statement] = after
                return read_names(test) | self._before(body, after, always) | self._before(orelse, after, always)
            case ast.For() | ast.While():
                head = statement.test if isinstance(statement, ast.While) else statement.target
                flags = {name for name in bound_names(statement.body) if name.startswith("_flow_")}
                start = after | flags | read_names(head)
                if statement not in self._read_first:
                    self._read_first[statement] = self._before(statement.body, set(), set())
                start |= self._read_first[statement] - _plain_targets([head])
                self._before(statement.body, start, always)
                self.needed[statement] = start
                return start | read_names(getattr(statement, "iter", None))
            case ast.With(items=items, body=body) if not may_suppress(statement):
                self.needed[statement] = after
                return read_names(*items) | self._before(body, after, always) | after
            case ast.Assign(targets=targets):
                return after - _plain_targets(targets) | read_names(statement)
        self.needed[statement] = after
        everything = after | read_names(statement)  # as in a `try`, where control may leave at any point
        if not isinstance(statement, _SCOPES):
            for block in blocks_of(statement):
                self._before(block, everything, everything)
        return everything


def may_suppress(statement: ast.With) -> bool:
    """Whether an error in its body might end there. PyTorch's contexts let every error pass."""
    contexts = (ast.unparse(item.context_expr) for item in statement.items)
    return not all(context.startswith("torch.") or "autocast" in context for context in contexts)


def blocks_of(statement: ast.stmt) -> list[list[ast.stmt]]:
    holders = [statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
    return [
        block
        for holder in holders
        for name in ("body", "orelse", "finalbody")
        if (block := getattr(holder, name, None))
    ]


def _plain_targets(targets: Iterable[ast.expr]) -> set[str]:
    return {
        node.id
        for target in targets
        for node in ast.walk(target)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    }
