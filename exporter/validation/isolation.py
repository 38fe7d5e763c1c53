"""Let a model run, then put back everything of the user's that the run may have changed."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
from collections.abc import Iterator
from typing import Any

import torch

_OPAQUE = (str, bytes, int, float, type(None), type, logging.Logger, torch.fx.Graph)
_HELPER_DEPTH = 2  # how far to follow objects that are not modules: a cache, then its layers


class Snapshot:
    """The Python side of a model: attributes, containers, and which memory each tensor looks at.

    No tensor data is copied. `MutationTracker` saves the data that a run is about to overwrite.
    """

    def __init__(self, *roots: Any) -> None:
        self._seen: dict[int, Any] = {}
        self._containers: list[tuple[Any, list[Any]]] = []
        self._tensors: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]] = []
        self._visit(roots, _HELPER_DEPTH)

    def changed(self) -> bool:
        return any(_differs(container, items) for container, items in self._containers)

    def restore(self) -> None:
        for container, items in self._containers:
            if _differs(container, items):
                _refill(container, items)
        for tensor, alias, grad in self._tensors:
            if _memory_of(tensor) != _memory_of(alias):
                tensor.data = alias
            if tensor.is_leaf and tensor.grad is not grad:
                tensor.grad = grad

    def _visit(self, item: Any, depth: int) -> None:
        if isinstance(item, _OPAQUE) or id(item) in self._seen:
            return
        self._seen[id(item)] = item
        if isinstance(item, torch.Tensor):
            if type(item) in (torch.Tensor, torch.nn.Parameter) and item.layout == torch.strided:
                self._tensors.append((item, item.detach(), item.grad if item.is_leaf else None))
        elif isinstance(item, torch.nn.Module):
            self._visit(vars(item), _HELPER_DEPTH)
        elif isinstance(item, functools.partial):
            self._visit((item.func, item.args, item.keywords), depth)
        elif isinstance(item, dict | list | set | tuple):
            items = _items_of(item)
            if not isinstance(item, tuple):
                self._containers.append((item, items))
            for child in items:
                self._visit(child, depth)
        elif depth and hasattr(item, "__dict__") and not (inspect.ismodule(item) or inspect.isroutine(item)):
            self._visit(vars(item), depth - 1)


def _items_of(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _differs(container: Any, items: list[Any]) -> bool:
    return list(map(id, _items_of(container))) != list(map(id, items))


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True):
            container[key] = value
    elif isinstance(container, list):
        container.extend(items)
    else:
        container.update(items)


def _memory_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


@contextlib.contextmanager
def plain_eager() -> Iterator[None]:
    """Eager PyTorch without gradients, compilation or TF32."""
    # The fused attention path zeroes padded positions, which the layers as written do not.
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.inference_mode(False), torch.no_grad(), torch.compiler.set_stance("force_eager"), full_float32():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)


@contextlib.contextmanager
def full_float32() -> Iterator[None]:
    """Turn off TF32, and the bfloat16 shortcut of the CPU, for the length of the block."""
    cudnn, mkldnn = torch.backends.cudnn, torch.backends.mkldnn
    backends: list[Any] = [torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn]  # type: ignore[attr-defined]
    precisions = [(backend, backend.fp32_precision) for backend in backends]
    with contextlib.ExitStack() as undo:
        undo.callback(_set_precisions, precisions)
        # PyTorch has an older set of switches, and refuses to read them once they disagree with the newer.
        with contextlib.suppress(RuntimeError):
            if (matmul := torch.get_float32_matmul_precision()) != "highest":
                undo.callback(torch.set_float32_matmul_precision, matmul)
                torch.set_float32_matmul_precision("highest")
        with contextlib.suppress(RuntimeError):
            if torch.cuda.is_initialized() and cudnn.allow_tf32:
                undo.callback(setattr, cudnn, "allow_tf32", True)
                cudnn.allow_tf32 = False
        for backend in backends:
            if backend.fp32_precision not in ("ieee", "none"):
                backend.fp32_precision = "ieee"
        yield


def _set_precisions(precisions: list[tuple[Any, str]]) -> None:
    for backend, precision in precisions:
        if backend.fp32_precision != precision:
            backend.fp32_precision = "none"  # inherits, which may be how the user had it
        if backend.fp32_precision != precision:
            backend.fp32_precision = precision
