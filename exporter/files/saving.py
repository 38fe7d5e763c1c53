"""Saving a model: no second copy of its weights in memory, and never a model beside another version's data."""

from __future__ import annotations

import contextlib
import io
import os
import re
import secrets
from pathlib import Path
from typing import IO, Any

import onnx_ir as ir

from exporter.errors import InvalidInputError, ModelFileError
from exporter.files import atomic, wire
from exporter.files.encoding import Encoding, Piece, size_of, write
from exporter.files.reading import data_files_of

Destination = str | os.PathLike[str] | IO[bytes]


def save_model(model: ir.Model, f: Destination, external_data: bool | None = None) -> int:
    """Write the model to a path or a binary file object, and return the number of bytes written.

    With `external_data=None` the weights go to a data file beside the model only when one file cannot hold them.
    """
    check_destination(f, external_data)
    encoding = Encoding(model)
    pieces = encoding.as_one_file()
    size = size_of(pieces)
    fits = size <= wire.MAX_MESSAGE_BYTES
    if not fits and (external_data is False or not _allows_data_file(f)):
        raise ModelFileError(
            f"the model takes {size / 1e9:.1f} GB and one ONNX file holds 2 GB; "
            "save it to a path with external data allowed"
        )
    if not isinstance(f, str | os.PathLike):
        with atomic.writing_errors("the model to its file object"):
            write(pieces, f)
        return size
    if not fits or (external_data and encoding.has_weights):
        return _save_with_data_file(encoding, Path(f))
    path = Path(f)
    _replace_model(path.resolve() if path.is_symlink() and not atomic.is_stream(path) else path, pieces)
    return size


def check_destination(f: Any, external_data: bool | None = None) -> None:
    """Raise what `save_model` would raise about `f`, before the work of an export is spent."""
    if isinstance(f, str | os.PathLike):
        if "\0" in os.fsdecode(f):
            raise InvalidInputError(f"{f!r} is not a valid path")
        atomic.check_writable(Path(f))
    elif not hasattr(f, "write") or isinstance(f, io.TextIOBase):
        raise InvalidInputError(f"f must be a path or a file opened in binary mode, not {type(f).__name__}")
    elif isinstance(f, io.IOBase) and (f.closed or not f.writable()):
        raise InvalidInputError("f is not open for writing")
    if external_data and not _allows_data_file(f):
        raise InvalidInputError("external_data=True needs the path of a file, to put the data file beside it")


def _allows_data_file(f: Destination) -> bool:
    return isinstance(f, str | os.PathLike) and not atomic.is_stream(Path(f))


def _save_with_data_file(encoding: Encoding, path: Path) -> int:
    """The data goes under a name that no model uses yet, so that renaming the model switches both at once."""
    data_path = path.with_name(f"{_data_stem(path)}.{secrets.token_hex(4)}.data")
    with atomic.writing_errors(path):
        with atomic.creating(data_path) as file:
            write(data_pieces := encoding.as_data_file(), file)
        try:
            data_path = _take_usual_name(data_path, path)
            _replace_model(path, model_pieces := encoding.beside_data_file(data_path.name))
        except BaseException:
            if data_path.name not in data_files_of(path):  # an interrupt can come after the switch
                data_path.unlink(missing_ok=True)
            raise
    return size_of(model_pieces) + size_of(data_pieces)


def _take_usual_name(data_path: Path, path: Path) -> Path:
    usual = path.with_name(f"{_data_stem(path)}.data")
    if usual.name not in data_files_of(path):
        with contextlib.suppress(FileExistsError):
            usual.touch(exist_ok=False)  # claims the name against another export
            return data_path.replace(usual)
    return data_path


def _data_stem(path: Path) -> str:
    return re.sub(r"\.{2,}", ".", path.name).rstrip(".")  # ONNX refuses a location with ".." anywhere in it


def _replace_model(path: Path, pieces: list[Piece]) -> None:
    with atomic.replacing(path) as file:
        write(pieces, file)
        old_data = _own_data_files(path)
    for name in old_data:
        with contextlib.suppress(OSError):  # the new model is complete with or without this
            path.with_name(name).unlink()


def _own_data_files(path: Path) -> set[str]:
    """The data files that are named after this model, and that no other model in its folder uses."""
    pattern = re.escape(_data_stem(path)) + r"(\.[0-9a-f]{8})?\.data"
    names = {name for name in data_files_of(path) if re.fullmatch(pattern, name)}
    if names:
        for other in path.parent.glob("*.onnx*"):
            if other.suffix != ".data" and other.resolve() != path.resolve():
                names -= data_files_of(other)
    return names
