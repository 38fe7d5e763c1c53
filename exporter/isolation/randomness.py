"""Keeping the user's random state as it was, without making another thread's draws repeat."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch

from exporter.isolation.threads import have_slept, other_threads


@contextlib.contextmanager
def private_randomness() -> Iterator[None]:
    """Afterwards rewind PyTorch's, Python's and NumPy's global generators, unless another thread may have drawn.

    In that case they stay advanced by the block's own draws, as after any call of the model.
    """
    others = other_threads()
    generators = [torch.default_generator, *(torch.cuda.default_generators if torch.cuda.is_initialized() else ())]
    torch_states = [generator.get_state() for generator in generators]
    python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
    try:
        yield
    finally:
        if have_slept(others):
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            for generator, state in zip(generators, torch_states, strict=True):
                generator.set_state(state)
