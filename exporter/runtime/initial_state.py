"""The defaults of a model's state, kept out of memory where they are as large as an optimizer's."""

from __future__ import annotations

import mmap
import tempfile
import threading
import weakref
from collections.abc import Iterable, Sequence

import onnx_ir as ir
import torch

from exporter.errors import ModelFileError
from onnx_ops.core.dtypes import to_torch

MOST_BYTES_IN_MEMORY = 1 << 26


class InitialState:
    """A copy, since the model's file may be replaced later."""

    def __init__(self, model: ir.Model, names: Iterable[str]) -> None:
        self._file = tempfile.SpooledTemporaryFile(MOST_BYTES_IN_MEMORY)  # noqa: SIM115
        self._lock = threading.Lock()
        self._places: dict[str, tuple[int, int, torch.dtype, Sequence[int]]] = {}
        weakref.finalize(self, self._file.close)
        try:
            for name in names:
                default = model.graph.initializers[name].const_value
                assert default is not None
                self._places[name] = self._file.tell(), default.nbytes, to_torch(default.dtype), default.shape.numpy()
                self._file.write(default.tobytes())
            self._file.flush()
        except OSError as error:
            raise ModelFileError(f"cannot keep the state in a temporary file: {error.strerror or error}") from error
        size = self._file.tell()
        stored = sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value)
        self.is_most_of_model = size > max(MOST_BYTES_IN_MEMORY, stored - size)

    def read(self, name: str, device: torch.device) -> torch.Tensor:
        start, size, dtype, shape = self._places[name]
        if not size:
            return torch.empty(shape, dtype=dtype, device=device)
        # The first call replaces the state, and malloc would keep its memory from the system.
        memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        with self._lock:
            self._file.seek(start)
            self._file.readinto(memory)
        return torch.frombuffer(memory, dtype=dtype).reshape(shape).to(device)
