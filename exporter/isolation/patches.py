"""All that a trace changes in PyTorch. Each change lasts for that trace."""

import contextlib
import logging
import sys
import threading
from collections.abc import Iterable, Iterator
from unittest import mock

import torch
from torch.onnx._internal.exporter import _flags

from exporter.torch_internals import compiling_and_exporting

Replacement = tuple[object, str, object]  # an owner, the name of its attribute, and what stands in for that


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
def torch_patched(replacements: Iterable[Replacement]) -> Iterator[None]:
    here = _TrueInThisThread()
    with (
        # Libraries read these three to choose a path that can be exported.
        compiling_and_exporting(here),
        mock.patch.object(_flags, "_is_onnx_exporting", here),
        # Compiled functions run as written, and `torch.cond` hands over its branches as they are.
        torch.compiler.set_stance("force_eager"),
        contextlib.ExitStack() as undo,
    ):
        # A shape function logs the error that it raises. We try some at sizes where they must fail.
        logger = logging.getLogger("torch._subclasses.fake_tensor")
        logger.addFilter(is_from_another_thread := lambda _: not here)
        undo.callback(logger.removeFilter, is_from_another_thread)
        undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        undo.enter_context(attributes_replaced(replacements))
        yield


@contextlib.contextmanager
def attributes_replaced(replacements: Iterable[Replacement]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for replacement in replacements:
            undo.enter_context(mock.patch.object(*replacement))
        yield


def step_counts_as_numbers() -> Iterator[Replacement]:
    """As in eager. In an export, optimizers would compute their bias correction in float32."""
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.optim.") and "_get_value" in vars(module):
            yield module, "_get_value", lambda count: count.item() if isinstance(count, torch.Tensor) else count
