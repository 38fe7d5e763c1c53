"""Parameters, buffers and constant tensors: plain constants, unless the program writes them or reads by address."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence, Set

import torch

from exporter.capture.weights import type_of
from exporter.lowering import geometry
from exporter.lowering.memory.addressing import strided_view
from exporter.lowering.memory.aliases import Alias
from exporter.lowering.tensors import constant_of, elements_of, port
from exporter.program.statements import Weight
from exporter.program.tensors import Storage, Variable
from onnx_ops.core import Value
from onnx_ops.core.dtypes import from_torch


@dataclasses.dataclass(frozen=True)
class State:
    name: str
    value: Value  # the graph input
    variable: Variable
    default: torch.Tensor


class LoweredWeights:
    """`whole` are the storages that are needed beyond the elements of one weight."""

    def __init__(
        self, weights: Sequence[Weight], written: Set[Storage], replaced: Set[Variable], whole: frozenset[Storage]
    ) -> None:
        self.state: list[State] = []
        self._written, self._replaced, self._given = written, replaced, whole
        sharing = collections.Counter(weight.variable.storage for weight in weights)
        self._whole = whole | {storage for storage in written if sharing[storage] > 1}
        self._aliases: list[tuple[Weight, Alias]] = []
        self._memories: dict[Storage, Alias] = {}

    def alias_of(self, weight: Weight, state_name: str) -> Alias:
        tensor, variable = weight.tensor, weight.variable
        is_state = variable.storage in self._written or variable in self._replaced
        if is_state:
            value, contents = port(state_name, from_torch(tensor.dtype), list(tensor.shape))
            self.state.append(State(state_name, value, variable, tensor))
        if variable.storage in self._whole:
            alias = strided_view(self._memory_of(weight), variable, int)
            if is_state:
                alias.write(contents, is_uniform=True)
        else:
            alias = Alias.fresh(contents if is_state else constant_of(tensor, weight.name), variable)
        self._aliases.append((weight, alias))
        return alias

    def needed_whole(self) -> frozenset[Storage]:
        """Lowering is done again if this is more than it was given."""
        addressed = (weight for weight, alias in self._aliases if alias.storage.is_addressed)
        return (
            self._given | {weight.variable.storage for weight in addressed if not _fills_storage(weight)} - self._whole
        )

    def _memory_of(self, weight: Weight) -> Alias:
        tensor, storage = weight.tensor, weight.variable.storage
        if storage not in self._memories:
            flat = tensor.detach().as_strided([tensor.untyped_storage().nbytes() // tensor.element_size()], [1], 0)
            self._memories[storage] = Alias.fresh(constant_of(flat.clone()), Variable(type_of(flat), storage))
        return self._memories[storage]


def store_default(state: State) -> None:
    """Only once lowering is over, or a lowering would take the default for a constant."""
    state.value.const_value = elements_of(state.default.detach().clone())


def _fills_storage(weight: Weight) -> bool:
    tensor = weight.variable.type
    return tensor.is_dense() and geometry.extent(tensor) == (0, weight.tensor.untyped_storage().nbytes())
