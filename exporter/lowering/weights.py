"""Parameters, buffers and constant tensors: plain constants, unless the program writes them or reads by address."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from exporter.capture.capturing import Weight
from exporter.lowering import geometry
from exporter.lowering.memory.addressing import strided_view
from exporter.lowering.memory.aliases import Alias
from exporter.lowering.tensors import constant_of, elements_of, port
from exporter.torch_internals import storage_id
from onnx_ops.core import Value
from onnx_ops.core.dtypes import from_torch


@dataclasses.dataclass
class Uses:
    """What a walk found out about the storages of weights. A walk that finds anything new is done again."""

    written: set[int] = dataclasses.field(default_factory=set)
    whole: set[int] = dataclasses.field(default_factory=set)  # needed beyond the elements of one weight
    replaced: set[Any] = dataclasses.field(default_factory=set)  # weights whose attribute gets another tensor


@dataclasses.dataclass(frozen=True)
class State:
    name: str
    value: Value  # the graph input
    alias: Alias
    default: torch.Tensor


class Weights:
    def __init__(self, weights: Sequence[Weight], uses: Uses) -> None:
        self.state: list[State] = []
        self._uses = uses
        self._aliases: dict[Any, Alias] = {}
        self._memories: dict[int, Alias] = {}
        self._sharing = collections.Counter(key[0] for key in {_identity(weight.tensor) for weight in weights})

    def alias_of(self, weight: Weight, fake: torch.Tensor, state_name: str) -> Alias:
        """Tied weights get one alias, and so one initializer."""
        key = _identity(weight.tensor)
        if key in self._aliases:
            return self._aliases[key].viewed(fake)
        tensor = weight.tensor
        is_state = key[0] in self._uses.written or key in self._uses.replaced
        if is_state:
            value, contents = port(state_name, from_torch(tensor.dtype), list(tensor.shape))
        if key[0] in self._uses.whole:
            alias = strided_view(self._memory_of(tensor), fake, int)
            if is_state:
                alias.write(contents, is_uniform=True)
        else:
            alias = Alias.fresh(contents if is_state else constant_of(tensor, weight.name), fake)
        if is_state:
            self.state.append(State(state_name, value, alias, tensor))
        self._aliases[key] = alias
        return alias

    def uses(self, replaced: Sequence[Alias]) -> Uses:
        found = Uses(set(self._uses.written), set(self._uses.whole), set(self._uses.replaced))
        for key, alias in self._aliases.items():
            storage, shared = alias.storage, self._sharing[key[0]] > 1
            if storage.version:
                found.written.add(key[0])
            if (storage.version and shared) or (storage.is_addressed and not _fills_storage(alias.fake, key[1])):
                found.whole.add(key[0])
            if any(other is alias or other.parent is alias for other in replaced):
                found.replaced.add(key)
        return found

    def _memory_of(self, tensor: torch.Tensor) -> Alias:
        key = storage_id(tensor)
        if key not in self._memories:
            flat = tensor.detach().as_strided([tensor.untyped_storage().nbytes() // tensor.element_size()], [1], 0)
            self._memories[key] = Alias.fresh(constant_of(flat.clone()), flat)
        return self._memories[key]


def store_default(state: State) -> None:
    """Only once the walk is over, or a lowering would take the default for a constant."""
    state.value.const_value = elements_of(state.default.detach().clone())


def _identity(tensor: Any) -> tuple[Any, ...]:
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
        return (id(tensor),)
    reading = tensor.dtype, tensor.is_conj(), tensor.is_neg()
    return (
        storage_id(tensor),
        tensor.untyped_storage().nbytes(),
        tensor.storage_offset(),
        tensor.shape,
        tensor.stride(),
        reading,
    )


def _fills_storage(fake: torch.Tensor, size_in_bytes: int) -> bool:
    return geometry.is_dense(fake) and geometry.extent(fake) == (0, size_in_bytes)
