"""Watching which functions this thread calls, with `sys.setprofile`. A profiler sees none of the calls meanwhile."""

from __future__ import annotations

import contextlib
import inspect
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from exporter.isolation.code_usage import Home, home_of
from exporter.isolation.outside import acts_outside

_SIGNALS = signal.valid_signals()
_IMPORTING = "_find_and_load"


class Watcher:
    """Hears of the code that runs, but for our own and for what an import or a signal runs."""

    def ran(self, frame: FrameType) -> None:
        """Before a function's first call, and perhaps before later ones; before each step of a generator.

        Before each call, if it acts outside Python's objects.
        """

    def called(self, owner: object, method: str, caller: FrameType) -> None:
        """Before each call of a function or a method that is written in C."""

    def importing(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.watchers: list[Watcher] = []
        self.known: dict[int, object] = {}  # the code that every watcher has heard of
        self.on_return: dict[int, Callable[[FrameType], None]] = {}  # by the id of the code
        self.hook: Callable[[FrameType, str, Any], None] | None = None


_thread = _Thread()


def _new_hook() -> Callable[[FrameType, str, Any], None]:
    watchers, known, on_return = _thread.watchers, _thread.known, _thread.on_return
    # A handler of a signal runs in this thread, and is no part of what it was doing.
    handlers = {id(getattr(signal.getsignal(number), "__code__", None)) for number in _SIGNALS}
    asides: list[tuple[FrameType, contextlib.ExitStack]] = []

    def hook(frame: FrameType, event: str, function: Any) -> None:
        code = frame.f_code
        if asides:
            if event == "return" and frame is asides[0][0]:
                asides.pop()[1].close()
        elif event == "call":
            if id(code) not in known:
                first_call(frame)
        elif event == "c_call":
            if home_of(code.co_filename):
                for watcher in watchers:
                    watcher.called(getattr(function, "__self__", None), function.__name__, frame)
        elif event == "return" and id(code) in on_return:
            on_return[id(code)](frame)

    def first_call(frame: FrameType) -> None:
        code, file = frame.f_code, frame.f_code.co_filename
        # The methods of a dataclass have no file, but have the globals of its module.
        home = home_of(str(frame.f_globals.get("__file__", file)) if file == "<string>" else file)
        if id(code) in handlers:
            asides.append((frame, contextlib.ExitStack()))
            return
        if code.co_name == _IMPORTING and home is Home.FRAMEWORK:
            asides.append((frame, stack := contextlib.ExitStack()))
            for watcher in watchers:
                stack.enter_context(watcher.importing())
            return
        if home is Home.OURS or not (code.co_flags & inspect.CO_GENERATOR or acts_outside(frame)):
            known[id(code)] = code
        if home is not Home.OURS and (home is not Home.FRAMEWORK or file != "<string>"):
            for watcher in watchers:
                watcher.ran(frame)

    return hook


@contextlib.contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    is_first = not _thread.watchers
    outer: Any = sys.getprofile()
    known = dict(_thread.known)
    try:
        _thread.watchers.append(watcher)
        _thread.known.clear()
        if is_first:
            _thread.hook = _new_hook()
        sys.setprofile(_thread.hook)
        yield
    finally:
        _thread.watchers[:] = [other for other in _thread.watchers if other is not watcher]
        _thread.known.update(known)
        if is_first or outer is not _thread.hook:
            sys.setprofile(outer if callable(outer) else None)
        if is_first:
            _thread.on_return.clear()
            _thread.known.clear()
            if hasattr(outer, "enable"):  # cProfile's, which is no function
                outer.enable()


def is_watching() -> bool:
    """Not so once the model has started a profiler, or has overflowed the stack."""
    return sys.getprofile() is _thread.hook


def on_return(frame: FrameType, look: Callable[[FrameType], None]) -> None:
    """For this and each later call of the function."""
    _thread.on_return[id(frame.f_code)] = look


def may_call_back(function: object) -> bool:
    """Whether this function of PyTorch's may run code of the model's, as `backward` does."""
    return inspect.isfunction(function) and function.__module__ != "torch.nn.functional"


def unwatched(function: Callable[..., Any], /, *args: object) -> Any:
    """Calls at full speed a function that runs none of the model's code."""
    if sys.version_info >= (3, 12) or sys.getprofile() is not _thread.hook:  # there a switch costs more than it saves
        return function(*args)
    sys.setprofile(None)
    try:
        return function(*args)
    finally:
        sys.setprofile(_thread.hook)
