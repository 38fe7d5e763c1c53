"""An `assert`, or an `if` that only raises, is no branch, unless the model catches what it raises."""

from __future__ import annotations

import ast
import bisect
import dis
import functools
from collections.abc import Collection
from types import CodeType, FrameType

from exporter.capture.sources import EXPORTER, TORCH, model_frames
from exporter.capture.syntax.source_files import syntax_tree

_FILLERS = ("EXTENDED_ARG", "NOP", "NOT_TAKEN")
_LEAVING = ("JUMP", "RETURN", "YIELD", "FOR_ITER")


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


def catching_frame(errors: Collection[str] | None = None) -> FrameType | None:
    """The innermost frame within a `try` that would go on after one of these errors, or after any."""
    for frame in model_frames():
        code = frame.f_code
        if code.co_exceptiontable and not code.co_filename.startswith((TORCH, EXPORTER)):
            for lines, caught in _handlers(syntax_tree(code.co_filename, frame.f_globals)):
                is_within = frame.f_lineno in lines and lines.start >= code.co_firstlineno
                if is_within and (errors is None or not caught or caught.intersection(errors)):
                    return frame
    return None


@functools.lru_cache(maxsize=64)
def _handlers(tree: ast.Module | None) -> list[tuple[range, set[str]]]:
    """The lines of each `try` body, and the names in each of its handlers that does not end by raising."""
    return [
        (
            range(node.body[0].lineno, (node.body[-1].end_lineno or 0) + 1),
            {name.id for name in ast.walk(handler.type or ast.Pass()) if isinstance(name, ast.Name)},
        )
        for node in ast.walk(tree or ast.Pass())
        if isinstance(node, ast.Try)
        for handler in node.handlers
        if not isinstance(handler.body[-1], ast.Raise)
    ]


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
