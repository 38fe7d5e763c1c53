"""Giving functions their rewritten code, for the length of a capture."""

from __future__ import annotations
import __future__

import ast
import contextlib
import copy
import dis
import functools
import gc
import operator
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from exporter.capture.control_flow import helpers
from exporter.capture.control_flow.builtins import shadows
from exporter.capture.signals import Plan
from exporter.capture.syntax.nodes import HELPERS
from exporter.capture.syntax.rewriting import rewrite
from exporter.capture.syntax.source_files import syntax_tree
from exporter.isolation.silence import warnings_ignored

_FUTURE = functools.reduce(operator.or_, (getattr(__future__, n).compiler_flag for n in __future__.all_feature_names))
_FROZEN_BY_PYTHON = 1000  # at most: some versions keep their immortal objects there
_MARK = "<function {}>"
Function = ast.FunctionDef | ast.Lambda


class Conversions(contextlib.ExitStack):
    """On plain values the new code does what the old did, so another thread may run it meanwhile."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self._plan = plan

    def convert_pending(self) -> None:
        pending, self._plan.to_convert = self._plan.to_convert, {}
        live = _functions_in({code.co_filename for code in pending})
        for code, namespace in pending.items():
            if code in self._plan.converted:
                continue
            self._plan.converted.add(code)
            rewritten = _Rewritten.around(code, namespace)
            if rewritten is None or not rewritten.has(code):
                self.enter_context(shadows(code, namespace))
                continue
            for function in live:
                old = function.__code__
                if old.co_filename == code.co_filename and (new := rewritten.code_for(old)) is not None:
                    self.callback(setattr, function, "__code__", old)
                    function.__code__ = new
                    self._plan.converted.update(_codes_in(old), _codes_in(new))


def _functions_in(files: set[str]) -> list[FunctionType]:
    """`gc.freeze()`, which servers call before they fork, hides objects from the search."""
    is_frozen = gc.get_freeze_count() > _FROZEN_BY_PYTHON
    gc.unfreeze()
    found = [one for one in gc.get_objects() if type(one) is FunctionType and one.__code__.co_filename in files]
    if is_frozen:
        gc.freeze()
    return found


class _Rewritten:
    """The outermost function around some code, with all the functions in it."""

    def __init__(self, module: ast.Module, outermost: Function, file: str, flags: int) -> None:
        self._originals = {_fingerprint(code) for code in _codes_in(_compiled(module, file, flags))}
        self._functions = [node for node in ast.walk(outermost) if isinstance(node, Function)]
        self._spans = [_span(node) for node in self._functions]
        rewrite(outermost, file)
        for number, node in enumerate(self._functions):  # two lambdas on one line could not be told apart otherwise
            mark = ast.Constant(_MARK.format(number))
            if isinstance(node, ast.Lambda):
                node.body = ast.Subscript(ast.Tuple([mark, node.body], ast.Load()), ast.Constant(1), ast.Load())
            else:
                node.body.insert(0, ast.Expr(mark))
        self._codes = list(_codes_in(_with_helpers(_compiled(ast.fix_missing_locations(module), file, flags))))

    @classmethod
    def around(cls, code: CodeType, namespace: dict[str, Any]) -> _Rewritten | None:
        tree = syntax_tree(code.co_filename, namespace)
        line = code.co_firstlineno
        module = ast.Module([copy.deepcopy(node) for node in (tree.body if tree else ()) if _holds(node, line)], [])
        outermost = None
        for node in ast.walk(module):
            if isinstance(node, ast.ClassDef) and _holds(node, line):
                outermost = None
            elif isinstance(node, Function) and outermost is None and _contains(_span(node), code):
                outermost = node
        try:
            return None if outermost is None else cls(module, outermost, code.co_filename, code.co_flags & _FUTURE)
        except SyntaxError:
            return None

    def has(self, code: CodeType) -> bool:
        """Whether the source is what this code was compiled from. pytest rewrites that of an `assert`."""
        return _fingerprint(code) in self._originals or any(name.startswith("@py") for name in code.co_names)

    def code_for(self, old: CodeType) -> CodeType | None:
        for number in reversed(range(len(self._functions))):  # the innermost first
            name = getattr(self._functions[number], "name", "<lambda>")
            span = self._spans[number]
            if (name, span[0]) == (old.co_name, old.co_firstlineno) and _contains(span, old) and self.has(old):
                new = next((code for code in self._codes if _MARK.format(number) in code.co_consts), None)
                return new if new is not None and new.co_freevars == old.co_freevars else None
        return None


Span = tuple[int, tuple[int, int], tuple[int, int]]  # a function's first line, and where its body starts and ends


def _first_line(node: Any) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


def _holds(node: Any, line: int) -> bool:
    return _first_line(node) <= line <= node.end_lineno


def _span(node: Any) -> Span:
    first = node.body if isinstance(node, ast.Lambda) else node.body[0]
    start = (first.lineno, first.col_offset) if isinstance(node, ast.Lambda) else (_first_line(node), 0)
    return _first_line(node), start, (node.end_lineno, node.end_col_offset)


def _contains(span: Span, code: CodeType) -> bool:
    loads = (one.positions for one in dis.get_instructions(code) if one.opname.startswith("LOAD_"))
    places = [(at.lineno, at.col_offset or 0) for at in loads if at and at.lineno and at.end_col_offset]
    return bool(places) and all(span[1] <= place <= span[2] for place in places)


def _compiled(module: ast.Module, file: str, flags: int) -> CodeType:
    with warnings_ignored():
        return compile(module, file, "exec", flags, dont_inherit=True)


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)


def _with_helpers(code: CodeType) -> CodeType:
    def replaced(constant: Any) -> Any:
        if isinstance(constant, CodeType):
            return _with_helpers(constant)
        return helpers if isinstance(constant, str) and constant == HELPERS else constant

    return code.replace(co_consts=tuple(map(replaced, code.co_consts)))


def _fingerprint(code: CodeType) -> tuple[Any, ...]:
    """Not the bytecode itself, which depends on what else the file imports."""
    instructions = [one for one in dis.get_instructions(code) if not isinstance(one.argval, CodeType)]
    kinds = ("LOAD_", "STORE_", "BINARY_", "COMPARE_", "UNARY_", "IS_OP", "CONTAINS_OP")
    return code.co_firstlineno, *(str(one.argval) for one in instructions if one.opname.startswith(kinds))
