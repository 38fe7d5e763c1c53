"""A `raise` on a dynamic condition that a caller catches, as a branch.

The If opens at the raise and stays open until the caller's `try` ends. Its other side is that `try`, run again with the
error raised at its start.

try: BODY           ->  def run(error):
except E: HANDLER           try: raise_if_any(error); BODY
                            except E: HANDLER
                        try_statement(site, run, dead)
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import itertools
from collections.abc import Callable
from types import FrameType

from exporter.capture.assertions import catching_frame
from exporter.capture.control_flow.branches import Names, condition_of, open_branch
from exporter.capture.signals import Place, Site
from exporter.capture.sources import EXPORTER, TORCH, model_frames
from exporter.capture.tracer import Tracer, active, current_tracer
from exporter.program import expressions as ex
from exporter.program.expressions import Expr
from exporter.program.statements import Block

Error = BaseException | type[BaseException]


@dataclasses.dataclass
class _Try:
    site: Site
    run: Callable[[Error | None], None]
    dead: Names
    block: Block  # the one in which a branch can open
    branches: contextlib.ExitStack


_innermost: contextvars.ContextVar[_Try | None] = contextvars.ContextVar("try", default=None)


def try_statement(place: Place, run: Callable[[Error | None], None], dead: Names) -> None:
    if (tracer := active.get()) is None:
        return run(None)
    with contextlib.ExitStack() as branches:
        token = _innermost.set(_Try(Site(*place), run, dead, tracer.block, branches))
        try:
            return run(None)
        finally:
            _innermost.reset(token)


def raise_if_any(error: Error | None) -> None:
    if error is not None:
        raise error


def passes(test: object, answer: bool, error: Callable[[], Error] | None = None) -> bool:
    """For a test whose other answer only raises this error."""
    condition = condition_of(test)
    if not isinstance(condition, Expr):
        return condition
    tracer, passing = current_tracer(), condition if answer else ex.negate(condition)
    if (catcher := catching_frame()) is None:
        return answer == tracer.conditions.assume(passing)
    if error is not None and tracer.conditions.can_convert(catcher):
        tracer.retrace()
    statement = _innermost.get()
    if error is None or statement is None or not _can_branch(tracer, statement, catcher):
        return answer == tracer.conditions.follow(passing, True)
    assert isinstance(passing, Expr)
    sides = statement.run, lambda: statement.run(error())
    statement.branches.enter_context(open_branch(tracer, statement.site, passing, *sides, statement.dead))
    statement.block = tracer.block
    return answer


def _can_branch(tracer: Tracer, statement: _Try, catcher: FrameType) -> bool:
    """Not if the error would pass through a `with` or a `finally`, which only one of the sides would run."""
    between = (frame.f_code for frame in itertools.takewhile(lambda frame: frame is not catcher, model_frames()))
    if any(code.co_exceptiontable and not code.co_filename.startswith((TORCH, EXPORTER)) for code in between):
        return False
    is_its_own = catcher.f_code is statement.run.__code__ and tracer.block is statement.block
    return is_its_own and statement.site not in tracer.plan.graph_breaks
