"""All that a capture changes in PyTorch for the whole process. Each patch lasts for one trace."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Iterator
from unittest import mock

import torch
from torch.onnx._internal.exporter import _flags


@contextlib.contextmanager
def patched() -> Iterator[None]:
    with (
        # Libraries read these three to choose a path that can be exported.
        mock.patch.object(torch.compiler, "_is_compiling_flag", True),
        mock.patch.object(torch.compiler, "_is_exporting_flag", True),
        mock.patch.object(_flags, "_is_onnx_exporting", True),
        # Compiled functions run as written, and `torch.cond` hands over its branches as they are.
        torch.compiler.set_stance("force_eager"),
        # A shape function logs the error that it raises. We try some at sizes where they must fail.
        _silent_in_this_thread(logging.getLogger("torch._subclasses.fake_tensor")),
    ):
        yield


@contextlib.contextmanager
def _silent_in_this_thread(logger: logging.Logger) -> Iterator[None]:
    thread = threading.get_ident()

    def is_from_another(record: logging.LogRecord) -> bool:
        return threading.get_ident() != thread

    logger.addFilter(is_from_another)
    try:
        yield
    finally:
        logger.removeFilter(is_from_another)
