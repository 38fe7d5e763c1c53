"""An `assert` on a tensor's values is a branch on data, but one whose other side only raises."""

from __future__ import annotations

import dis
import itertools
from collections.abc import Sequence
from types import FrameType

_FILLERS = ("EXTENDED_ARG", "NOP", "NOT_TAKEN", "TO_BOOL")


def truth_that_passes(frame: FrameType) -> bool | None:
    """The truth value that avoids an AssertionError, if the frame is testing the condition of an `assert`."""
    code = [one for one in dis.get_instructions(frame.f_code) if one.opname not in _FILLERS]
    jump, *following = _from(code, frame.f_lasti)
    if not (jump.opname.startswith("POP_JUMP") and jump.opname.endswith(("IF_TRUE", "IF_FALSE"))):
        return None
    jumps_if = jump.opname.endswith("IF_TRUE")
    if _starts_failure(following[0]):
        return jumps_if
    return not jumps_if if _starts_failure(_from(code, jump.argval)[0]) else None


def _from(code: Sequence[dis.Instruction], offset: int) -> list[dis.Instruction]:
    return list(itertools.dropwhile(lambda one: one.offset < offset, code))


def _starts_failure(instruction: dis.Instruction) -> bool:
    is_common_constant = instruction.opname == "LOAD_COMMON_CONSTANT" and "AssertionError" in instruction.argrepr
    return is_common_constant or instruction.opname == "LOAD_ASSERTION_ERROR"
