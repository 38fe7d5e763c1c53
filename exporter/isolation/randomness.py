"""Keeping the user's random state as it was, without making another thread's draws repeat."""

import contextlib
import random
import sys
import threading
from collections.abc import Iterator
from types import FrameType

import numpy as np
import torch

_WAITING_MODULES = ("threading", "selectors")  # a thread that wakes from these leaves the frame that it slept in


@contextlib.contextmanager
def private_randomness() -> Iterator[None]:
    """Afterwards rewind PyTorch's, Python's and NumPy's global generators, unless another thread may have drawn.

    In that case they stay advanced by the block's own draws, as after any call of the model.
    """
    others = _other_threads()
    generators = [torch.default_generator, *(torch.cuda.default_generators if torch.cuda.is_initialized() else ())]
    torch_states = [generator.get_state() for generator in generators]
    python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
    try:
        yield
    finally:
        if _have_slept(others):
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            for generator, state in zip(generators, torch_states, strict=True):
                generator.set_state(state)


def _other_threads() -> dict[int, FrameType]:
    """But for the monitor of tqdm's progress bars, which wakes every few seconds and draws nothing."""
    monitors = {thread.ident for thread in threading.enumerate() if type(thread).__module__.startswith("tqdm.")}
    frames = sys._current_frames()
    return {thread: frames[thread] for thread in frames.keys() - monitors - {threading.get_ident()}}


def _have_slept(threads: dict[int, FrameType]) -> bool:
    """Whether each is still in the same wait, as a notebook's event loop is."""
    now = _other_threads()
    return all(
        now.get(thread) is frame and frame.f_globals.get("__name__") in _WAITING_MODULES
        for thread, frame in threads.items()
    )
