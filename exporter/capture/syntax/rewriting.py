"""Rewriting a function so that its branches and loops call `helpers`, with each block as a closure.

if test: A          ->  def then(): A / def otherwise(): B / def rest(): C
else: B                 if_statement(site, test, then, otherwise, dead, rest, finally_dead)
C
for x in xs: A      ->  def body(x): A / for_loop(site, xs, body, stop, dead)
f(a) and b[i]       ->  both(site, callee(f)(a), lambda: item(b, i))
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Sequence
from typing import Any

from exporter.capture.syntax import exits
from exporter.capture.syntax.desugaring import desugared
from exporter.capture.syntax.nodes import HELPERS, Located, constant, helper, load, parameters, placed, thunk
from exporter.capture.syntax.scopes import Liveness, blocks_of, bound_names, captured_names, own_nodes

BLOCK = "_flow_block"  # how the names of the closures start

_LOGGING = {"warn", "warning", "warning_once", "info", "debug", "print"}
_CONSUMERS = {"sum", "list", "tuple", "max", "min", "sorted"}  # these read a generator to its end
_SEARCHES = {"any", "all", "next"}  # and these stop early
_COMPARISONS = {ast.Eq: "eq", ast.NotEq: "ne", ast.In: "is_in", ast.NotIn: "not_in", ast.Is: "is_same"}
_ARITHMETIC = (ast.Add, ast.Sub, ast.Mult)
_UNMOVABLE = (ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.Await)


def rewrite(function: ast.FunctionDef | ast.Lambda, file: str) -> None:
    if isinstance(function, ast.Lambda):
        function.body = _Rewriter(function, file).visit(function.body)
    else:
        function.body = _Rewriter(function, file).function_body(function.body)


def _is_movable(*nodes: ast.AST) -> bool:
    """Whether the code means the same inside a lambda."""
    return not any(isinstance(part, _UNMOVABLE) for node in nodes for part in ast.walk(node))


def _can_fill(node: ast.ListComp | ast.GeneratorExp) -> bool:
    return _is_movable(node) and not any(clause.is_async for clause in node.generators)


def _is_a_branch(node: ast.If) -> bool:
    return not any(map(_only_raises, (node.body, node.orelse))) and not _only_logs(node)


def _only_raises(side: Sequence[ast.stmt]) -> bool:
    return exits.only_raises(side) and not exits.sets_flags(side)


def _only_logs(node: ast.If) -> bool:
    calls = [s.value.func if isinstance(s, ast.Expr) and isinstance(s.value, ast.Call) else s for s in node.body]
    names = {getattr(call, "attr", None) or getattr(call, "id", None) for call in calls}
    return not node.orelse and names <= _LOGGING


class _Rewriter(ast.NodeTransformer):
    def __init__(self, function: ast.FunctionDef | ast.Lambda, file: str) -> None:
        self._file, self._arguments = file, function.args
        self._globals: set[str] = set()
        self._liveness: Liveness | None = None  # None where statements stay as they are

    def function_body(self, body: list[ast.stmt]) -> list[ast.stmt]:
        nodes = list(own_nodes(body))
        if any(isinstance(node, (ast.Yield, ast.YieldFrom)) for node in nodes):
            return self._statements(body)
        declarations = [node for node in nodes if isinstance(node, (ast.Global, ast.Nonlocal))]
        outer = {name for node in declarations for name in node.names}
        self._globals = {name for node in declarations if isinstance(node, ast.Global) for name in node.names}
        body = exits.without_exits(desugared(body, self._file))
        self._liveness = Liveness(body, captured_names(body) | outer)
        # An annotation makes a name local without binding it, so that the closures can.
        names = sorted(bound_names(body) - outer)
        own = [ast.AnnAssign(ast.Name(name, ast.Store()), ast.Constant(None), None, 1) for name in names]
        return [*declarations, *(placed(node, body[0]) for node in own), *self._statements(body[:-1]), body[-1]]

    def _statements(self, block: Sequence[ast.stmt]) -> list[ast.stmt]:
        rewritten: list[ast.stmt] = []
        for place, statement in enumerate(block):
            if self._liveness is not None and isinstance(statement, ast.If) and _is_a_branch(statement):
                return [*rewritten, *self._branch(statement, list(block[place + 1 :]))]
            result = self.visit(statement)
            rewritten += result if isinstance(result, list) else [result]
        return rewritten

    def _branch(self, node: ast.If, rest: list[ast.stmt]) -> list[ast.stmt]:
        assert self._liveness is not None
        dead, finally_dead = self._dead(node), bound_names([node, *rest]) - self._liveness.needed_at_end[node]
        blocks = {"then": node.body, "else": node.orelse, "rest": rest}
        closures = [self._closure(role, block, node) for role, block in blocks.items()]
        then, otherwise, after = (load(closure.name) for closure in closures)
        site, test = self._site(node), self._test(node.test)
        call = helper("if_statement", site, test, then, otherwise, dead, after, constant(sorted(finally_dead)))
        return [*closures, placed(ast.Expr(call), node)]

    def _site(self, node: Located) -> ast.expr:
        return constant((self._file, node.lineno, node.col_offset))

    def _closure(self, role: str, block: list[ast.stmt], at: Located, *formals: str) -> ast.FunctionDef:
        names = bound_names(block)
        scopes = (ast.Global, names & self._globals), (ast.Nonlocal, names - self._globals)
        body = [*(kind(sorted(some)) for kind, some in scopes if some), *self._statements(block or [ast.Pass()])]
        fields: dict[str, Any] = {"type_params": []} if "type_params" in ast.FunctionDef._fields else {}
        return placed(ast.FunctionDef(f"{BLOCK}_{role}", parameters(*formals), body, [], **fields), at)

    def _dead(self, node: ast.stmt) -> ast.expr:
        assert self._liveness is not None
        return constant(sorted(bound_names([node]) - self._liveness.needed[node]))

    def _test(self, node: ast.expr) -> ast.expr:
        """An expression of which only the truth counts."""
        if isinstance(node, ast.BoolOp) and _is_movable(node):
            return self._joined(node, [placed(helper("truth", self._test(value)), value) for value in node.values])
        return self.visit(node)

    def _lazy(self, error: ast.expr | None) -> ast.expr:
        return thunk(copy.deepcopy(error)) if error and _is_movable(error) else ast.Constant(None)

    def _joined(self, node: ast.BoolOp, values: list[ast.expr]) -> ast.expr:
        first, *others = values
        if not others:
            return first
        name = "both" if isinstance(node.op, ast.And) else "either"
        return placed(helper(name, self._site(values[1]), first, thunk(self._joined(node, others))), node)

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.Lambda) -> ast.AST:
        rewrite(node, self._file)
        return node

    visit_Lambda = visit_FunctionDef

    def visit_ClassDef(self, node: ast.AST) -> ast.AST:
        return node

    visit_AsyncFunctionDef = visit_ClassDef

    def visit_Global(self, node: ast.stmt) -> ast.stmt:
        return node if self._liveness is None else placed(ast.Pass(), node)

    visit_Nonlocal = visit_Global

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        error = self._lazy(ast.Call(load("AssertionError"), [node.msg] if node.msg else [], []))
        node.test = placed(helper("passes", self._test(node.test), ast.Constant(True), error), node.test)
        return node

    def visit_If(self, node: ast.If) -> ast.AST:
        """One that stays an `if`."""
        test = self._test(node.test)
        if _only_logs(node):
            test = helper("is_certain", test)
        elif not _is_a_branch(node):
            answer = not _only_raises(node.body)
            first = (node.orelse if answer else node.body)[0]
            test = helper("passes", test, ast.Constant(answer), self._lazy(getattr(first, "exc", None)))
        node.test = placed(test, node.test)
        node.body, node.orelse = self._statements(node.body), self._statements(node.orelse)
        return node

    def visit_Try(self, node: ast.Try) -> ast.AST | list[ast.stmt]:
        if self._liveness is None or not exits.goes_on_after_errors(node) or hasattr(node, "is_wrapped"):
            return self.visit_With(node)
        node.is_wrapped, dead = True, self._dead(node)  # type: ignore[attr-defined]
        node.body.insert(0, placed(ast.Expr(helper("raise_if_any", load("_flow_error"))), node))
        closure = self._closure("try", [node], node, "_flow_error")
        return [closure, placed(ast.Expr(helper("try_statement", self._site(node), load(closure.name), dead)), node)]

    def visit_With(self, node: ast.stmt) -> ast.AST:
        for block in blocks_of(node):
            block[:] = self._statements(block)
        for item in getattr(node, "items", ()):
            self.visit(item)
        return node

    visit_Match = visit_With

    def _stop(self, node: ast.stmt) -> ast.expr:
        return thunk(ast.Tuple(list(map(load, node.stops)), ast.Load()))  # type: ignore[attr-defined]

    def visit_While(self, node: ast.While) -> ast.AST | list[ast.stmt]:
        if self._liveness is None:
            return self.generic_visit(node)
        dead, value = self._dead(node), ast.Return(node.test)
        test, body = self._closure("test", [value], node), self._closure("body", node.body, node)
        call = helper("while_loop", self._site(node), load(test.name), load(body.name), self._stop(node), dead)
        return [test, body, placed(ast.Expr(call), node)]

    def visit_Return(self, node: ast.Return) -> ast.AST:
        is_test = not hasattr(node, "lineno")  # of a `while`
        return ast.Return(self._test(node.value)) if is_test and node.value else self.generic_visit(node)

    def visit_For(self, node: ast.For) -> ast.AST | list[ast.stmt]:
        if self._liveness is None:
            return self.generic_visit(node)
        dead, start = self._dead(node), placed(ast.Assign([node.target], load("_flow_item")), node)
        body = self._closure("body", [start, *node.body], node, "_flow_item")
        call = helper("for_loop", self._site(node), self.visit(node.iter), load(body.name), self._stop(node), dead)
        return [body, placed(ast.Expr(call), node)]

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        if not _is_movable(node.body, node.orelse):
            return self.generic_visit(node)
        sides = (thunk(self.visit(side)) for side in (node.body, node.orelse))
        return placed(helper("choose", self._site(node.test), self._test(node.test), *sides), node)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        return self._joined(node, list(map(self.visit, node.values))) if _is_movable(node) else self.generic_visit(node)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if not isinstance(node.op, ast.Not):
            return self.generic_visit(node)
        return placed(helper("negate", self._test(node.operand)), node)

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.AST:
        node.value = placed(helper("printable", self.visit(node.value)), node)
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        if isinstance(node.op, ast.Mod) and isinstance(getattr(node.left, "value", None), str):
            return placed(helper("interpolated", node.left, self.visit(node.right)), node)
        is_repetition = isinstance(node.op, ast.Mult) and isinstance(node.left, ast.List)
        node.left, node.right = (self._operand(side, node.op) for side in (node.left, node.right))
        return placed(helper("repeated", node.left, node.right), node) if is_repetition else node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        node.target = self.visit(node.target)
        node.value = self._operand(node.value, node.op)
        return node

    def _operand(self, node: ast.expr, op: ast.operator) -> ast.expr:
        may_be_bool = isinstance(op, _ARITHMETIC) and isinstance(node, (ast.Name, ast.Compare, ast.BoolOp, ast.UnaryOp))
        return placed(helper("as_summand", self.visit(node)), node) if may_be_bool else self.visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        return placed(self._chain(node.left, node.ops, node.comparators), node) if _is_movable(node) else node

    def _chain(self, left: ast.expr, ops: Sequence[ast.cmpop], rights: Sequence[ast.expr]) -> ast.expr:
        if len(ops) == 1:
            if isinstance(ops[0], ast.IsNot):
                return ast.UnaryOp(ast.Not(), helper("is_same", left, rights[0]))
            name = _COMPARISONS.get(type(ops[0]))
            return helper(name, left, rights[0]) if name else ast.Compare(left, [ops[0]], [rights[0]])
        first, middle = f"_flow_left_{len(ops)}", f"_flow_middle_{len(ops)}"
        head, tail = self._chain(load(first), ops[:1], [load(middle)]), self._chain(load(middle), ops[1:], rights[1:])
        both = helper("both", self._site(rights[0]), head, thunk(tail))
        return ast.Call(thunk(both, first, middle), [left, rights[0]], [])

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(node.ctx, ast.Load) or isinstance(node.slice, (ast.Constant, ast.Slice, ast.Tuple)):
            return node
        return placed(helper("item", node.value, node.slice), node)

    def visit_List(self, node: ast.List) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(node.ctx, ast.Load) or not any(isinstance(part, ast.Starred) for part in node.elts):
            return node
        parts = (part.value if isinstance(part, ast.Starred) else ast.List([part], ast.Load()) for part in node.elts)
        return placed(helper("concatenate", *parts), node)

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        for target in node.targets:
            if (
                isinstance(target, ast.Subscript)
                and isinstance(target.slice, ast.Name)
                and isinstance(target.value, (ast.Name, ast.Attribute))
            ):
                target.slice = placed(helper("key_in", copy.deepcopy(target.value), target.slice), target)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = getattr(node.func, "id", None)
        if name == "super":
            if not node.args and (positional := [*self._arguments.posonlyargs, *self._arguments.args]):
                node.args = [load("__class__"), load(positional[0].arg)]  # a closure has no `self` of its own
            return placed(node, node)
        if getattr(getattr(node.func, "value", None), "value", None) is HELPERS:
            return self.generic_visit(node)
        first = node.args[0] if node.args else None
        if name in _SEARCHES and isinstance(first, ast.GeneratorExp) and _can_fill(first):
            return placed(helper("search", node.func, self._filling(first), *map(self.visit, node.args[1:])), node)
        if name in _CONSUMERS and isinstance(first, ast.GeneratorExp):
            node.args[0] = placed(ast.ListComp(first.elt, first.generators), first)
        self.generic_visit(node)
        node.func = placed(helper("callee", node.func), node.func)
        if name == "zip" and isinstance(first, ast.Starred) and len(node.args) == 1 and not node.keywords:
            return placed(helper("transposed", node.func, first.value), node)
        return node

    def visit_ListComp(self, node: ast.ListComp) -> ast.AST:
        return placed(helper("comprehension", self._filling(node)), node) if _can_fill(node) else node

    def _filling(self, node: ast.ListComp | ast.GeneratorExp) -> ast.expr:
        """A function that gives each item to a `Collector`."""
        add, stops = (ast.Attribute(load("_flow_list"), name, ast.Load()) for name in ("add", "stops"))
        inner: ast.expr = ast.Call(add, [self.visit(node.elt)], [])
        for generator in reversed(node.generators):
            for test in reversed(generator.ifs):
                inner = helper("branch", self._site(test), self._test(test), thunk(inner), thunk(ast.Constant(None)))
            # A comprehension over one item binds the targets as the original does.
            binding = ast.comprehension(generator.target, ast.Tuple([load("_flow_item")], ast.Load()), [], 0)
            body = thunk(ast.ListComp(inner, [binding]), "_flow_item")
            inner = helper("for_loop", self._site(generator.iter), self.visit(generator.iter), body, stops)
        return thunk(inner, "_flow_list")
