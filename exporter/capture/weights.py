"""The real tensors that a trace meets: parameters, buffers, attributes and constants."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import torch

from exporter.capture.signals import Refusal
from exporter.program.statements import Weight
from exporter.program.tensors import Storage, TensorType, Variable
from exporter.torch_internals import is_traceable_wrapper_subclass, storage_id, untraced

_LARGEST_WATCHED = 1 << 20  # elements


class NotDense(RuntimeError):
    """ONNX has no sparse or nested tensors. Not a TypeError, which PyTorch's operators would swallow."""


class Weights:
    """Tied weights are one variable, and overlapping ones share a storage."""

    def __init__(self, attributes: Mapping[str, object]) -> None:
        self.by_variable: dict[Variable, Weight] = {}
        self._names = {id(tensor): name for name, tensor in reversed(list(_plain_tensors(attributes)))}
        self._by_id: dict[int, tuple[torch.Tensor, Variable]] = {}
        self._by_place: dict[tuple[int, TensorType], Variable] = {}
        self._storages: dict[int, Storage] = {}
        self._as_first_read: dict[int, torch.Tensor] = {}
        self.rebound: dict[Variable, Variable] = {}  # what an assignment to `.data` has given a weight

    def __contains__(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._by_id

    def variable(self, tensor: torch.Tensor) -> Variable:
        if id(tensor) not in self._by_id:
            place = storage_id(dense(tensor)), type_of(tensor)
            if place not in self._by_place:
                self._by_place[place] = variable = Variable(place[1], self._storages.setdefault(place[0], Storage()))
                name = self._names.get(id(tensor)) or f"constant_{len(self.by_variable)}"
                self.by_variable[variable] = Weight(name, tensor, variable)
            self._by_id[id(tensor)] = tensor, self._by_place[place]
            if type(tensor) is torch.Tensor and may_be_an_array(tensor):
                with untraced():
                    self._as_first_read[id(tensor)] = tensor.detach().clone()
        elif id(tensor) in self._as_first_read:
            check_unchanged(tensor, self._as_first_read[id(tensor)])
        return self._by_id[id(tensor)][1]

    def check_arrays(self) -> None:
        for key, then in self._as_first_read.items():
            check_unchanged(self._by_id[key][0], then)


def check_unchanged(now: torch.Tensor, then: torch.Tensor) -> None:
    with untraced():
        if not ((now == then) | (then != then)).all():
            raise Refusal("an array is changed while a tensor that shares its memory is in use.", "Copy the array.")


def may_be_an_array(tensor: torch.Tensor) -> bool:
    """No op shows what NumPy writes."""
    with untraced():
        return tensor.is_cpu and tensor.numel() <= _LARGEST_WATCHED and not tensor.untyped_storage().resizable()


def dense(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.layout != torch.strided or tensor.is_nested:
        kind = "nested (jagged)" if tensor.is_nested else tensor.layout
        raise NotDense(f"a {kind} tensor is not supported here; make it dense first")
    return tensor


def type_of(tensor: torch.Tensor) -> TensorType:
    geometry = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
    return TensorType(*geometry, tensor.dtype, tensor.device, tensor.is_conj(), tensor.is_neg())  # type: ignore[arg-type]


def _plain_tensors(attributes: Mapping[str, object]) -> Iterator[tuple[str, torch.Tensor]]:
    for name, member in attributes.items():
        if isinstance(member, torch.Tensor):
            if is_traceable_wrapper_subclass(member):
                fields = member.__tensor_flatten__()[0]
                yield from _plain_tensors({f"{name}_{field}": getattr(member, field) for field in fields})
            else:
                yield name, member
