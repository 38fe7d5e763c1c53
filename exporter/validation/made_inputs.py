"""Inputs for a file, where the user gives none or only some."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import onnx_ir as ir
import torch

from exporter.errors import InvalidInputError
from exporter.interface.metadata import Axis, Interface
from exporter.runtime import conditions
from exporter.runtime.signature import Signature, Slot, listed
from exporter.validation.inputs.bounds import index_bounds

_ATTEMPTS = ((128, 224), (16, 32), (2, 2))  # a length, and the side of an image; the next is for a file that refuses
_CHANNELS = 3
_MOST_ELEMENTS = 2**31
_IDS = 100  # few vocabularies are smaller


class InputMaker:
    def __init__(self, model: ir.Model) -> None:
        self.interface = Interface.of(model)
        self.signature = Signature(model, self.interface)
        self._slots = {name: slot for name, slot in self.signature.slots.items() if not slot.has_default}
        self._bounds = index_bounds(model.graph)

    @property
    def axis_names(self) -> list[str]:
        labels = (size for slot in self._slots.values() for size in slot.shape or () if isinstance(size, str))
        return list(dict.fromkeys(name for label in labels for name in conditions.names_in(label)))

    def attempts(
        self, given: Mapping[str, torch.Tensor], sizes: Mapping[str, int]
    ) -> Iterator[dict[str, torch.Tensor]]:
        """The given inputs and made ones for the rest, and again with smaller sizes where nothing fixes them."""
        known = dict(sizes)
        for name, tensor in given.items():
            labels = self._slots[name].shape or () if name in self._slots else ()
            for label, size in zip(labels, tensor.shape, strict=False):
                if isinstance(label, str) and label.isidentifier():
                    known[label] = size
                    if sizes.get(label, size) != size:
                        raise InvalidInputError(f"axis {label!r} has size {size} in input {name!r}, not {sizes[label]}")
        missing, tried = [slot for name, slot in self._slots.items() if name not in given], []
        for length, side in _ATTEMPTS:
            chosen = self._sizes(known, length, side)
            shapes = [_shape(slot, chosen, length, side) for slot in missing]
            if shapes not in tried:
                tried.append(shapes)
                made = {slot.name: self._tensor(slot, shape) for slot, shape in zip(missing, shapes, strict=True)}
                yield self.signature.checked({**given, **made})

    def checked(self, given: Mapping[str, object]) -> dict[str, torch.Tensor]:
        """Some of the inputs, as tensors. An array counts as one."""
        if unknown := [name for name in given if name not in self.signature.slots]:
            raise InvalidInputError(f"the model has no input {listed(unknown)}; its inputs are {listed(self._slots)}")
        try:
            return {name: torch.as_tensor(value) for name, value in given.items()}
        except (TypeError, ValueError, RuntimeError) as error:
            raise InvalidInputError(f"each input must be a tensor: {error}") from error

    def shared(self, feeds: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Another file's inputs as this one takes them: by name, or in order where no name is the same."""
        if len(feeds) == len(self._slots) and self._slots.keys().isdisjoint(feeds):
            feeds = dict(zip(self._slots, feeds.values(), strict=True))
        own = ((self.signature.slots[name], tensor) for name, tensor in feeds.items() if name in self.signature.slots)
        return {
            slot.name: tensor.to(slot.dtype) if tensor.is_floating_point() == slot.dtype.is_floating_point else tensor
            for slot, tensor in own
        }

    def _sizes(self, known: Mapping[str, int], length: int, side: int) -> dict[str, int]:
        """For every named axis. A cache is empty, and an axis named "total" spans it and the new tokens."""
        sizes, declared = dict(known), {axis.name: axis for axis in self.interface.axes}
        totals = []
        for slot in self._slots.values():
            for place, label in enumerate(slot.shape or ()):
                for name in conditions.names_in(label) if isinstance(label, str) else ():
                    if name.startswith("total") and name not in known:
                        totals.append(name)
                    usual = 0 if name.startswith("past") else _usual_size(slot, place, length, side)
                    axis = declared.get(name, Axis(name))
                    sizes.setdefault(name, max(axis.min, usual if axis.max is None else min(usual, axis.max)))
        past, new = (sizes.get(name) for name in ("past_sequence_length", "sequence_length"))
        return sizes if past is None or new is None else sizes | dict.fromkeys(totals, past + new)

    def _tensor(self, slot: Slot, shape: list[int]) -> torch.Tensor:
        if math.prod(shape) > _MOST_ELEMENTS:
            raise InvalidInputError(f"cannot make input {slot.name!r}: {shape} has over {_MOST_ELEMENTS:,} elements")
        generator, name = torch.Generator().manual_seed(0), slot.name.lower()
        with torch.device("cpu"):
            if "mask" in name:
                values = torch.ones(shape)
            elif slot.dtype.is_floating_point:
                values = torch.randn(shape, generator=generator)
            elif "position" in name and shape:
                values = torch.arange(shape[-1]).expand(shape).contiguous()
            elif "type" in name or slot.dtype == torch.bool:
                values = torch.zeros(shape)
            elif slot.name in self._bounds or name.endswith("ids") or slot.dtype == torch.uint8:
                values = torch.randint(self._bounds.get(slot.name, _IDS) + 1, shape, generator=generator)
            else:
                values = torch.ones(shape)
        return values.to(slot.dtype)


def check_size_names(sizes: Mapping[str, int], makers: list[InputMaker]) -> None:
    names = dict.fromkeys(name for maker in makers for name in maker.axis_names)
    for name, size in sizes.items():
        if name not in names:
            raise InvalidInputError(f"there is no axis {name!r}; the dynamic axes are {listed(names)}")
        if not isinstance(size, int) or size < 0:
            raise InvalidInputError(f"the size of axis {name!r} must be a whole number, not {size!r}")


def _usual_size(slot: Slot, place: int, length: int, side: int) -> int:
    label = str((slot.shape or ())[place])
    if "batch" in label or (place == 0 and "len" not in label):
        return 1
    if len(slot.shape or ()) < 4 or "len" in label:
        return length
    return _CHANNELS if (place == 1 and not label.startswith(("h", "w"))) or "channel" in label else side


def _shape(slot: Slot, sizes: Mapping[str, int], length: int, side: int) -> list[int]:
    if slot.shape is None:
        raise InvalidInputError(f"the file does not say how many axes input {slot.name!r} has; give its tensor")
    values = (label if isinstance(label, int) else conditions.evaluate(label, sizes) for label in slot.shape)
    return [_usual_size(slot, place, length, side) if size is None else int(size) for place, size in enumerate(values)]
