"""Giving a generator a second form, in which it calls the loop that takes its items.

def chunks(x):                  def chunks(x):
    for i in starts:      ->        if emit := consumer():
        yield x[i]                      def pushing(x):
                                            for i in starts:
                                                if emit(x[i]): return
                                        pushing(x)
                                        return (yield from emit.rest())
                                    for i in starts:
                                        yield x[i]
"""

from __future__ import annotations

import ast
import copy

from exporter.capture.syntax.nodes import EMIT, assign, function, helper, load, parameters, placed
from exporter.capture.syntax.scopes import own_nodes

_YIELDS = (ast.Yield, ast.YieldFrom)


def is_generator(body: list[ast.stmt]) -> bool:
    return any(isinstance(node, _YIELDS) for node in own_nodes(body))


def pushing_form(body: list[ast.stmt], formals: ast.arguments) -> list[ast.stmt]:
    """What goes before the body. Nothing if a `yield` has a value, or is in a `try` or a `with`."""
    pushing = _with_calls(copy.deepcopy(body))
    if is_generator(pushing):
        return []
    every = [*formals.posonlyargs, *formals.args, formals.vararg, *formals.kwonlyargs, formals.kwarg]
    names = [formal.arg for formal in every if formal]
    definition = function("_flow_pushing", parameters(*names), pushing, body[0])
    call = ast.Expr(ast.Call(load(definition.name), list(map(load, names)), []))
    rest = ast.Return(ast.YieldFrom(ast.Call(ast.Attribute(load(EMIT), "rest", ast.Load()), [], [])))
    return [
        assign(EMIT, helper("consumer"), body[0]),
        placed(ast.If(load(EMIT), [definition, call, rest], []), body[0]),
    ]


def _with_calls(block: list[ast.stmt]) -> list[ast.stmt]:
    for place, statement in enumerate(block):
        match statement:
            case ast.Expr(value=ast.Yield(value=value)):
                block[place] = placed(_emitting(value or ast.Constant(None)), statement)
            case ast.Expr(value=ast.YieldFrom(value=items)):
                target = ast.Name("_flow_yielded", ast.Store())
                block[place] = placed(ast.For(target, items, [_emitting(load(target.id))], []), statement)
            case ast.If() | ast.For() | ast.While():
                _with_calls(statement.body)
                _with_calls(statement.orelse)
    return block


def _emitting(value: ast.expr) -> ast.stmt:
    return ast.If(ast.Call(load(EMIT), [value], []), [ast.Return(None)], [])
