"""Saving a model: no second copy of its weights in memory, and never a model beside another version's data."""

from __future__ import annotations

import contextlib
import io
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import onnx_ir as ir

from exporter.errors import InvalidInputError
from exporter.files import atomic
from exporter.files.drafts import DraftFile
from exporter.files.encoding import Encoding, size_of, write
from exporter.files.reading import ModelFile
from exporter.isolation.interrupts import termination_unwinds

Destination = str | os.PathLike[str] | IO[bytes]


def save_model(model: ir.Model, f: Destination, external_data: bool | None = None) -> int:
    """Write the model to a path or a binary file object, and return the number of bytes written.

    With `external_data=None` the weights go to a data file beside the model only when one file cannot hold them.
    """
    check_destination(f, external_data)
    if path := file_path_of(f):
        with termination_unwinds(), DraftFile(model, path, external_data) as draft:
            return draft.commit()
    encoding = Encoding(model)
    encoding.takes_data_file(external_data=False)  # raises if it must
    pieces = encoding.as_one_file()
    if isinstance(f, str | os.PathLike):
        with atomic.replacing(Path(f)) as stream:
            write(pieces, stream)
    else:
        with atomic.writing_errors("the model to its file object"):
            write(pieces, f)
    return size_of(pieces)


@contextlib.contextmanager
def as_file(source: str | os.PathLike[str] | ir.Model) -> Iterator[str | os.PathLike[str]]:
    """A path to load the model from, for the length of the block."""
    if not isinstance(source, ir.Model):
        yield source
        return
    with termination_unwinds(), tempfile.TemporaryDirectory(prefix="onnx-ops-", ignore_cleanup_errors=True) as folder:
        path = Path(folder, "model.onnx")
        save_model(source, path)
        yield ModelFile(path, source)


def check_destination(f: object, external_data: bool | None = None) -> None:
    """Raise what `save_model` would raise about `f`, before the work of an export is spent."""
    if isinstance(f, str | os.PathLike):
        if "\0" in os.fsdecode(f):
            raise InvalidInputError(f"{f!r} is not a valid path")
        atomic.check_writable(Path(f))
    elif not hasattr(f, "write") or isinstance(f, io.TextIOBase):
        raise InvalidInputError(f"f must be a path or a file opened in binary mode, not {type(f).__name__}")
    elif isinstance(f, io.IOBase) and (f.closed or not f.writable()):
        raise InvalidInputError("f is not open for writing")
    if external_data and not file_path_of(f):
        raise InvalidInputError("external_data=True needs the path of a file, to put the data file beside it")


def file_path_of(f: object) -> Path | None:
    """None for a file object, a device or a pipe, which can have no draft and no data file."""
    return Path(f) if isinstance(f, str | os.PathLike) and not atomic.is_stream(Path(f)) else None
