"""Turning `break`, `continue`, `return` and a caught `raise` into flags, so that every block runs to its end.

for x in xs:                    for x in xs:  # which stops once `broke` is set
    if x < 0: break       ->        if x < 0: broke = True
    total += x                      else: total += x
"""

from __future__ import annotations

import ast
import copy
import itertools
from collections.abc import Sequence

from exporter.capture.control_flow.sites import Implied
from exporter.capture.syntax.nodes import assign, load, placed
from exporter.capture.syntax.scopes import FUNCTIONS, blocks_of, bound_names, may_suppress, own_nodes

BROKE, CONTINUED, RETURNED, RESULT = "_flow_broke", "_flow_continued", "_flow_returned", "_flow_result"
KEPT = "+"  # among the dead names, it marks one that may be read even after a `return`
FLAGS = (BROKE, CONTINUED, RETURNED)
_MOST_NESTED = 8  # exits of one block; the statements after those are under a test of the flags instead
_FLAG_OF = {ast.Break: BROKE, ast.Continue: CONTINUED, ast.Return: RETURNED}


def without_exits(body: list[ast.stmt]) -> list[ast.stmt]:
    for statement in [node for node in own_nodes(body) if isinstance(node, ast.Try)]:
        _catch_by_flags(statement)
    ending = [] if _always_leaves(body) else [placed(ast.Return(None), body[-1])]
    start = [assign(flag, ast.Constant(False), body[0]) for flag in (*FLAGS, *_raise_flags(body))]
    return [*start, *_lowered([*body, *ending]), placed(ast.Return(load(RESULT)), body[-1])]


def goes_on_after(handler: Sequence[ast.stmt]) -> bool:
    return not only_raises(handler)


def goes_on_after_errors(statement: ast.Try) -> bool:
    return any(goes_on_after(handler.body) for handler in statement.handlers)


def only_raises(block: Sequence[ast.stmt]) -> bool:
    return bool(block) and isinstance(block[-1], ast.Raise) and not _exits(block)


def _unless(flags: Sequence[str], block: list[ast.stmt]) -> ast.stmt:
    test = ast.BoolOp(ast.Or(), list(map(load, flags))) if len(flags) > 1 else load(flags[0])
    statement = placed(ast.If(ast.UnaryOp(ast.Not(), test), block, []), block[0])
    vars(statement)["implied"] = int(Implied.AFTER_EXIT)  # or it would share a site with that statement
    return statement


def _flag_of(statement: ast.stmt) -> str | None:
    return _FLAG_OF.get(type(statement)) or getattr(statement, "flag", None)


def _raise_flags(body: Sequence[ast.stmt]) -> list[str]:
    return sorted(flag for node in own_nodes(body) for flag in getattr(node, "catches", ()))


def _catch_by_flags(statement: ast.Try) -> None:
    """A `raise` in the body only notes its error. It is raised afterwards, under a copy of the handlers."""
    flags: list[str] = []

    def defer(block: list[ast.stmt]) -> None:
        for place, step in reversed(list(enumerate(block))):
            if isinstance(step, ast.Assert):
                error = ast.Call(load("AssertionError"), [step.msg] if step.msg else [], [])
                step = block[place] = placed(ast.If(ast.UnaryOp(ast.Not(), step.test), [ast.Raise(error)], []), step)
            if isinstance(step, ast.Raise) and step.exc and not step.cause:
                flags.append(f"_flow_raised_{statement.lineno}_{len(flags)}")
                step.flag = flags[-1]  # type: ignore[attr-defined]
                block.insert(place, assign(f"{flags[-1]}_error", step.exc, step))
            elif isinstance(step, (ast.If, ast.For, ast.While)):
                for inner in blocks_of(step):
                    defer(inner)

    if not goes_on_after_errors(statement):
        return
    defer(statement.body)
    for flag in flags:
        again = ast.Try([ast.Raise(load(f"{flag}_error"))], copy.deepcopy(statement.handlers), [], [])
        handling = [assign(flag, ast.Constant(False), statement), again]
        statement.orelse = [placed(ast.If(load(flag), handling, statement.orelse), statement)]
    statement.catches = set(flags)  # type: ignore[attr-defined]


def _lowered(block: Sequence[ast.stmt]) -> list[ast.stmt]:
    exits = [_exits([statement]) for statement in block]
    ends = [place + 1 for place, flags in enumerate(exits[:-1]) if flags][_MOST_NESTED - 1 :: _MOST_NESTED]
    lowered: list[ast.stmt] = []
    for start, end in itertools.pairwise([0, *ends, len(block)]):
        stretch = _nested(block[start:end])
        lowered += [_unless(sorted(set().union(*exits[:start])), stretch)] if start else stretch
    return lowered


def _nested(block: Sequence[ast.stmt]) -> list[ast.stmt]:
    lowered: list[ast.stmt] = []
    for place, statement in enumerate(block):
        exits, rest = _exits([statement]), list(block[place + 1 :])
        if isinstance(statement, ast.Return):
            lowered.append(assign(RESULT, statement.value or ast.Constant(None), statement))
        if flag := _flag_of(statement):
            return [*lowered, assign(flag, ast.Constant(True), statement)]
        if isinstance(statement, ast.If) and exits:  # what follows belongs to the side that goes on
            for leaving, staying in ((statement.body, statement.orelse), (statement.orelse, statement.body)):
                if _always_leaves(leaving) and rest:
                    staying += rest
                    rest = []
        lowered += _lowered_inside(statement)
        if exits:
            return [*lowered, _unless(sorted(exits), _lowered(rest))] if rest else lowered
    return lowered


def _lowered_inside(statement: ast.stmt) -> list[ast.stmt]:
    if isinstance(statement, (*FUNCTIONS, ast.ClassDef)):
        return [statement]
    first = _exits(getattr(statement, "body", ()))
    pending, overriding = sorted(_exits([statement]) & set(FLAGS)), _exits(getattr(statement, "finalbody", ()))
    for block in blocks_of(statement):
        block[:] = _lowered(block)
    if isinstance(statement, ast.Try):
        _let_errors_cancel(statement, pending, overriding)
    if isinstance(statement, ast.Try) and statement.orelse and (left := first - getattr(statement, "catches", set())):
        statement.orelse = [_unless(sorted(left), statement.orelse)]
    if not isinstance(statement, (ast.For, ast.While)):
        return [statement]
    if CONTINUED in first:
        statement.body.append(assign(CONTINUED, ast.Constant(False), statement))
    stops, otherwise, statement.orelse = sorted(first - {CONTINUED}), statement.orelse, []
    statement.stops = stops  # type: ignore[union-attr]
    if BROKE not in stops:
        return [statement, *([_unless(stops, otherwise)] if stops and otherwise else otherwise)]
    reset = assign(BROKE, ast.Constant(False), statement)
    if not otherwise:
        return [statement, reset]
    # The `else` may break an outer loop, so this one's flag is moved out of its way.
    ended = f"_flow_ended_{statement.lineno}"
    others = [flag for flag in stops if flag != BROKE]
    return [statement, assign(ended, load(BROKE), statement), reset, _unless([ended, *others], otherwise)]


def _let_errors_cancel(statement: ast.Try, pending: Sequence[str], overriding: set[str]) -> None:
    """An exit that is under way ends with an error of a `finally` or a context manager, or with another exit."""

    def cleared() -> list[ast.stmt]:
        return [assign(flag, ast.Constant(False), statement) for flag in pending]

    for handler in statement.handlers:
        handler.body[:0] = cleared()
    if statement.finalbody and pending:
        kept = {flag: f"{flag}_before_{statement.lineno}" for flag in pending}
        keep = [assign(name, load(flag), statement) for flag, name in kept.items()]
        resume = [assign(flag, load(name), statement) for flag, name in kept.items()]
        statement.finalbody[:0] = [*keep, *cleared()]
        statement.finalbody += [_unless(sorted(overriding), resume)] if overriding else resume


def _exits(block: Sequence[ast.stmt]) -> set[str]:
    """The flags of the exits that leave this block."""
    found = set()
    for statement in block:
        if flag := _flag_of(statement):
            found.add(flag)
        elif isinstance(statement, (ast.For, ast.While)):
            found |= _exits(statement.body) - {BROKE, CONTINUED} | _exits(statement.orelse)
        elif not isinstance(statement, (*FUNCTIONS, ast.ClassDef)):
            found |= set().union(*map(_exits, blocks_of(statement))) - getattr(statement, "catches", set())
    return found


def _always_leaves(block: Sequence[ast.stmt]) -> bool:
    match block[-1] if block else None:
        case ast.Return() | ast.Break() | ast.Continue() | ast.Raise():
            return True
        case ast.If(body=body, orelse=orelse):
            return _always_leaves(body) and _always_leaves(orelse)
        case ast.With(body=body) as statement if not may_suppress(statement):
            return _always_leaves(body)
        case ast.Try(body=body, orelse=orelse, handlers=handlers):
            return _always_leaves([*body, *orelse]) and all(_always_leaves(handler.body) for handler in handlers)
        case ast.While(test=ast.Constant(value=value), body=body):
            return bool(value) and BROKE not in _exits(body)
    return False


def sets_flags(block: Sequence[ast.stmt]) -> bool:
    return any(name.startswith("_flow_") for name in bound_names(block))
