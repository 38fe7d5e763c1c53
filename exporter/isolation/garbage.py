"""Python's garbage collector during an export."""

import contextlib
import gc
from collections.abc import Iterator

_NEVER = 2**31 - 1


@contextlib.contextmanager
def young_collections_only() -> Iterator[None]:
    """A full collection walks every object of every library, which takes as long as tracing a small model."""
    thresholds = gc.get_threshold()
    try:
        gc.set_threshold(*thresholds[:2], _NEVER)
        yield
    finally:
        gc.set_threshold(*thresholds)
