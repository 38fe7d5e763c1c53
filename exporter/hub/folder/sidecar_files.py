"""The files beside a model's graphs: its config, its tokenizer or processor, and what each client asks for."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from exporter.errors import ModelFileError
from exporter.files import atomic
from exporter.hub.folder.graph_files import HUB_FOLDER
from exporter.hub.parts import Sidecar

_CONFIG = "config.json"
_RECORD = ".onnx-ops.json"  # which of a folder's files an export wrote, and for which graphs


def find_sidecar_files(graph: Path) -> Path:
    folder, _ = _current_and_next_folder(graph, graph.parent)
    outer = graph.absolute().parents[1:2] if graph.absolute().parent.name == HUB_FOLDER else ()
    for candidate in (folder, *outer):
        if (candidate / _CONFIG).is_file():
            return candidate
    raise ModelFileError(f"there is no {_CONFIG} in {folder}; `onnx-ops export` saves it there, with the tokenizer")


def save_sidecar_files(
    sidecars: Iterable[Sidecar], root: Path, graphs: Sequence[Path], checkpoint: Path | None
) -> tuple[Path, list[Path]]:
    """Save them in `root`; or, if that would change someone else's file, in a new folder named after the main graph.

    Returns the folder, and their names in it.
    """
    from exporter.hub.sources.pretrained import quiet_transformers

    folder, fresh = _current_and_next_folder(graphs[-1], root)
    with tempfile.TemporaryDirectory(prefix="onnx-ops-") as temporary, atomic.writing_errors(folder):
        staged = Path(temporary)
        with quiet_transformers():
            for sidecar in sidecars:
                sidecar.save_pretrained(staged)
        files = sorted(path for path in staged.rglob("*") if path.is_file())
        new = {path.relative_to(staged).as_posix(): _digest(path) for path in files}
        if checkpoint is not None and folder.exists() and checkpoint.samefile(folder):  # the originals are there
            new = {name: digest for name, digest in new.items() if not os.path.lexists(folder / name)}
        record = _Record(folder)
        outdated = record.files_only_for(graphs) if folder == root else set()
        taken = {name for name in new if os.path.lexists(folder / name)}
        if any(_digest(folder / name) != new[name] for name in taken - outdated):
            folder, outdated, taken = fresh, set(), set()
        for name in outdated - new.keys():
            (folder / name).unlink()
        for name in (written := new.keys() - (taken - outdated)):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with atomic.replacing(folder / name) as file, (staged / name).open("rb") as original:
                shutil.copyfileobj(original, file)
        if folder == root:
            record.add(graphs, {name: new[name] for name in written})
    return folder, list(map(Path, new))


class _Record:
    """Lets an export replace the files of the graph that it replaces. Left there, they would mislead a client."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._graphs: list[str] = []
        self._files: dict[str, str] = {}
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # then no file counts as ours
            fields = json.loads((folder / _RECORD).read_bytes())
            self._graphs, self._files = list(map(str, fields["graphs"])), dict(fields["files"])

    def files_only_for(self, graphs: Sequence[Path]) -> set[str]:
        """Those that are as an export wrote them, if no graph but these needs them."""
        if any((path := self._folder / name).exists() and path not in graphs for name in self._graphs):
            return set()
        inside = {
            name for name in self._files if (self._folder / name).resolve().is_relative_to(self._folder.resolve())
        }
        return {name for name in inside if _digest(self._folder / name) == self._files[name]}

    def add(self, graphs: Sequence[Path], files: dict[str, str | None]) -> None:
        names = sorted({*self._graphs, *(path.relative_to(self._folder).as_posix() for path in graphs)})
        kept = {name: digest for name, digest in (self._files | files).items() if (self._folder / name).exists()}
        atomic.write_text(
            self._folder / _RECORD, json.dumps({"graphs": names, "files": kept}, indent=2, sort_keys=True)
        )


def _digest(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _current_and_next_folder(graph: Path, root: Path) -> tuple[Path, Path]:
    """Of the series: the root, `NAME.files`, `NAME.files.2` and so on."""
    current, following, number = root, graph.with_suffix(".files"), 2
    while os.path.lexists(following):
        current, following, number = following, graph.with_suffix(f".files.{number}"), number + 1
    return current, following
