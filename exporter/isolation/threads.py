"""Whether other threads have run while this one did something."""

import sys
import threading
from types import FrameType

_WAITING_MODULES = ("threading", "selectors")  # a thread that wakes from these leaves the frame that it slept in


def other_threads() -> dict[int, FrameType]:
    """But for the monitor of tqdm's progress bars, which wakes every few seconds and touches nothing of a model's."""
    monitors = {thread.ident for thread in threading.enumerate() if type(thread).__module__.startswith("tqdm.")}
    frames = sys._current_frames()
    return {thread: frames[thread] for thread in frames.keys() - monitors - {threading.get_ident()}}


def have_slept(threads: dict[int, FrameType]) -> bool:
    """Whether each is still in the same wait, as a notebook's event loop is."""
    now = other_threads() if threads else {}
    return all(
        now.get(thread) is frame and frame.f_globals.get("__name__") in _WAITING_MODULES
        for thread, frame in threads.items()
    )
