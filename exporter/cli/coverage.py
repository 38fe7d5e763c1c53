"""`onnx-ops coverage`: which ops of a model would export, or what the op library covers."""

from __future__ import annotations

import argparse
import contextlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from exporter.cli import Commands, add_target_options
from exporter.cli.source import add_source_options, check_not_an_input, load_source
from exporter.errors import InvalidInputError
from exporter.hub.sources.unsupported import KINDS

if TYPE_CHECKING:
    from exporter.hub.parts import Source
    from exporter.reports.coverage_report import CoverageReport
    from exporter.reports.report import Report


_FOR_A_MODEL = ("target", "opset", "task", "dtype", "inputs", "size", "static", "dynamic", "revision")


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser(
        "coverage",
        help="show which ops of a model would export, or what the op library covers",
        description="Show how each op of a model would be exported, and exit with 1 if anything is missing. "
        "Without a model, show the op library's conformance by operator and dtype.",
    )
    add = parser.add_argument
    add("source", nargs="?", metavar="SOURCE", help=KINDS)
    add("-o", "--output", metavar="FILE", help="write the report to a .html, .md, .json or .txt file")
    add("--format", choices=["terminal", "json", "markdown", "html"], help="(default: by the suffix of FILE)")
    add("-k", metavar="WORD", help="without a model: only the operators whose names hold this")
    add_target_options(add, None)  # so that `run` can tell whether it was given
    add_source_options(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    from exporter.files.atomic import check_writable
    from exporter.reports.library_coverage import LibraryCoverage
    from exporter.reports.report import format_of

    format = options.format or (format_of(options.output) if options.output else "terminal")
    if options.json and options.format not in (None, "json") and not options.output:
        raise InvalidInputError(
            f"--json and --format {format} both ask for standard output; give the report a file with -o"
        )
    if options.output:
        check_writable(Path(options.output))
    if options.source is None:
        for name in (name for name in _FOR_A_MODEL if getattr(options, name)):
            raise InvalidInputError(f"--{name} describes a model, but no SOURCE is given")
        _deliver(LibraryCoverage.recorded().matching(options.k or ""), format, options)
        return 0
    if options.k:
        raise InvalidInputError("-k narrows the op library's matrix, and does not go with a model")
    with contextlib.redirect_stdout(sys.stderr):  # what the model's code prints is no part of the report
        source = load_source(options)
        if options.output:
            check_not_an_input(options.output, options, source)
        report = _coverage_of(source, options)
    _deliver(report, format, options)
    return 0 if report.complete else 1


def _coverage_of(source: Source, options: argparse.Namespace) -> CoverageReport:
    from exporter.api.model_coverage import coverage
    from exporter.reports.coverage_report import merged

    choices = {"opset_version": options.opset, "target": options.target or "portable"}
    reports = [
        coverage(part.model, part.args, kwargs=part.kwargs, **part.options, **choices) for part in source.traced_parts
    ]
    return merged(source.description, reports)


def _deliver(report: Report, format: str, options: argparse.Namespace) -> None:
    from exporter.reports.text_formats import print_document
    from exporter.text import plain_console

    if options.output:
        report.save(options.output, format)
    with options.console.printing():
        if options.json:
            print(report.render("json"), end="")
        elif not options.output and format != "terminal":
            print(report.render(format), end="")
        elif not options.output or not options.quiet:
            print_document(report.document(), plain_console(), brief=bool(options.output))
    if options.output:
        options.console.summary(f"Saved the report in {options.output}.")
