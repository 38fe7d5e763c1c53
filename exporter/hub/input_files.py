"""A model's inputs, in the files that people save them in. No reader runs code."""

from __future__ import annotations

import json
import pickle
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from exporter.errors import InvalidInputError, ModelFileError
from exporter.files import tensors
from exporter.runtime.signature import Slot, listed

_UNNAMED = re.compile(r"arr_(\d+)")  # what np.savez calls the arrays that were passed without a name
_TORCH = (".pt", ".pth")


def read_inputs(file: str) -> dict[str, torch.Tensor]:
    """By name, or as `arr_0`, `arr_1` and so on where the file gives no names."""
    path, suffix = Path(file), Path(file).suffix.lower()
    if suffix in tensors.SUFFIXES:
        return tensors.read_tensors(path)
    if suffix not in (".npy", ".json", *_TORCH):
        raise InvalidInputError(f"{path} must end in .npz or .safetensors, or in .npy, .pt, .pth or .json")
    content = read_saved(path) if suffix in _TORCH else _read_plain(path)
    if not isinstance(content, Mapping):
        in_order = content if suffix in _TORCH and isinstance(content, list | tuple) else [content]
        content = {f"arr_{index}": value for index, value in enumerate(in_order)}
    return {str(name): _as_tensor(value, name, path) for name, value in content.items()}


def read_feeds(files: Sequence[str], names: Sequence[str], slots: Mapping[str, Slot]) -> dict[str, torch.Tensor]:
    """The inputs of a graph. Tensors without a name go, in order, to the inputs that no file names."""
    named: dict[str, torch.Tensor] = {}
    unnamed = []
    for file in files:
        found = read_inputs(file)
        for name, tensor in sorted(found.items(), key=lambda item: (len(item[0]), item[0])):
            is_named_by_file = list(found) == ["arr_0"] and (Path(file).suffix.lower() == ".npy" or name not in slots)
            name = _input_named(Path(file).stem if is_named_by_file else name, slots, file) or name
            if name in named:
                raise InvalidInputError(f"input {name!r} is given twice, the second time in {file}")
            if name not in slots and _UNNAMED.fullmatch(name):
                unnamed.append(tensor)
            else:
                named[name] = tensor
    free = [name for name in names if name not in named]
    if len(unnamed) > len(free):
        raise InvalidInputError(f"the files hold {len(named) + len(unnamed)} tensors, and the model takes {len(names)}")
    feeds = named | dict(zip(free, unnamed, strict=False))
    return {name: _cast(tensor, slots[name]) if name in slots else tensor for name, tensor in feeds.items()}


def _input_named(name: str, slots: Mapping[str, Slot], file: str) -> str | None:
    """In any letter case, which some file systems do not keep."""
    alike = [name] if name in slots else [known for known in slots if known.casefold() == name.casefold()]
    if len(alike) > 1:
        raise InvalidInputError(f"the name {name!r} of {file} is ambiguous: the model has the inputs {listed(alike)}")
    return alike[0] if alike else None


def read_saved(path: Path) -> object:
    """What `torch.save` or safetensors wrote."""
    if path.suffix.lower() == ".safetensors":
        return tensors.read_tensors(path)
    tensors.check_exists(path)
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle fails in any way
        if isinstance(error, pickle.UnpicklingError) and (held := re.search(r"GLOBAL (\S+)", str(error))):
            raise ModelFileError(
                f"cannot read {path}: it holds a pickled {held[1]}, and reading that would run code; "
                "save only tensors, in a plain dict"
            ) from error
        raise ModelFileError(f"cannot read {path}: it is empty, truncated, or not tensors from torch.save") from error


def read_json(path: Path) -> object:
    tensors.check_exists(path)
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ModelFileError(f"cannot read {path} as JSON: {error}") from error


def _read_plain(path: Path) -> object:
    if path.suffix.lower() == ".json":
        return read_json(path)
    tensors.check_exists(path)
    try:
        with path.open("rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except (OSError, ValueError, EOFError, MemoryError) as error:
        raise ModelFileError(f"cannot read {path} as a .npy file: {error}") from error


def _as_tensor(value: object, name: object, path: Path) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.detach()
    try:
        array = np.asarray(value)
    except (ValueError, RuntimeError):
        raise ModelFileError(f"cannot read {path}: the rows of {name!r} differ in length") from None
    if array.dtype.kind not in "biufc":
        raise ModelFileError(f"cannot read {path}: {name!r} holds something other than numbers")
    return torch.from_numpy(np.array(array, dtype=array.dtype.newbyteorder("="), order="C"))


def _cast(tensor: torch.Tensor, slot: Slot) -> torch.Tensor:
    """float64 to any precision, and whole numbers to any type that holds them. The runner refuses what is left."""
    dtype = slot.dtype.to_complex() if slot.is_complex and tensor.is_complex() else slot.dtype
    is_whole = not tensor.is_floating_point() and not tensor.is_complex()
    is_rounded = tensor.dtype in (torch.float64, torch.complex128) and (dtype.is_floating_point or dtype.is_complex)
    if tensor.dtype == dtype or tensor.is_complex() != dtype.is_complex:
        return tensor
    if not (is_whole or is_rounded or not tensor.numel()):
        return tensor
    cast = tensor.to(dtype)
    if is_rounded:
        fits = torch.equal(cast.to(tensor.dtype).isfinite(), tensor.isfinite())
    else:
        fits = torch.equal(cast.to(tensor.dtype), tensor) and torch.equal(cast.double(), tensor.double())
    if not fits:
        wanted = str(dtype).removeprefix("torch.")
        raise InvalidInputError(f"input {slot.name!r} takes {wanted}, which cannot hold some of the given values")
    return cast
