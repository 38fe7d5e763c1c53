"""All that a capture changes in PyTorch for the whole process. Each patch lasts for one trace."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Iterator
from unittest import mock

import torch
from torch.onnx._internal.exporter import _flags


class _TrueInThisThread:
    """A flag that leaves other threads as they are. PyTorch skips some checks under a true one."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def __bool__(self) -> bool:
        return threading.get_ident() == self._thread

    def __or__(self, other: bool) -> bool:
        return bool(self) | other

    def __and__(self, other: bool) -> bool:
        return bool(self) & other

    def __eq__(self, other: object) -> bool:
        return bool(self) == other

    __ror__, __rand__ = __or__, __and__


@contextlib.contextmanager
def patched() -> Iterator[None]:
    here = _TrueInThisThread()
    with (
        # Libraries read these three to choose a path that can be exported.
        mock.patch.object(torch.compiler, "_is_compiling_flag", here),
        mock.patch.object(torch.compiler, "_is_exporting_flag", here),
        mock.patch.object(_flags, "_is_onnx_exporting", here),
        # Compiled functions run as written, and `torch.cond` hands over its branches as they are.
        torch.compiler.set_stance("force_eager"),
        # A shape function logs the error that it raises. We try some at sizes where they must fail.
        _silent_in_this_thread(logging.getLogger("torch._subclasses.fake_tensor")),
    ):
        yield


@contextlib.contextmanager
def _silent_in_this_thread(logger: logging.Logger) -> Iterator[None]:
    here = _TrueInThisThread()

    def is_from_another(record: logging.LogRecord) -> bool:
        return not here

    logger.addFilter(is_from_another)
    try:
        yield
    finally:
        logger.removeFilter(is_from_another)
