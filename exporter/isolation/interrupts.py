"""Ctrl-C and SIGTERM at a moment of our choosing, so that neither lands between a change and its undoing."""

import contextlib
import signal
import socket
import threading
from collections.abc import Callable, Iterator

_FATAL = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_STOPPING = [signal.SIGINT, *_FATAL]
_native_calls: list[Callable[[], object]] = []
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


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """For a few quick steps that must all be taken. Ctrl-C and SIGTERM act after them."""
    numbers = [number for number in _STOPPING if _is_main_thread() and callable(signal.getsignal(number))]
    received: list[int] = []
    handlers = {number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in received:
            signal.raise_signal(number)


@contextlib.contextmanager
def stopping_native_calls() -> Iterator[None]:
    """Python runs a handler only once a native call has returned. So a thread hears of the signal, and stops those.

    A process has one descriptor for that, so this is for the command, which owns its process.
    """
    if not _is_main_thread():
        yield
        return
    reader, writer = socket.socketpair()

    def listen() -> None:
        while heard := reader.recv(1):
            if heard[0] in _STOPPING:
                for stop in list(_native_calls):
                    stop()

    writer.setblocking(False)
    listener, before = threading.Thread(target=listen, daemon=True), signal.set_wakeup_fd(writer.fileno())
    with reader, writer:
        listener.start()
        try:
            yield
        finally:
            signal.set_wakeup_fd(before)
            writer.shutdown(socket.SHUT_WR)
            listener.join()


@contextlib.contextmanager
def stoppable(stop: Callable[[], object]) -> Iterator[None]:
    """Around a native call, which `stop` makes raise from another thread."""
    _native_calls.append(stop)
    try:
        yield
    except Exception:
        checkpoint()
        raise
    finally:
        _native_calls.remove(stop)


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
