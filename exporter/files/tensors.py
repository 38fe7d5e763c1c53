"""Named tensors in `.npz` and `.safetensors` files. Neither reader runs code."""

from __future__ import annotations

import os
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from exporter.errors import InvalidInputError, ModelFileError
from exporter.files import atomic

SUFFIXES = (".npz", ".safetensors")

_UNREADABLE = (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error, safetensors.SafetensorError)


def read_tensors(path: str | os.PathLike[str]) -> dict[str, torch.Tensor]:
    """The tensors in a file, in the file's order."""
    path = Path(path)
    suffix = _suffix_of(path)
    check_exists(path)
    if not path.stat().st_size:
        raise ModelFileError(f"cannot read {path}: the file is empty")
    try:
        return _read_npz(path) if suffix == ".npz" else safetensors.torch.load_file(path)
    except _UNREADABLE as error:
        raise ModelFileError(f"cannot read {path} as a {suffix} file: {error}") from error


def check_exists(path: str | os.PathLike[str]) -> None:
    if not Path(path).is_file():
        raise ModelFileError(f"cannot read {path}: there is no such file")


def check_tensor_destination(path: str | os.PathLike[str]) -> None:
    _suffix_of(Path(path))
    atomic.check_writable(Path(path))


def write_tensors(tensors: Mapping[str, torch.Tensor], path: str | os.PathLike[str]) -> None:
    on_host = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    with atomic.replacing(Path(path)) as file:
        if _suffix_of(Path(path)) == ".safetensors":
            file.write(safetensors.torch.save(on_host))
            return
        # np.savez takes the names as keywords, and would mistake an output called "file" for its own.
        with zipfile.ZipFile(file, "w") as archive:
            for name, tensor in on_host.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, _as_array(name, tensor))


def _suffix_of(path: Path) -> str:
    if path.suffix.lower() not in SUFFIXES:
        raise InvalidInputError(f"{path} must end in {' or '.join(SUFFIXES)}")
    return path.suffix.lower()


def _read_npz(path: Path) -> dict[str, torch.Tensor]:
    tensors = {}
    with zipfile.ZipFile(path) as archive:
        for entry in archive.namelist():
            with archive.open(entry) as member:
                array = np.lib.format.read_array(member, allow_pickle=False)
            if array.dtype.kind not in "biufc":
                raise ValueError(f"{entry} holds {array.dtype}, not numbers")
            tensors[entry.removesuffix(".npy")] = torch.from_numpy(
                array.astype(array.dtype.newbyteorder("="), copy=False)
            )
    return tensors


def _as_array(name: str, tensor: torch.Tensor) -> np.ndarray:
    try:
        return tensor.numpy()
    except TypeError:
        raise InvalidInputError(f"a .npz file cannot hold {name!r}, a {tensor.dtype}; use .safetensors") from None
