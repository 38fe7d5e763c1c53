"""Making pieces of syntax trees."""

from __future__ import annotations

import ast
from typing import TypeVar

HELPERS = "<the helpers of onnx-ops>"  # a constant that is replaced in the compiled code
Node = TypeVar("Node", bound=ast.AST)


def placed(node: Node, at: ast.AST) -> Node:
    """With the line of another node, so that errors and metadata point at the user's code."""
    for part in ast.walk(node):
        if "lineno" in part._attributes and not hasattr(part, "lineno"):
            part.lineno = part.end_lineno = at.lineno  # type: ignore[attr-defined]
            part.col_offset = part.end_col_offset = at.col_offset  # type: ignore[attr-defined]
    return node


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def assign(name: str, value: ast.expr, at: ast.AST) -> ast.stmt:
    return placed(ast.Assign([ast.Name(name, ast.Store())], value), at)


def helper(name: str, *args: ast.expr) -> ast.Call:
    """A call of a function in `helpers`."""
    return ast.Call(ast.Attribute(ast.Constant(HELPERS), name, ast.Load()), list(args), [])


def parameters(*names: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def thunk(body: ast.expr, *names: str) -> ast.Lambda:
    return ast.Lambda(parameters(*names), body)
