"""Draws from `random` and NumPy that the call does not seed. A file would repeat one for good.

Many models draw a uniform number that only matters in training. So at first such a number is a symbol, and no
generator moves. If the program then reads it, the next trace draws for real.
"""

from __future__ import annotations

import contextlib
import functools
import random
import sys
from collections.abc import Callable, Iterator
from types import FrameType

import numpy as np

from exporter.capture.sources import describe
from exporter.capture.state.updates import line_of
from exporter.capture.tracer import Tracer, active
from exporter.isolation.code_usage import is_models
from exporter.isolation.patches import Replacement, attributes_replaced
from exporter.isolation.reach import NUMPY_GENERATOR, PYTHON_GENERATOR
from exporter.isolation.running_code import Watcher, watching
from exporter.program import expressions as ex
from exporter.program.statements import If, Statement, operands_of, walk

_UNIFORM = {random: ("random", "uniform"), np.random: ("random", "random_sample", "rand", "uniform")}
_RELAYS = ("random", "secrets")


class PythonDraws(Watcher):
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._symbols: set[ex.Expr] = set()
        self._seeded: set[object] = set()
        self._line = ""  # of the first draw that is known to be unseeded

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        uniform = (self._diverted(module, name) for module, names in _UNIFORM.items() for name in names)
        with attributes_replaced([*uniform, *map(self._seeding, ("seed", "set_state"))]), watching(self):
            yield

    def called(self, owner: object, method: str, caller: FrameType) -> None:
        if owner is not PYTHON_GENERATOR and caller.f_globals.get("__name__") != "random":
            return
        if method == "urandom" or (method == "seed" and caller.f_locals.get("a") is None):
            # A RandomState asks the system for a seed even when it is given one.
            if "RandomState" not in (asker := _outside_of_relays(caller)).f_code.co_names:
                self._note(asker)
        elif owner is PYTHON_GENERATOR and method in ("seed", "setstate"):
            self._seeded.add(owner)
        elif owner is PYTHON_GENERATOR and method != "getstate" and owner not in self._seeded:
            self._note(_outside_of_relays(caller))

    def retrace_if_read(self, *, has_failed: bool = False) -> None:
        tracer = self._tracer
        if self._symbols and not tracer.is_lost:
            statements = filter(_has_effect, walk(tracer.body))
            operands = [*tracer.body.outputs, *(operand for step in statements for operand in operands_of(step))]
            if has_failed or not self._symbols.isdisjoint(ex.symbols_in(operands)):
                tracer.plan.draws_in_python = True
                tracer.retrace()

    def unseeded(self) -> str | None:
        """The line of such a draw, if the trace has made one."""
        state = self._tracer.python
        return self._line or (line_of(state, state.name_of(NUMPY_GENERATOR)) if self._numpy_has_drawn() else None)

    def _numpy_has_drawn(self) -> bool:
        """Its functions are written in Cython, whose calls no watcher hears. Another thread may draw as well."""
        state = self._tracer.python
        has_moved = NUMPY_GENERATOR not in self._seeded and any(native is NUMPY_GENERATOR for native in state.moved())
        return has_moved and bool(line_of(state, state.name_of(NUMPY_GENERATOR)))

    def _note(self, frame: FrameType) -> None:
        if is_models(frame.f_code):
            self._line = self._line or describe(frame.f_code.co_filename, frame.f_lineno)

    def _seeding(self, name: str) -> Replacement:
        plain = getattr(np.random, name)

        def seed(*args: object, **kwargs: object) -> None:
            if active.get() is self._tracer:
                if self._numpy_has_drawn() or all(argument is None for argument in (*args, *kwargs.values())):
                    self._note(sys._getframe(1))
                self._seeded.add(NUMPY_GENERATOR)
            plain(*args, **kwargs)

        return np.random, name, seed

    def _diverted(self, module: object, name: str) -> Replacement:
        plain: Callable[..., object] = getattr(module, name)
        generator, tracer = PYTHON_GENERATOR if module is random else NUMPY_GENERATOR, self._tracer

        def draw(*args: object, **kwargs: object) -> object:
            is_unit = not kwargs and (not args or (name == "uniform" and _is_unit_range(*args)))
            if active.get() is tracer and generator not in self._seeded:
                if is_unit and not tracer.plan.draws_in_python:
                    return tracer.wrapped(self._new_symbol())
                self._note(sys._getframe(1))
            return plain(*args, **kwargs)

        return module, name, functools.wraps(plain)(draw)

    def _new_symbol(self) -> ex.Expr:
        symbols = self._tracer.symbols
        self._symbols.add(drawn := symbols.new("draw", float, 0.5))
        for low, high in ((0.0, drawn), (drawn, 1.0)):  # so that a probability of 0 or 1 decides a branch
            for compare in (ex.less, ex.at_most):
                symbols.assume(ex.both(compare(low, high), ex.negate(compare(high, low))))
        return drawn


def _is_unit_range(*ends: object) -> bool:
    return all(type(end) in (int, float) for end in ends) and ends == (0, 1)


def _has_effect(statement: Statement) -> bool:
    if not isinstance(statement, If):
        return True
    return bool(statement.results) or any(map(_has_effect, statement.then.statements + statement.otherwise.statements))


def _outside_of_relays(frame: FrameType) -> FrameType:
    while frame.f_back is not None and frame.f_globals.get("__name__") in _RELAYS:
        frame = frame.f_back
    return frame
