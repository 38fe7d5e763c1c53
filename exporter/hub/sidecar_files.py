"""Where a model's files go: its graphs, and beside them its config and its tokenizer or processor."""

from __future__ import annotations

import filecmp
import os
import shutil
import tempfile
from pathlib import Path

from exporter.errors import ModelFileError
from exporter.files import atomic
from exporter.hub.parts import Source

_IN_FOLDER = {"model": "model.onnx", "decoder": "decoder_model.onnx"}
_CONFIG = "config.json"


def main_graph_in(folder: Path, role: str) -> Path:
    return folder / _IN_FOLDER[role]


def find_main_graph(path: Path) -> Path:
    if not path.is_dir():
        return path
    usual = [path / name for name in _IN_FOLDER.values() if (path / name).is_file()]
    graphs = usual or sorted(one for one in path.glob("*.onnx") if not one.name.endswith(".encoder.onnx"))
    if len(graphs) != 1:
        raise ModelFileError(f"the folder {path} holds {len(graphs) or 'no'} models; name the .onnx file to use")
    return graphs[0]


def encoder_beside(decoder: Path) -> Path:
    in_folder = decoder.name == _IN_FOLDER["decoder"]
    return decoder.with_name("encoder_model.onnx") if in_folder else decoder.with_suffix(".encoder.onnx")


def find_sidecar_files(graph: Path) -> Path:
    folder, _ = _current_and_next_folder(graph)
    if not (folder / _CONFIG).is_file():
        raise ModelFileError(f"there is no {_CONFIG} in {folder}; `onnx-ops export` saves it there, with the tokenizer")
    return folder


def save_sidecar_files(source: Source, graph: Path) -> list[Path]:
    """Save them beside the graph; or, if that would change a file, in a new folder named after the graph."""
    from exporter.hub.pretrained import quiet_transformers

    folder, fresh = _current_and_next_folder(graph)
    if source.folder is not None and source.folder.samefile(folder):
        return []  # the originals are there
    with tempfile.TemporaryDirectory(prefix="onnx-ops-") as temporary, atomic.writing_errors(folder):
        staged = Path(temporary)
        with quiet_transformers():
            for companion in source.companions:
                companion.save_pretrained(staged)
        names = sorted(path.relative_to(staged) for path in staged.rglob("*") if path.is_file())
        if any(_would_change(folder / name, staged / name) for name in names):
            folder = fresh
        for name in names:
            if not (target := folder / name).exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                with atomic.replacing(target) as file, (staged / name).open("rb") as original:
                    shutil.copyfileobj(original, file)
    return [folder / name for name in names]


def _would_change(target: Path, new: Path) -> bool:
    return os.path.lexists(target) and not (target.is_file() and filecmp.cmp(target, new, shallow=False))


def _current_and_next_folder(graph: Path) -> tuple[Path, Path]:
    """Of the series: the graph's folder, `NAME.files`, `NAME.files.2` and so on."""
    current, following, number = graph.parent, graph.with_suffix(".files"), 2
    while os.path.lexists(following):
        current, following, number = following, graph.with_suffix(f".files.{number}"), number + 1
    return current, following
