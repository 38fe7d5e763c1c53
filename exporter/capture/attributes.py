"""The attributes of a module tree, which a forward pass may assign to."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

_PLAIN = frozenset(vars(torch.nn.Module())) - {"_buffers", "_parameters", "_modules"}


class Snapshot:
    """The contents of each module's `__dict__`, and of the lists and dicts directly in it."""

    def __init__(self, root: torch.nn.Module) -> None:
        self._containers: list[tuple[str, Any, Any]] = []
        for path, module in root.named_modules():
            prefix = f"{path}." if path else ""
            self._containers.append((prefix, vars(module), vars(module).copy()))
            for name, member in vars(module).items():
                if name not in _PLAIN and type(member) in (list, dict):
                    inner = prefix if name in ("_buffers", "_parameters") else f"{prefix}{name}."
                    self._containers.append((inner, member, member.copy()))

    def assigned_tensors(self) -> Iterator[tuple[str, Any, torch.Tensor]]:
        """Each attribute that now holds another tensor: its name, what it held, and what it holds."""
        for prefix, container, saved in self._containers:
            before = _entries(saved)
            for key, member in _entries(container).items():
                if member is not before.get(key) and isinstance(member, torch.Tensor):
                    yield f"{prefix}{key}", before.get(key), member

    def restore(self) -> None:
        for _, container, saved in self._containers:
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(saved)


@contextlib.contextmanager
def restored(root: torch.nn.Module) -> Iterator[Snapshot]:
    snapshot = Snapshot(root)
    try:
        yield snapshot
    finally:
        snapshot.restore()


def leave_inference_mode(root: torch.nn.Module) -> None:
    """Tensors made under `inference_mode` cannot be traced, so give their memory to ordinary ones."""
    for table in (table for module in root.modules() for table in (module._parameters, module._buffers)):
        for name, tensor in table.items():
            if tensor is not None and tensor.is_inference():
                with torch.inference_mode(False):
                    plain: Any = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
                    plain.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
                    table[name] = torch.nn.Parameter(plain, False) if isinstance(tensor, torch.nn.Parameter) else plain


def _entries(container: Any) -> dict[Any, Any]:
    return container if isinstance(container, dict) else dict(enumerate(container))
