"""Ctrl-C and SIGTERM at a moment of our choosing, so that neither lands between a change and its undoing."""

import contextlib
import signal
import threading
from collections.abc import Iterator

_FATAL = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_pending: list[int] = []


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Hold a Ctrl-C back until `checkpoint` or the end of the block. A second one is raised at once.

    The block then ends in KeyboardInterrupt, whatever the code within made of it.
    """
    if not _is_main_thread() or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield  # no signal arrives here, or an outer block or the application handles it
        return
    _pending.clear()
    try:
        signal.signal(signal.SIGINT, _hold)
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if _pending:
            _pending.clear()
            raise KeyboardInterrupt from None


class _Terminated(BaseException):
    pass


@contextlib.contextmanager
def termination_unwinds() -> Iterator[None]:
    """A signal that would end the process at once first unwinds the block, so that it removes its drafts."""
    fatal = [number for number in _FATAL if _is_main_thread() and signal.getsignal(number) is signal.SIG_DFL]
    received: list[int] = []

    def unwind(number: int, _: object) -> None:
        received.append(number)
        if len(received) == 1:  # `timeout` sends two, and the second must not cut the unwinding short
            raise _Terminated

    try:
        for number in fatal:
            signal.signal(number, unwind)
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])


def checkpoint() -> None:
    """Raise a Ctrl-C that was held back. Call it often, where an exception is safe."""
    if _pending and _is_main_thread():
        raise KeyboardInterrupt


def _hold(number: int, _: object) -> None:
    _pending.append(number)
    if len(_pending) > 1:
        raise KeyboardInterrupt


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
