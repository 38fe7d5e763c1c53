"""Saving a model: no second copy of its weights in memory, and never a model beside another version's data."""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import onnx_ir as ir

from exporter.errors import InvalidInputError, ModelFileError
from exporter.files import atomic, wire
from exporter.files.encoding import Encoding, Piece, size_of, write
from exporter.files.reading import data_files_of, read_model, real_path

Destination = str | os.PathLike[str] | IO[bytes]

_REJECTED = "onnx_ops.rejected"  # in the metadata of a model that failed validation


def save_model(
    model: ir.Model,
    f: Destination,
    external_data: bool | None = None,
    *,
    approve: Callable[[Path], None] | None = None,
) -> int:
    """Write the model to a path or a binary file object, and return the number of bytes written.

    With `external_data=None` the weights go to a data file beside the model only when one file cannot hold them.
    `approve` is shown the complete draft of a regular file. If it raises, the folder is left as it was.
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
    given = Path(f)
    path = real_path(given) if given.is_symlink() and not atomic.is_stream(given) else given
    old_data = data_files_of(path) if given != path else set()
    if not fits or (external_data and encoding.has_weights):
        size = _save_with_data_file(encoding, path, approve)
    else:
        _replace_model(path, pieces, approve)
    if real_path(given.parent) != real_path(path.parent):
        _link_data_files(given, path, old_data)
    return size


def save_rejected(model: ir.Model, kept: Path, external_data: bool | None) -> Path:
    """Save a model beside the one that it failed to replace, over nothing but an earlier rejected one."""
    names = (f"{kept.stem}.rejected{number or ''}.onnx" for number in itertools.count())
    path = next(path for name in names if not os.path.lexists(path := kept.with_name(name)) or _is_rejected(path))
    marked = model.clone()
    marked.metadata_props[_REJECTED] = "true"
    with atomic.writing_errors(path):
        path.touch()
        shutil.copymode(kept, path)
    try:
        save_model(marked, path, external_data)
    finally:
        if not path.stat().st_size:
            path.unlink()
    return path


@contextlib.contextmanager
def as_file(source: str | os.PathLike[str] | ir.Model) -> Iterator[str]:
    """A path to load the model from, for the length of the block."""
    if not isinstance(source, ir.Model):
        yield os.fspath(source)
        return
    with tempfile.TemporaryDirectory(prefix="onnx-ops-", ignore_cleanup_errors=True) as folder:
        path = Path(folder, "model.onnx")
        save_model(source, path)
        yield str(path)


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
    if external_data and not _allows_data_file(f):
        raise InvalidInputError("external_data=True needs the path of a file, to put the data file beside it")


def _allows_data_file(f: object) -> bool:
    return isinstance(f, str | os.PathLike) and not atomic.is_stream(Path(f))


def _save_with_data_file(encoding: Encoding, path: Path, approve: Callable[[Path], None] | None) -> int:
    """The data goes under a name that no model uses yet, so that renaming the model switches both at once."""
    data_path = path.with_name(f"{_data_stem(path)}.{secrets.token_hex(4)}.data")
    with atomic.writing_errors(path):
        modes = (atomic.mode_of(old) for old in (*map(path.with_name, _named_after(path)), path))
        with atomic.creating(data_path, next(filter(None, modes), None)) as file:
            write(data_pieces := encoding.as_data_file(), file)
        try:
            data_path = _take_usual_name(data_path, path)
            _replace_model(path, model_pieces := encoding.beside_data_file(data_path.name), approve)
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


def _replace_model(path: Path, pieces: list[Piece], approve: Callable[[Path], None] | None) -> None:
    old_data: set[str] = set()

    def before_the_switch(draft: Path) -> None:
        if approve:
            approve(draft)
        old_data.update(_own_data_files(path))

    with atomic.replacing(path, before_the_switch) as file:
        write(pieces, file)
    for name in old_data:
        with contextlib.suppress(OSError):  # the new model is complete with or without this
            path.with_name(name).unlink()


def _link_data_files(link: Path, path: Path, old_data: set[str]) -> None:
    """ONNX Runtime looks for the data beside the path that it is given, even if that is a link to another folder."""
    with atomic.writing_errors(link):
        for name in _named_after(path):
            if real_path(link.with_name(name)) != path.with_name(name):
                link.with_name(name).symlink_to(os.path.relpath(path.with_name(name), real_path(link.parent)))
        for old in (link.parent / name for name in old_data):
            if old.is_symlink() and not old.exists() and real_path(old).parent == path.parent:
                old.unlink()


def _is_rejected(path: Path) -> bool:
    try:
        return not path.is_symlink() and _REJECTED in read_model(path).metadata_props
    except ModelFileError:
        return False


def _named_after(path: Path) -> set[str]:
    pattern = re.escape(_data_stem(path)) + r"(\.[0-9a-f]{8})?\.data"
    return {name for name in data_files_of(path) if re.fullmatch(pattern, name)}


def _own_data_files(path: Path) -> set[str]:
    """The data files that are named after this model, and that no other model in its folder uses."""
    names = _named_after(path)
    if names:
        for other in path.parent.glob("*.onnx*"):
            if other.suffix != ".data" and real_path(other) != real_path(path):
                names -= data_files_of(other)
    return names
