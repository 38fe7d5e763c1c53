"""Making pieces of syntax trees."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from typing import Any, TypeVar

HELPERS = "<the helpers of onnx-ops>"  # a constant that is replaced in the compiled code
EMIT = "_flow_emit"  # in a generator, the function that takes each item in place of a `yield`
Node = TypeVar("Node", bound=ast.AST)
Located = ast.stmt | ast.expr | ast.pattern


def placed(node: Node, at: Located) -> Node:
    """With the line of another node, so that errors and metadata point at the user's code."""
    line, column = at.lineno, at.col_offset
    pending: list[ast.AST] = [node]
    while pending:
        if not hasattr(part := pending.pop(), "is_placed"):  # or deep blocks would take quadratic time
            if "lineno" in part._attributes and not hasattr(part, "lineno"):
                vars(part).update(lineno=line, end_lineno=line, col_offset=column, end_col_offset=column)
            pending += ast.iter_child_nodes(part)
    if isinstance(node, ast.FunctionDef):
        vars(node)["is_placed"] = True
    return node


def constant(members: Iterable[str | int]) -> ast.Constant:
    return ast.Constant(tuple(members))  # type: ignore[arg-type]


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def assign(name: str, value: ast.expr, at: Located) -> ast.stmt:
    return placed(ast.Assign([ast.Name(name, ast.Store())], value), at)


def helper(name: str, *args: ast.expr) -> ast.Call:
    """A call of a function in `helpers`."""
    return ast.Call(ast.Attribute(ast.Constant(HELPERS), name, ast.Load()), list(args), [])


def parameters(*names: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def thunk(body: ast.expr, *names: str) -> ast.Lambda:
    return ast.Lambda(parameters(*names), body)


def function(name: str, formals: ast.arguments, body: list[ast.stmt], at: Located) -> ast.FunctionDef:
    fields: dict[str, Any] = {"type_params": []} if "type_params" in ast.FunctionDef._fields else {}
    return placed(ast.FunctionDef(name, formals, body, [], **fields), at)
