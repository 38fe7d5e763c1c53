"""One storage for tensors that may or may not be the same memory, depending on the path that a run takes.

Each such tensor is a view of the heap by the positions of its elements, and those pass through an If or a Loop.
"""

from __future__ import annotations

import torch

from exporter.lowering.memory.aliases import Alias, View, next_version
from exporter.program.tensors import TensorType, Variable
from onnx_ops.core import Complex, Tensor, Unsupported, Value, flatten, full, op
from onnx_ops.core.dtypes import from_torch
from onnx_ops.ops.view_scatter import element_numbers, put_elements


class Heap:
    def __init__(self, dtype: torch.dtype) -> None:
        self.root = Alias.fresh(
            full([0], 0, from_torch(dtype)), Variable(TensorType.dense([1], dtype, torch.device("cpu")))
        )
        self._positions: dict[Alias, Value] = {}

    def allocate(self, value: Tensor, variable: Variable) -> Alias:
        if isinstance(value, Complex):
            raise Unsupported("a complex tensor is written in place while it may have another name")
        storage, memory = self.root.storage, self.root.read()
        positions = element_numbers(value) + memory.size(0)
        storage.value, storage.version = op.Concat(memory, flatten(value), axis=0).shaped([None]), next_version()
        return self.at(positions.shaped_like(value), variable, value)

    def at(self, positions: Value, variable: Variable, value: Tensor | None = None) -> Alias:
        view = View(
            lambda memory: op.Gather(memory, positions).shaped_like(positions),
            lambda memory, part: put_elements(memory, positions, part).shaped([None]),
        )
        alias = self.root.viewed(variable, view, value)
        self._positions[alias] = positions
        return alias

    def positions_of(self, alias: Alias) -> Value:
        _, start, *aliases = alias.lineage()
        positions = self._positions[start]
        for later in aliases:
            positions = later.view.get(positions)
        return positions
