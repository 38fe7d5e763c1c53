"""Ignoring the warnings of one thread. `warnings.catch_warnings` would swallow those of every other too."""

import contextlib
import threading
import warnings
from collections.abc import Iterator
from typing import Any


class _OfOneThread:
    """Stands where a warning filter has the pattern for its message."""

    def __init__(self) -> None:
        self.thread: int | None = threading.get_ident()

    def match(self, _: str) -> bool:
        return threading.get_ident() == self.thread


@contextlib.contextmanager
def warnings_ignored() -> Iterator[None]:
    pattern = _OfOneThread()
    entry = ("ignore", pattern, Warning, None, 0)
    filters: Any = warnings.filters
    try:
        filters.insert(0, entry)
        yield
    finally:
        pattern.thread = None  # another thread may have copied the list
        with contextlib.suppress(ValueError):
            filters.remove(entry)
