"""`onnx-ops validate`: compare an ONNX file with the PyTorch model that it stands for, or with another file."""

from __future__ import annotations

import argparse
import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

from exporter.cli import Commands, add_provider_option
from exporter.cli.compare import is_exported, run_comparison
from exporter.cli.media import add_media_options
from exporter.cli.source import add_source_options, load_source
from exporter.errors import InvalidInputError, ValidationError
from exporter.hub.sources.unsupported import KINDS

if TYPE_CHECKING:
    from exporter.hub.parts import Part
    from exporter.validation.report import ValidationReport

_EXIT_STATUS = {"failed": 1, "not run": 3, "passed": 0}  # the worst first


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser(
        "validate",
        help="compare an ONNX file with eager PyTorch or with another file, and find where they part",
        description="Compare an ONNX file, whoever exported it, with eager PyTorch at the example and at other sizes. "
        "Given two ONNX files, compare their outputs, and those of each module where onnx-ops exported both. "
        "The status is 1 on a mismatch, and 3 if only CUDA can run the file and there is no GPU.",
    )
    parser.add_argument("source", metavar="SOURCE", help=f"{KINDS}; or another ONNX file")
    parser.add_argument("model", metavar="MODEL", help="the ONNX file, or the folder of an export")
    add_provider_option(parser)
    parser.add_argument("--rtol", type=float, help="a relative tolerance, in place of the measured one")
    parser.add_argument("--atol", type=float, help="an absolute tolerance, in place of the measured one")
    add_source_options(parser)
    add_media_options(parser.add_argument_group("the inputs of two ONNX files").add_argument, has_trust_option=True)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    if is_exported(Path(options.source)):
        return run_comparison(options)
    if options.text or options.image:
        raise InvalidInputError(
            "--text and --image are for comparing two ONNX files; give a model's example with --inputs"
        )
    from exporter.files.reading import read_model
    from exporter.hub.folder.graph_files import find_main_graph, graph_beside, is_merged

    main = find_main_graph(Path(options.model))
    read_model(main)  # refuse a bad file before any download
    *helpers, last = load_source(options, hub_layout=is_merged(main)).parts
    helpers = [part for part in helpers if part.is_needed or graph_beside(main, part.role).exists()]
    parts = [*((graph_beside(main, part.role), part) for part in helpers), *((main, case) for case in _cases(last))]
    reports = [(path, _report(part, path, options)) for path, part in parts]
    statuses = {report.status for _, report in reports}
    show = options.console.summary if statuses == {"passed"} else options.console.result
    show("\n".join(f"{path}: {report}" for path, report in reports))
    options.console.data([{"file": str(path), **report.to_dict()} for path, report in reports])
    return next(code for status, code in _EXIT_STATUS.items() if status in statuses)


def _cases(part: Part) -> list[Part]:
    """A merged decoder is compared once for each of its branches."""
    from exporter.hub.folder.merging import USE_CACHE

    if not part.branches:
        return [part]
    return [part, dataclasses.replace(part, kwargs=part.kwargs | {USE_CACHE: ~part.kwargs[USE_CACHE]})]


def _report(part: Part, path: Path, options: argparse.Namespace) -> ValidationReport:
    from exporter.api.file_validation import validate

    try:
        return validate(
            part.model,
            path,
            part.args,
            options.provider,
            kwargs=part.kwargs,
            rtol=options.rtol,
            atol=options.atol,
            more_inputs=part.more_inputs,
        )
    except ValidationError as error:
        return error.report
