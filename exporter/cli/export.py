"""`onnx-ops export`: from a model's name to validated files."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import logging
import os
import secrets
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from exporter.cli import Commands
from exporter.cli.source import SOURCE_HELP, add_source_options, load_source
from exporter.errors import CaptureError, InvalidInputError

if TYPE_CHECKING:
    from exporter.hub.parts import Part, Source


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser(
        "export",
        help="export a model to ONNX, and validate it",
        description="Export a model to ONNX, and compare the result with eager PyTorch on ONNX Runtime.",
    )
    parser.add_argument("source", metavar="SOURCE", help=SOURCE_HELP)
    parser.add_argument("-o", "--output", required=True, metavar="PATH", help="a .onnx file, or else a folder")
    add_source_options(parser)
    add = parser.add_argument_group("the file").add_argument
    add("--target", choices=["portable", "cpu", "cuda"], default="portable", help="cpu and cuda may use fused ops")
    add("--opset", type=int, metavar="N", help="from 18 to 24 (default: 21)")
    add("--external-data", action="store_true", help="put the weights in a data file even if one file holds them")
    add("--no-optimize", action="store_true", help="keep the graph as it was lowered")
    add("--no-verify", action="store_true", help="skip the comparison with eager PyTorch")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    from exporter.files.atomic import check_not_among

    check_not_among(options.output, [options.source, options.source.rpartition(":")[0], options.inputs or ""])
    with _destination(options.output) as path_for:
        _say(f"Loading {options.source}")
        source = load_source(options)
        _say(f"Exporting {source.description}")
        graph = path_for(source.parts[-1].role)
        with _showing_stages(), _naming_flags():
            if len(source.parts) == 1:
                summaries = [f"Saved {graph}\n{_export(source.parts[0], graph, options).report.summary()}"]
            else:
                summaries = _export_pair(source, graph, options)
    print("\n\n".join(summaries))
    _save_sidecar_files(source, graph)


def _export(part: Part, path: Path | None, options: argparse.Namespace) -> Any:
    from exporter.exporting import export

    return export(
        part.model,
        part.args,
        path,
        kwargs=part.kwargs,
        opset_version=options.opset,
        external_data=options.external_data or None,
        optimize=not options.no_optimize,
        verify=not options.no_verify,
        target=options.target,
        **part.options,
    )


def _export_pair(source: Source, decoder: Path, options: argparse.Namespace) -> list[str]:
    """Neither file is written until both are right, and a shared mark tells if only one of them got written."""
    from exporter.files.saving import check_destination, save_model
    from exporter.generation.decoding import PAIR_KEY
    from exporter.hub.sidecar_files import encoder_beside

    paths, results = (encoder_beside(decoder), decoder), []
    for path in paths:
        check_destination(path)
    for part in source.parts:
        _say(f"The {part.role}")
        results.append(_export(part, None, options))
    mark, summaries = secrets.token_hex(8), []
    for path, exported in zip(paths, results, strict=True):
        exported.model.metadata_props[PAIR_KEY] = mark
        size = save_model(exported.model, path, options.external_data or None)
        summaries.append(f"Saved {path}\n{dataclasses.replace(exported.report, size=size).summary()}")
    return summaries


def _save_sidecar_files(source: Source, graph: Path) -> None:
    from exporter.hub.sidecar_files import save_sidecar_files

    if source.companions and graph.is_file() and (paths := save_sidecar_files(source, graph)):
        folder = Path(os.path.commonpath([path.parent for path in paths]))
        where = "beside it" if folder == graph.parent else f"in {folder}, as other files have those names beside it"
        print(f"Saved {', '.join(str(path.relative_to(folder)) for path in paths)} {where}")


@contextlib.contextmanager
def _destination(output: str) -> Iterator[Callable[[str], Path]]:
    """The main graph's path by its role. It is checked before any download, and a failure leaves no empty folder."""
    from exporter.files import atomic
    from exporter.hub.sidecar_files import main_graph_in

    if not output:
        raise InvalidInputError("the output path is empty")
    path = Path(output)
    is_file = not path.is_dir() and not output.endswith(("/", os.sep)) and (path.suffix == ".onnx" or path.exists())
    folder = path.parent if is_file else path
    created = [one for one in (folder, *folder.parents) if not os.path.lexists(one)]
    try:
        with atomic.writing_errors(path):
            if created:
                folder.mkdir(parents=True)
        atomic.check_writable(path if is_file else main_graph_in(path, "model"))
        yield lambda role: path if is_file else main_graph_in(path, role)
    finally:
        with contextlib.suppress(OSError):  # it is not empty
            for one in created:
                one.rmdir()


@contextlib.contextmanager
def _naming_flags() -> Iterator[None]:
    try:
        yield
    except CaptureError as error:
        raise CaptureError(
            f"{error}\n--static fixes the axes, at the sizes in --size; --dynamic frees some again."
        ) from error


class _Stages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _say(f"  {record.getMessage()}")


@contextlib.contextmanager
def _showing_stages() -> Iterator[None]:
    logger, handler = logging.getLogger("exporter"), _Stages()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def _say(progress: str) -> None:
    print(progress, file=sys.stderr, flush=True)
