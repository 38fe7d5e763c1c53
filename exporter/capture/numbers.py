"""Python's arithmetic for the model's own code.

PyTorch's symbolic numbers depart from it: they round no int, floor a rounded quotient, take the base of a power to be
positive, and never raise.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from exporter.capture.shape_rules.sizes import broadcast_shapes
from exporter.capture.sources import EXPORTER, TORCH
from exporter.capture.symbolic import SYMBOLIC, Node, unwrapped
from exporter.capture.tracer import active, current_tracer
from exporter.isolation.patches import Replacement
from exporter.program import expressions as ex
from exporter.program.domains import requirements
from exporter.program.expressions import Condition, Expr, Number
from exporter.program.functions import FUNCTIONS, ROUNDINGS
from exporter.program.symbols import decide, minimum, simplified
from onnx_ops.core.arguments import leaves

# These compute on the model's behalf.
_RELAYS = (os.path.join(EXPORTER, "capture", "control_flow", ""), os.path.join(TORCH, "__init__.py"))


def applied(op: str, *operands: Number) -> Any:
    """One of `FUNCTIONS`. Where Python could raise, a guard holds the file to what the example does."""
    operands = tuple(map(simplified, operands))
    if not any(isinstance(operand, Expr) for operand in operands):
        return FUNCTIONS[op].compute(*operands)
    operands = tuple(map(_as_int_if_bool, operands))
    for condition, error in requirements(op, *operands):
        _raise_unless(condition, error)
    return ex.built(op, *operands)


def _raise_unless(condition: Condition, error: Exception) -> None:
    if not current_tracer().conditions.passes(condition, stands_in=True):
        raise error


def _power(base: Number, exponent: Number, modulus: Number | None = None) -> Number:
    if modulus is not None:
        _raise_unless(ex.at_most(0, exponent), ValueError("pow() of dynamic numbers finds no modular inverse"))
        return applied("mod", ex.power(base, exponent), modulus)
    if float not in map(ex.kind_of, (base, exponent)):
        base, exponent = ex.add(base, 0), ex.add(exponent, 0)
        is_fraction = not decide(exponent >= 0) and decide(exponent <= 0)  # as `2 ** -n` is, but for 1
        if not is_fraction and current_tracer().conditions.either_way(exponent >= 0, True):
            return ex.power(base, exponent)
    return applied("float_pow", base, exponent)


def _shift_left(number: Number, bits: Number) -> Number:
    _raise_unless(ex.at_most(0, bits), ValueError("negative shift count"))
    return ex.multiply(number, ex.power(2, bits))


def _shift_right(number: Number, bits: Number) -> Number:
    _raise_unless(ex.at_most(0, bits), ValueError("negative shift count"))
    if not isinstance(bits, Expr):
        return ex.floor_divide(number, 2**bits)
    most = ex.floor_divide(number, ex.power(2, minimum(bits, 62)))  # a larger power would not fit
    return ex.floor_divide(most, ex.where(bits > 62, 4, 1))


def _round(number: Any, digits: Number | None = None) -> Number:
    if digits is None:
        return applied("round", number)
    places = int(current_tracer().wrapped(digits))
    if ex.kind_of(number) is float:
        return ex.call("round_digits", number, places)
    step = 10 ** max(-places, 0)
    return number if step == 1 else (number + step // 2 - 1 + number // step % 2) // step * step  # a tie goes to even


def is_for_the_model() -> bool:
    frame = sys._getframe(2)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_RELAYS):
        frame = frame.f_back
    return active.get() is not None and not frame.f_code.co_filename.startswith((TORCH, EXPORTER))


def _method(kind: type, name: str, function: Callable[..., Number]) -> Replacement:
    plain = getattr(kind, name)

    def method(self: Any, *others: object) -> object:
        are_numbers = all(other is None or isinstance(other, (int, float, *SYMBOLIC)) for other in others)
        if not (are_numbers and isinstance(self.node, Node) and is_for_the_model()):
            return plain(self, *others)
        return current_tracer().wrapped(function(*map(unwrapped, (self, *others))))

    return kind, name, method


def _reflected(function: Callable[..., Number]) -> Callable[..., Number]:
    return lambda second, first: function(first, second)


def _on_bools(function: Callable[..., Number]) -> Callable[..., Number]:
    return lambda *operands: function(*map(_as_int_if_bool, operands))


def _as_int_if_bool(number: Number) -> Number:
    return ex.add(number, 0) if ex.kind_of(number) is bool else number


def _broadcast_shapes(*shapes: Any, plain: Callable[..., torch.Size] = torch.broadcast_shapes) -> torch.Size:
    """PyTorch takes two dynamic sizes for equal."""
    if active.get() is None or not any(isinstance(size, torch.SymInt) for size in leaves(shapes)):
        return plain(*shapes)
    sizes = broadcast_shapes([list(map(unwrapped, leaves(shape))) for shape in shapes])
    return torch.Size(map(current_tracer().wrapped, sizes))


def pythons_operators() -> Iterator[Replacement]:
    binary: dict[str, Callable[..., Number]] = {"pow": _power, "lshift": _shift_left, "rshift": _shift_right}
    binary |= {op: functools.partial(applied, op) for op in ("truediv", "floordiv", "mod")}
    methods = {f"__{op}__": function for op, function in binary.items()}
    methods |= {f"__r{op}__": _reflected(function) for op, function in binary.items()}
    methods |= {f"__{op}__": functools.partial(applied, op) for op in ROUNDINGS} | {"__round__": _round}
    for kind in (torch.SymInt, torch.SymFloat):
        yield from (_method(kind, name, function) for name, function in methods.items() if hasattr(kind, name))
    for op, function in {"add": ex.add, "sub": ex.subtract, "mul": ex.multiply}.items():
        for name, ordered in ((f"__{op}__", function), (f"__r{op}__", _reflected(function))):
            yield _method(torch.SymBool, name, _on_bools(ordered))
    yield torch, "broadcast_shapes", _broadcast_shapes
    yield torch.SymFloat, "__bool__", lambda self: bool(self != 0)
