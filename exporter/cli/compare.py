"""`onnx-ops validate a.onnx b.onnx`: compare two files, with no PyTorch model."""

from __future__ import annotations

import argparse
from pathlib import Path

from exporter.cli.media import encoded_media
from exporter.errors import InvalidInputError

_FOR_A_MODEL = ("task", "dtype", "weights", "static", "dynamic", "no_cache", "revision")
_WEIGHTS = ("*.safetensors", "*.bin", "*/*.safetensors", "*/*.bin")


def is_exported(path: Path) -> bool:
    """Whether it names an ONNX file, or a folder that has one and no PyTorch weights."""
    if not path.is_dir():
        return path.suffix.lower() == ".onnx"
    has_graph = any(path.glob("*.onnx")) or any(path.glob("onnx/*.onnx"))
    return has_graph and not any(any(path.glob(pattern)) for pattern in _WEIGHTS)


def run_comparison(options: argparse.Namespace) -> int:
    if unused := [name for name in _FOR_A_MODEL if getattr(options, name)]:
        raise InvalidInputError(f"--{unused[0].replace('_', '-')} is for a PyTorch model, not for two ONNX files")
    from exporter.api.file_validation import checked_tolerance
    from exporter.files.reading import read_model
    from exporter.hub.folder.graph_files import find_only_graph
    from exporter.hub.input_files import read_feeds
    from exporter.validation.between_files import compare_files
    from exporter.validation.made_inputs import InputMaker

    tolerance = checked_tolerance(options.rtol, options.atol)
    first, second = (find_only_graph(Path(name)) for name in (options.source, options.model))
    maker = InputMaker(read_model(first))
    slots = maker.signature.slots
    feeds = read_feeds(options.inputs, [port.name for port in maker.interface.inputs], slots)
    feeds = encoded_media(options, first, slots) | feeds
    comparison = compare_files(first, second, feeds, dict(options.size), options.provider, tolerance)
    (options.console.summary if comparison.passed else options.console.result)(str(comparison))
    options.console.data([comparison.to_dict()])
    return int(not comparison.passed)
