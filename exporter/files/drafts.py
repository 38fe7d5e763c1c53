"""A model that is written in full under hidden names, and gets its own name only when its owner says so."""

from __future__ import annotations

import contextlib
import os
import re
import secrets
from collections.abc import Mapping
from pathlib import Path

import onnx
import onnx_ir as ir

from exporter.files import atomic
from exporter.files.encoding import Encoding, Piece, size_of, write
from exporter.files.reading import ModelFile, data_files_of, real_path


class DraftFile:
    """Leaving its block without a `commit` leaves the folder as it was."""

    def __init__(self, model: ir.Model, destination: Path, external_data: bool | None) -> None:
        self.destination = destination
        self.path = real_path(destination) if destination.is_symlink() else destination
        self._encoding, self._metadata = Encoding(model), b""
        self._data: Path | None = None
        with atomic.writing_errors(destination), contextlib.ExitStack() as files:
            atomic.check_writable(self.path)
            if self._encoding.takes_data_file(external_data):
                modes = (atomic.mode_of(old) for old in (*map(self.path.with_name, _named_after(self.path)), self.path))
                self._data = self._hidden(files, self._encoding.as_data_file(), next(filter(None, modes), None))
            pieces = self._encoding.beside_data_file(self._data.name) if self._data else self._encoding.as_one_file()
            self._graph = self._hidden(files, pieces, atomic.mode_of(self.path))
            self.source = ModelFile(self._graph, model)
            self._files = files.pop_all()

    def __enter__(self) -> DraftFile:
        return self

    def __exit__(self, *_: object) -> None:
        self.discard()

    def discard(self) -> None:
        self._files.close()

    def add_metadata(self, entries: Mapping[str, str]) -> None:
        """Protobuf merges messages that follow each other, so no weight is written again."""
        props = [onnx.StringStringEntryProto(key=key, value=value) for key, value in entries.items()]
        encoded = onnx.ModelProto(metadata_props=props).SerializeToString()
        with atomic.writing_errors(self.destination), self._graph.open("ab") as file:
            file.write(encoded)
        self._metadata += encoded

    def commit(self, name: str | None = None) -> int:
        """Give it its name, or else `name` in the same folder. Returns its size in bytes."""
        path = self.path.with_name(name) if name else self.path
        is_linked = name is None and real_path(self.destination.parent) != real_path(path.parent)
        with atomic.writing_errors(path):
            old_data, own_data = data_files_of(path) if is_linked else set(), _own_data_files(path)
            if self._data is None:
                size = self._graph.stat().st_size
                os.replace(self._graph, path)
            else:
                size = self._commit_with_data(self._data, path)
        for old in own_data - data_files_of(path) if own_data else ():
            with contextlib.suppress(OSError):  # the new model is complete with or without this
                path.with_name(old).unlink()
        if is_linked:
            _link_data_files(self.destination, path, old_data)
        return size

    def _commit_with_data(self, data: Path, path: Path) -> int:
        """The data goes under a name that no model uses yet, so that renaming the model switches both at once."""
        size, data_path = data.stat().st_size, _claim_data_name(path)
        try:
            os.replace(data, data_path)
            pieces = [*self._encoding.beside_data_file(data_path.name), self._metadata]
            os.replace(self._hidden(self._files, pieces, atomic.mode_of(self._graph)), path)
        except BaseException:
            if data_path.name not in data_files_of(path):  # an interrupt can come after the switch
                data_path.unlink(missing_ok=True)
            raise
        return size + size_of(pieces)

    def _hidden(self, files: contextlib.ExitStack, pieces: list[Piece], mode: int | None) -> Path:
        with atomic.drafting(self.path.parent, mode, files) as (path, file):
            write(pieces, file)
        return path


def _claim_data_name(path: Path) -> Path:
    usual = path.with_name(f"{_data_stem(path)}.data")
    if usual.name not in data_files_of(path):
        with contextlib.suppress(FileExistsError):
            usual.touch(exist_ok=False)  # against another export
            return usual
    return path.with_name(f"{_data_stem(path)}.{secrets.token_hex(4)}.data")


def _data_stem(path: Path) -> str:
    return re.sub(r"\.{2,}", ".", path.name).rstrip(".")  # ONNX refuses a location with ".." anywhere in it


def _link_data_files(link: Path, path: Path, old_data: set[str]) -> None:
    """ONNX Runtime looks for the data beside the path that it is given, even if that is a link to another folder."""
    with atomic.writing_errors(link):
        for name in _named_after(path):
            if real_path(link.with_name(name)) != path.with_name(name):
                link.with_name(name).symlink_to(os.path.relpath(path.with_name(name), real_path(link.parent)))
        for old in (link.parent / name for name in old_data):
            if old.is_symlink() and not old.exists() and real_path(old).parent == path.parent:
                old.unlink()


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
