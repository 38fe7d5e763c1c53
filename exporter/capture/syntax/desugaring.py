"""Spelling some of Python's syntax in plainer statements, before a function is rewritten.

y = a if test else b        ->  if test: y = a / else: y = b
first, *rest = items        ->  first, rest = unpacked(items, 1, 0)
match n: case 1 | 2: ...    ->  if n == 1 or n == 2: ...
best = None, before a loop  ->  best = nothing(site), and each read is present(site, best) or is_none(best)
hit = find(x); uses of hit  ->  a `with` of no context around them, if one is `hit is None`: their paths meet at its end
"""

from __future__ import annotations

import ast
import copy

from exporter.capture.control_flow.sites import Implied
from exporter.capture.syntax.nodes import assign, constant, helper, load, placed
from exporter.capture.syntax.scopes import FUNCTIONS, blocks_of, bound_names, captured_names, own_nodes, read_names


def desugared(body: list[ast.stmt], file: str) -> list[ast.stmt]:
    _desugar(body)
    _Optionals(_optional_names(body), file).visit(ast.Module(body, []))
    return body


def _desugar(block: list[ast.stmt]) -> None:
    block[:] = [plain for statement in block for plain in _plainer(statement)]
    for statement in block:
        for inner in () if isinstance(statement, (*FUNCTIONS, ast.ClassDef)) else blocks_of(statement):
            _desugar(inner)
    for start in reversed(range(len(block))):
        if uses := _uses_of_optional(block[start], block[start + 1 :]):
            block[start : start + 1 + len(uses)] = [placed(ast.With([], [block[start], *uses]), block[start])]


def _uses_of_optional(statement: ast.stmt, following: list[ast.stmt]) -> list[ast.stmt]:
    """Up to the last that reads a call's result, if one of them tests it for None."""
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)], value=ast.Call()):
            count = 0
            for place, later in enumerate(following, 1):
                if isinstance(later, ast.With) and not later.items and name in bound_names(later.body[:1]):
                    break
                count = place if name in read_names(later) else count
            return following[:count] if name in map(_tested_name, own_nodes(following[:count])) else []
    return []


def _plainer(statement: ast.stmt) -> list[ast.stmt]:
    match statement:
        case ast.AnnAssign(target=target, value=value):
            return _plainer(placed(ast.Assign([target], value) if value else ast.Pass(), statement))
        case ast.Assign(targets=targets, value=ast.IfExp() as choice):  # an `if` can take in the statements after it
            first, second = (placed(ast.Assign(copy.deepcopy(targets), v), v) for v in (choice.body, choice.orelse))
            return [placed(ast.If(choice.test, [first], [second]), choice.test)]
        case ast.Assign(targets=[_, _, *_] as targets, value=value) if _is_none(value):
            return [placed(ast.Assign([target], value), statement) for target in targets]
        case ast.Assign(targets=[ast.Tuple(elts=names)], value=ast.Tuple(elts=values)) if _clears_some(names, values):
            pairs = list(zip(names, values, strict=True))
            names[:], values[:] = ([pair[side] for pair in pairs if not _is_none(pair[1])] for side in (0, 1))
            return [
                statement,
                *(placed(ast.Assign([name], value), statement) for name, value in pairs if _is_none(value)),
            ]
        case ast.Assign(targets=[ast.Tuple(elts=parts) | ast.List(elts=parts)]):
            is_chunks = getattr(getattr(statement.value, "func", None), "attr", "") == "chunk"  # it sees to its count
            if not (is_chunks or isinstance(statement.value, ast.Tuple) or ast.Starred in map(type, parts)):
                statement.value = placed(helper("exactly", statement.value, ast.Constant(len(parts))), statement)
            for place, part in enumerate(parts):
                if isinstance(part, ast.Starred):
                    parts[place], counts = part.value, (place, len(parts) - place - 1)
                    statement.value = placed(helper("unpacked", statement.value, *map(ast.Constant, counts)), statement)
        case ast.Match():
            return _match_as_ifs(statement)
    return [statement]


def _match_as_ifs(statement: ast.Match) -> list[ast.stmt]:
    """One that only compares with values."""
    subject, chain = f"_subject_{statement.lineno}", list[ast.stmt]()
    for case in reversed(statement.cases):
        if (test := _test_for(case.pattern, subject)) is None:
            return [statement]
        test = ast.BoolOp(ast.And(), [test, case.guard]) if case.guard else test
        chain = [placed(ast.If(test, case.body, chain), case.pattern)]
    return [assign(subject, statement.subject, statement), *chain]


def _test_for(pattern: ast.pattern, subject: str) -> ast.expr | None:
    match pattern:
        case ast.MatchValue(value=value):
            return ast.Compare(load(subject), [ast.Eq()], [value])
        case ast.MatchSingleton(value=bool() as value):
            is_bool = ast.Call(load("isinstance"), [load(subject), load("bool")], [])
            return ast.BoolOp(ast.And(), [is_bool, ast.Compare(load(subject), [ast.Eq()], [ast.Constant(value)])])
        case ast.MatchSingleton(value=None):
            return ast.Compare(load(subject), [ast.Is()], [ast.Constant(None)])
        case ast.MatchAs(pattern=None, name=None):
            return ast.Constant(True)
        case ast.MatchOr(patterns=patterns):
            tests = [test for option in patterns if (test := _test_for(option, subject))]
            return ast.BoolOp(ast.Or(), tests) if len(tests) == len(patterns) else None
    return None


def _is_none(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and node.value is None


def _clears_some(targets: list[ast.expr], values: list[ast.expr]) -> bool:
    """As in `best, place = 0, None`."""
    names = {target.id for target in targets if isinstance(target, ast.Name)}
    return (
        len(names) == len(targets) == len(values)
        and ast.Starred not in map(type, values)
        and any(map(_is_none, values))
    )


def _tested_name(node: ast.AST) -> str | None:
    """The name in `name is None` or `name is not None`."""
    match node:
        case ast.Compare(left=ast.Name(id=name), ops=[ast.Is() | ast.IsNot()], comparators=[other]) if _is_none(other):
            return name
    return None


def _cleared_name(node: ast.AST) -> str | None:
    """The name in `name = None`."""
    match node:
        case ast.Assign(targets=[ast.Name(id=name)], value=value) if _is_none(value):
            return name
    return None


def _optional_names(body: list[ast.stmt]) -> list[str]:
    nodes = list(own_nodes(body))
    names = bound_names(node for node in nodes if isinstance(node, (ast.For, ast.While)))
    names = names.intersection(map(_tested_name, nodes), map(_cleared_name, nodes)) - captured_names(body)
    return sorted(names.difference(*(node.names for node in nodes if isinstance(node, (ast.Global, ast.Nonlocal)))))


class _Optionals(ast.NodeTransformer):
    """Makes these variables start as `optionals.Maybe`, and unwraps them at each read."""

    def __init__(self, names: list[str], file: str) -> None:
        self._names, self._file = names, file
        self._sites: dict[str, ast.expr] = {}

    def _site(self, name: str, at: ast.expr | ast.stmt) -> ast.expr:
        return self._sites.setdefault(
            name, constant((self._file, at.lineno, Implied.OPTIONAL - self._names.index(name)))
        )

    def visit_FunctionDef(self, node: ast.AST) -> ast.AST:
        return node

    visit_Lambda = visit_ClassDef = visit_AsyncFunctionDef = visit_FunctionDef

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id not in self._names or not isinstance(node.ctx, ast.Load):
            return node
        return placed(helper("present", self._site(node.id, node), node), node)

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        if (name := _cleared_name(node)) in self._names:
            return assign(name, helper("nothing", self._site(name, node)), node)
        return self.generic_visit(node)

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST | list[ast.AST]:
        self.generic_visit(node)
        if (name := getattr(node.target, "id", None)) not in self._names:
            return node
        return [assign(name, self.visit(placed(load(name), node)), node), node]

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if _tested_name(node) not in self._names:
            return self.generic_visit(node)
        test = helper("is_none", node.left)
        return placed(test if isinstance(node.ops[0], ast.Is) else ast.UnaryOp(ast.Not(), test), node)
