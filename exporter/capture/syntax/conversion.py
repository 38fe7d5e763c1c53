"""Giving functions their rewritten code, for the length of a capture."""

from __future__ import annotations
import __future__

import ast
import contextlib
import copy
import dis
import functools
import operator
from types import CodeType

from exporter.capture.control_flow import helpers
from exporter.capture.control_flow.builtins import shadows
from exporter.capture.signals import Plan
from exporter.capture.syntax.nodes import HELPERS
from exporter.capture.syntax.rewriting import rewrite
from exporter.capture.syntax.source_files import syntax_tree
from exporter.isolation.function_code import codes_in, functions_in, replace_code, replace_globals
from exporter.isolation.silence import warnings_ignored

_FUTURE = functools.reduce(operator.or_, (getattr(__future__, n).compiler_flag for n in __future__.all_feature_names))
_MARK = "<function {}>"
Function = ast.FunctionDef | ast.Lambda


class Conversions(contextlib.ExitStack):
    """On plain values the new code does what the old did, so another thread may run it meanwhile."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self._plan = plan

    def convert_pending(self) -> None:
        pending, self._plan.to_convert = self._plan.to_convert, {}
        live = functions_in({code.co_filename for code in pending})
        for code, namespace in pending.items():
            if code in self._plan.converted:
                continue
            self._plan.converted.add(code)
            rewritten = _Rewritten.around(code, namespace)
            if rewritten is None or not rewritten.has(code):
                self._plan.without_source.add(code)
                replace_globals(namespace, shadows(code, namespace), self)
                continue
            for function in live:
                old = function.__code__
                if old.co_filename == code.co_filename and (new := rewritten.code_for(old)) is not None:
                    replace_code(function, new, self)
                    self._plan.converted.update(codes_in(old), codes_in(new))


class _Rewritten:
    """The outermost function around some code, with all the functions in it."""

    def __init__(self, module: ast.Module, outermost: Function, file: str, flags: int) -> None:
        self._originals = {_fingerprint(code) for code in codes_in(_compiled(module, file, flags))}
        self._functions = [node for node in ast.walk(outermost) if isinstance(node, Function)]
        self._spans = [_span(node) for node in self._functions]
        rewrite(outermost, file)
        for number, node in enumerate(self._functions):  # two lambdas on one line could not be told apart otherwise
            mark = ast.Constant(_MARK.format(number))
            if isinstance(node, ast.Lambda):
                node.body = ast.Subscript(ast.Tuple([mark, node.body], ast.Load()), ast.Constant(1), ast.Load())
            else:
                node.body.insert(0, ast.Expr(mark))
        self._codes = list(codes_in(_with_helpers(_compiled(ast.fix_missing_locations(module), file, flags))))

    @classmethod
    def around(cls, code: CodeType, namespace: dict[str, object]) -> _Rewritten | None:
        tree = syntax_tree(code.co_filename, namespace)
        line = code.co_firstlineno
        module = ast.Module([copy.deepcopy(node) for node in (tree.body if tree else ()) if _holds(node, line)], [])
        functions = (node for node in ast.walk(module) if isinstance(node, Function))
        outermost = next((node for node in functions if _contains(_span(node), code)), None)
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


def _first_line(node: ast.stmt | ast.expr) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


def _holds(node: ast.stmt, line: int) -> bool:
    return _first_line(node) <= line <= (node.end_lineno or 0)


def _span(node: Function) -> Span:
    start = (node.body.lineno, node.body.col_offset) if isinstance(node, ast.Lambda) else (_first_line(node), 0)
    return _first_line(node), start, (node.end_lineno or 0, node.end_col_offset or 0)


def _contains(span: Span, code: CodeType) -> bool:
    loads = (step.positions for step in dis.get_instructions(code) if step.opname.startswith("LOAD_"))
    places = [(at.lineno, at.col_offset or 0) for at in loads if at and at.lineno and at.end_col_offset]
    return bool(places) and all(span[1] <= place <= span[2] for place in places)


def _compiled(module: ast.Module, file: str, flags: int) -> CodeType:
    with warnings_ignored():
        return compile(module, file, "exec", flags, dont_inherit=True)


def _with_helpers(code: CodeType) -> CodeType:
    def replaced(constant: object) -> object:
        if isinstance(constant, CodeType):
            return _with_helpers(constant)
        return helpers if isinstance(constant, str) and constant == HELPERS else constant

    return code.replace(co_consts=tuple(map(replaced, code.co_consts)))


def _fingerprint(code: CodeType) -> tuple[object, ...]:
    """Not the bytecode itself, which depends on what else the file imports."""
    instructions = [step for step in dis.get_instructions(code) if not isinstance(step.argval, CodeType)]
    kinds = ("LOAD_", "STORE_", "BINARY_", "COMPARE_", "UNARY_", "IS_OP", "CONTAINS_OP")
    return code.co_firstlineno, *(str(step.argval) for step in instructions if step.opname.startswith(kinds))
