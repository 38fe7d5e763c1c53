"""Whether a test leads straight to a `raise`, and whether the model might catch an error."""

from __future__ import annotations

import ast
import bisect
import dis
import functools
from types import CodeType, FrameType

from exporter.capture.sources import model_frames
from exporter.capture.syntax.exits import goes_on_after
from exporter.capture.syntax.scopes import may_suppress
from exporter.capture.syntax.source_files import syntax_tree
from exporter.isolation.code_usage import Home, home_of

_FILLERS = ("EXTENDED_ARG", "NOP", "NOT_TAKEN")
_LEAVING = ("JUMP", "RETURN", "YIELD", "FOR_ITER")
_CAUGHT_BY_PYTHON = ("__getitem__", "__next__", "__getattr__")  # a loop or `hasattr` may take their errors as answers
_NOT_OF_OPS = {"ImportError", "KeyError", "AttributeError", "StopIteration", "OutOfMemoryError", "KeyboardInterrupt"}
_NOT_OF_OPS |= {"AssertionError", "OverflowError", "ValueError", "ZeroDivisionError"}


def truth_that_passes(frame: FrameType) -> bool | None:
    """The answer that avoids a `raise`, if the other one leads straight to it. Bytecode serves where source is lost."""
    code = _instructions(frame.f_code)
    at = _index(code, frame.f_lasti + 1) - 1
    # Tuples are compared by asking whether members are equal, and a "no" settles the comparison.
    mismatch = {"==": False, "!=": True}.get(code[at].argval) if code[at].opname == "COMPARE_OP" else None
    at += mismatch is not None
    at += code[at].opname == "TO_BOOL"
    jump = code[at]
    if not (jump.opname.startswith("POP_JUMP") and jump.opname.endswith(("IF_TRUE", "IF_FALSE"))):
        return None
    jumps_if = jump.opname.endswith("IF_TRUE")
    raises = {jumps_if: _raises(code, _index(code, jump.argval)), not jumps_if: _raises(code, at + 1)}
    if raises[True] == raises[False]:
        return None
    return raises[False] if mismatch is None else raises[mismatch] or None


def is_raising(frame: FrameType) -> bool:
    """Whether it comes to a `raise` before any jump."""
    code = _instructions(frame.f_code)
    return _raises(code, _index(code, frame.f_lasti))


def catching_frame(*, of_op: bool = False) -> FrameType | None:
    """The innermost frame that might go on after an error. In doubt it says that one might."""
    for frame in model_frames():
        code, home = frame.f_code, home_of(frame.f_code.co_filename)
        if home is Home.USER and code.co_name in _CAUGHT_BY_PYTHON:
            return frame
        if code.co_exceptiontable and home >= Home.PACKAGE:
            if (tree := syntax_tree(code.co_filename, frame.f_globals)) is None:
                return frame
            for lines, caught in _handlers(tree, home):
                is_within = frame.f_lineno in lines and lines.start >= code.co_firstlineno
                if is_within and not (of_op and caught and caught <= _NOT_OF_OPS):
                    return frame
    return None


@functools.lru_cache(maxsize=64)
def _handlers(tree: ast.Module, home: Home) -> list[tuple[range, set[str]]]:
    """The lines of each block after which an error may be dropped, and the names of those errors if they are known."""
    found: list[tuple[ast.Try | ast.TryStar | ast.With, set[str]]] = []
    for node in ast.walk(tree):
        if isinstance(node, (ast.Try, ast.TryStar)):
            found += [(node, _names_in(handler)) for handler in node.handlers if goes_on_after(handler.body)]
            found += [(node, set[str]())] * any(isinstance(last, ast.Return) for last in node.finalbody)
        elif isinstance(node, ast.With) and may_suppress(node):
            found += [(node, set())] if home is Home.USER or "suppress" in ast.unparse(node.items[0]) else []
    return [(range(node.body[0].lineno, (node.body[-1].end_lineno or 0) + 1), names) for node, names in found]


def _names_in(handler: ast.ExceptHandler) -> set[str]:
    kinds = handler.type.elts if isinstance(handler.type, ast.Tuple) else filter(None, [handler.type])
    return {ast.unparse(kind).rpartition(".")[2] for kind in kinds}


@functools.lru_cache(maxsize=256)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [instruction for instruction in dis.get_instructions(code) if instruction.opname not in _FILLERS]


def _index(code: list[dis.Instruction], offset: int) -> int:
    return bisect.bisect_left(code, offset, key=lambda instruction: instruction.offset)


def _raises(code: list[dis.Instruction], start: int) -> bool:
    for at in range(start, len(code)):
        if code[at].opname == "RAISE_VARARGS":
            return True
        if any(word in code[at].opname for word in _LEAVING):
            return False
    return False
