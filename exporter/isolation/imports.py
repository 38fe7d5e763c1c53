"""Shortening the imports of a process that is the command's own, and that ends with it."""

from __future__ import annotations

import contextlib
import gc
import sys
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import cast

_is_own_process = False


def own_the_process() -> None:
    """Until this is called, the functions below do nothing."""
    global _is_own_process
    _is_own_process = True


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Around large imports. The libraries' objects live to the end, so the garbage collector need never walk them."""
    if not _is_own_process or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def hide_packages(names: Iterable[str]) -> None:
    """They seem not to be installed from now on, so a library that can do without them does not import them."""
    for name in names if _is_own_process else ():
        sys.modules.setdefault(name, cast(ModuleType, None))
