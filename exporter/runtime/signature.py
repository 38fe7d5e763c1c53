"""What a graph's inputs accept. Checked here so that an error speaks of the user's tensors, not of a node."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir import tensor_adapters

from exporter.errors import InvalidInputError, ModelFileError, ProviderError
from exporter.interface.metadata import METADATA_KEY, UPDATED, Assumption, Axis, Interface
from exporter.runtime import conditions
from exporter.text import printable


@dataclasses.dataclass(frozen=True)
class Slot:
    """One graph input."""

    name: str
    dtype: torch.dtype
    shape: tuple[int | str, ...] | None  # None when even the rank is open
    is_complex: bool
    has_default: bool  # or it is optional
    is_sequence: bool = False

    def __str__(self) -> str:
        if self.is_sequence:
            return f"list of {describe(self.dtype, self.shape)}"
        shape = self.shape[:-1] if self.is_complex and self.shape else self.shape
        return describe(self.dtype.to_complex() if self.is_complex else self.dtype, shape)


class Signature:
    def __init__(self, model: ir.Model, interface: Interface) -> None:
        _check_ports(model, interface)
        complex_names = {port.name for port in (*interface.inputs, *interface.state) if port.kind == "complex"}
        slots = [_slot(value, value.name in complex_names) for value in model.graph.inputs]
        self.slots = {slot.name: slot for slot in slots}
        self._axes = {axis.name: axis for axis in interface.axes}
        self._assumptions = interface.assumptions
        for value in model.graph.outputs:
            if value.type is not None:
                _torch_dtype(value)

    def checked(self, feeds: Mapping[str, object]) -> dict[str, Any]:
        """The feeds as the graph takes them: real tensors, or lists of them, of the declared dtype and shape."""
        if not isinstance(feeds, Mapping):
            raise InvalidInputError(f"expected a dict of tensors by input name, not a {type(feeds).__name__}")
        required = [name for name, slot in self.slots.items() if not slot.has_default]
        if unknown := [name for name in feeds if name not in self.slots]:
            raise InvalidInputError(f"the model has no input {listed(unknown)}; its inputs are {listed(required)}")
        if missing := [name for name in required if name not in feeds]:
            raise InvalidInputError(f"missing input {listed(missing)}; the model's inputs are {listed(required)}")
        tensors: dict[str, Any] = {name: _as_feed(value, self.slots[name]) for name, value in feeds.items()}
        if sizes := self._axis_sizes(tensors):
            self._check_derived_axes(tensors, sizes)
        return tensors

    def warn_of_assumptions(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Not an error, since most of what a capture assumes only steers PyTorch's choice among equal results."""
        for assumption in conditions.broken(self._assumptions, self._axis_sizes(tensors)):
            warnings.warn(_unsound(assumption), stacklevel=3)

    def _axis_sizes(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, int]:
        found: dict[str, tuple[int, str]] = {}
        for name, label, size in self._labelled_sizes(tensors):
            if label in self._axes:  # other exporters reuse a name for unrelated axes, so only declared ones bind
                _check_range(self._axes[label], size, name)
                first_size, first_input = found.setdefault(label, (size, name))
                if size != first_size:
                    raise InvalidInputError(
                        f"axis {label!r} has size {first_size} in input {first_input!r} but {size} in {name!r}"
                    )
        return {label: size for label, (size, _) in found.items()}

    def _check_derived_axes(self, tensors: Mapping[str, torch.Tensor], sizes: Mapping[str, int]) -> None:
        for name, label, size in self._labelled_sizes(tensors):
            if label not in sizes and (due := conditions.evaluate(label, sizes)) not in (None, size):
                raise InvalidInputError(f"axis {label!r} of input {name!r} has size {size}, but must have {due}")

    def _labelled_sizes(self, tensors: Mapping[str, torch.Tensor]) -> Iterator[tuple[str, str, int]]:
        for name, feed in tensors.items():
            for tensor in feed if isinstance(feed, list) else [feed]:
                for label, size in zip(self.slots[name].shape or (), tensor.shape, strict=False):
                    if isinstance(label, str):
                        yield name, label, size


def describe(dtype: torch.dtype | str, shape: Iterable[int | str] | None) -> str:
    return f"{str(dtype).removeprefix('torch.')}[{'...' if shape is None else ', '.join(map(str, shape))}]"


def listed(names: Iterable[object], limit: int = 8) -> str:
    quoted = [repr(name) for name in names]
    rest = f" and {len(quoted) - limit} more" if len(quoted) > limit else ""
    return ", ".join(quoted[:limit]) + rest or "none"


def _check_ports(model: ir.Model, interface: Interface) -> None:
    """A tool that edits a graph keeps its metadata, which may then name what is no longer there."""
    graph, state = model.graph, [port.name for port in interface.state]
    updated = [*interface.mutated_inputs, *state]
    inputs = {*(port.name for port in interface.inputs), *updated}
    outputs = {
        *(port.name for port in (*interface.outputs, *interface.assigned)),
        *(name + UPDATED for name in updated),
    }
    absent = inputs - {value.name for value in graph.inputs} | outputs - {value.name for value in graph.outputs}
    if absent := absent | (set(state) - set(graph.initializers)):
        raise ModelFileError(
            f"the model's metadata {METADATA_KEY!r} names {listed(sorted(absent))}, which its graph lacks; "
            "if the graph was edited, remove that entry"
        )


def _slot(value: ir.Value, is_complex: bool) -> Slot:
    shape = None if value.shape is None else tuple(map(_size_or_label, value.shape))
    has_default = value.is_initializer() or isinstance(value.type, ir.OptionalType)
    is_sequence = isinstance(value.type, ir.SequenceType)
    return Slot(value.name or "", _torch_dtype(value), shape, is_complex, has_default, is_sequence)


def _size_or_label(dim: int | ir.SymbolicDim) -> int | str:
    if isinstance(dim, int):
        return dim if dim >= 0 else "?"
    return dim.value or "?"


def _torch_dtype(value: ir.Value) -> torch.dtype:
    held = value.type.elem_type if isinstance(value.type, ir.SequenceType | ir.OptionalType) else value.type
    try:
        if isinstance(held, ir.TensorType) and held.dtype.bitwidth >= 8:
            return tensor_adapters.to_torch_dtype(held.dtype)
    except TypeError:
        pass
    raise ProviderError(f"{value.name!r} has the type {value.type}, which a torch tensor cannot hold")


def _as_feed(value: object, slot: Slot) -> torch.Tensor | list[torch.Tensor]:
    if not slot.is_sequence:
        return _as_tensor(value, slot)
    if not isinstance(value, list | tuple):
        raise InvalidInputError(f"input {slot.name!r} must be a {slot}, not {type(value).__name__}")
    return [_as_tensor(item, slot) for item in value]


def _as_tensor(value: object, slot: Slot) -> torch.Tensor:
    given = _from_python(value, slot)
    tensor = torch.view_as_real(given.resolve_conj()) if slot.is_complex and given.is_complex() else given
    fits = slot.shape is None or (
        len(slot.shape) == tensor.ndim
        and all(isinstance(want, str) or want == size for want, size in zip(slot.shape, tensor.shape, strict=True))
    )
    if tensor.dtype != slot.dtype or not fits:
        fault = "shape" if tensor.dtype == slot.dtype else "dtype"
        raise InvalidInputError(
            f"input {slot.name!r} has the wrong {fault}: expected {slot}, got {describe(given.dtype, given.shape)}"
        )
    return tensor


def _from_python(value: object, slot: Slot) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_meta or value.is_nested:
            raise InvalidInputError(f"input {slot.name!r} must be a dense tensor that holds data")
        return value
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        return torch.from_numpy(np.array(value, dtype=value.dtype.newbyteorder("="), order="C"))
    if isinstance(value, bool | int | float) and not slot.shape:
        natural = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None, device="cpu")
        return natural.to(slot.dtype) if torch.can_cast(natural.dtype, slot.dtype) else natural
    raise InvalidInputError(f"input {slot.name!r} must be a tensor of {slot}, not {type(value).__name__}")


def _check_range(axis: Axis, size: int, input_name: str) -> None:
    if size < axis.min or (axis.max is not None and size > axis.max):
        allowed = f"of at least {axis.min}" if axis.max is None else f"from {axis.min} to {axis.max}"
        raise InvalidInputError(
            f"axis {axis.name!r} of input {input_name!r} has size {size}; the model was exported for sizes {allowed}"
        )


def _unsound(assumption: Assumption) -> str:
    where = f" (at {printable(assumption.source)})" if assumption.source else ""
    return f"the export assumed {assumption.condition}{where}; at these sizes the result may differ from PyTorch's"
