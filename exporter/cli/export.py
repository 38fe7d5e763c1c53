"""`onnx-ops export`: from a model's name to validated files."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import logging
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from exporter.cli import Commands, add_target_options
from exporter.cli.console import FORMAT_VERSION, Console
from exporter.cli.source import add_source_options, check_not_an_input, load_source
from exporter.errors import CaptureError, InvalidInputError
from exporter.hub.sources.unsupported import KINDS
from exporter.isolation.imports import importing
from exporter.reports.stopwatch import Stopwatch, describe_stages

if TYPE_CHECKING:
    from exporter.api.exported import ExportedModel
    from exporter.hub.calibration import Sample
    from exporter.hub.parts import Part
    from exporter.reports.export_report import ExportReport

_HALVES = ("float16", "bfloat16")


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser(
        "export",
        help="export a model to ONNX, and validate it",
        description="Export a model to ONNX, and compare the result with eager PyTorch on ONNX Runtime.",
    )
    parser.add_argument("source", metavar="SOURCE", help=KINDS)
    parser.add_argument("-o", "--output", required=True, metavar="PATH", help="a .onnx file, or else a folder")
    parser.add_argument("-v", "--verbose", action="store_true", help="list what needs no action too")
    add_source_options(parser)
    add = parser.add_argument_group("the file").add_argument
    add("--layout", choices=["default", "hub"], default="default", help="hub: onnx/model.onnx, for transformers.js")
    add_target_options(add, "portable")
    add("--outputs", nargs="+", metavar="NAME", help="keep only these outputs, and skip the work behind the others")
    add("--serving", action="store_true", help="a decoder as a server runs it, or an encoder with zeros for padding")
    add("--precision", choices=_HALVES, help="compute in it wherever that is safe, with float32 inputs and outputs")
    add("--quantize", choices=["int4", "int8"], help="store the weights as integers, and report what that costs")
    add(
        "--calibration",
        metavar="PATH",
        help="for --quantize: typical inputs, as tensors, a .txt file or a folder of images",
    )
    add("--max-loss", type=float, metavar="LOSS", help="one minus the cosine, or KL for a language model's logits")
    add("--keep-float32", action="append", default=[], metavar="MODULE", help="leave it as it is; * matches any text")
    add("--external-data", action="store_true", help="put the weights in a data file even if one file holds them")
    add("--no-optimize", action="store_true", help="keep the graph as it was lowered")
    add("--no-verify", action="store_true", help="skip the comparison with eager PyTorch")
    add(
        "--no-guards",
        action="store_true",
        help="leave out the checks by which the file refuses inputs that it cannot serve",
    )
    add(
        "--source-metadata",
        action=argparse.BooleanOptionalAction,
        help="keep your source lines and string arguments in the file, or not even file names and line numbers",
    )
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    stopwatch = Stopwatch()
    with importing():
        from exporter.cli.lossy import lossy_arguments
        from exporter.hub.calibration import read_calibration
        from exporter.hub.folder.graph_files import hub_suffix
        from exporter.hub.folder.writing import Destination, write_source
    stopwatch.finish("importing PyTorch")

    console, is_hub = options.console, options.layout == "hub"
    check_not_an_input(options.output, options)
    if options.precision and options.dtype not in (None, "float32"):
        raise InvalidInputError(f"--precision is for a float32 model, so it cannot go with --dtype {options.dtype}")
    suffix = hub_suffix(options.precision or options.dtype, options.quantize)
    destination = Destination.of(options.output, suffix if is_hub else None)

    def export(part: Part, path: os.PathLike[str]) -> ExportedModel:
        if len(source.traced_parts) > 1:
            console.progress(f"The {part.role}")
        is_main = all(part is not helper for helper in source.parts[:-1])
        lossy = lossy_arguments(source, part, options)
        exported = _export(part, path, options, samples.get(id(part)), options.outputs if is_main else None, lossy)
        stopwatch.include(exported.report.stages)
        return exported

    with destination.prepared():
        console.progress(f"Loading {options.source}")
        source = load_source(options, hub_layout=is_hub, is_narrowed_later=options.dtype in _HALVES)
        check_not_an_input(options.output, options, source)
        samples = read_calibration(options.calibration, source) if options.calibration is not None else {}
        stopwatch.finish("loading the model")
        console.progress(f"Exporting {source.description}")
        try:
            with _showing_stages(console):
                written = write_source(source, destination, export, options.external_data or None)
        except CaptureError as error:
            advice = "--static fixes the axes, at the sizes in --size; --dynamic frees some again."
            raise CaptureError(f"{error}\n{advice}") from error
    reports, folder, names = written.reports, written.sidecars.folder, written.sidecars.names
    stopwatch.finish("saving")
    untimed = {path: dataclasses.replace(report, stages={}) for path, report in reports.items()}  # one line has all
    console.summary("\n\n".join(f"Saved {path}\n{report.summary(options.verbose)}" for path, report in untimed.items()))
    listing = ", ".join(names) if options.verbose or len(names) < 3 else f"{len(names)} supporting files"
    for path, report in reports.items():
        _warn_if_not_run(console, path, report)
    if folder != destination.folder:
        console.summary(f"Saved {listing} in {folder}, as other files have those names beside it")
        warnings.warn(
            f"other programs would take the config and the tokenizer in {destination.folder} for this model's; "
            "export it to a folder of its own for them",
            stacklevel=1,
        )
    elif names:
        console.summary(f"Saved {listing} beside it")
    console.summary(f"Took {describe_stages(stopwatch.stages)}")
    if console.json:
        graphs = [{"file": str(path), **report.to_dict()} for path, report in reports.items()]
        files = [str(folder / name) for name in names]
        data = {"source": source.description, "graphs": graphs, "files": files, "stages": stopwatch.stages}
        console.data({"format_version": FORMAT_VERSION, **data})


def _warn_if_not_run(console: Console, path: Path, report: ExportReport) -> None:
    """The summary says so too, but --quiet hides that."""
    from exporter.validation.precision import ROUNDED_AS_ON_A_GPU

    if report.validation is None:
        return
    if not report.validation.passed:
        console.warning(f"{path} is not validated; validation was {report.validation.summary()}")
    elif report.target == "cuda" and ROUNDED_AS_ON_A_GPU in report.validation.notes:
        console.warning(f"{path} was not run on CUDA; a copy that rounds as a GPU does passed on the CPU")


def _export(
    part: Part,
    path: os.PathLike[str],
    options: argparse.Namespace,
    samples: list[Sample] | None,
    outputs: list[str] | None,
    lossy: dict[str, Any],
) -> ExportedModel:
    with importing():
        from exporter.api.exporting import export

    return export(
        part.model,
        part.args,
        path,
        kwargs=part.kwargs,
        opset_version=options.opset,
        external_data=options.external_data or None,
        optimize=not options.no_optimize,
        verify=not options.no_verify,
        more_inputs=part.more_inputs,
        guards=not options.no_guards,
        source_metadata=options.source_metadata,
        target=options.target,
        outputs=outputs,
        serving=options.serving,
        calibration=samples,
        **lossy,
        **part.options,
    )


@contextlib.contextmanager
def _showing_stages(console: Console) -> Iterator[None]:
    logger, handler = logging.getLogger("exporter"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("  %(message)s"))
    level = logger.level
    logger.setLevel(logging.WARNING if console.quiet else logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
