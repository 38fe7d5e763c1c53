"""`onnx-ops profile`: where a file's time goes."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from exporter.cli import Commands, add_provider_option
from exporter.cli.media import add_media_options, encoded_media
from exporter.cli.source import axis_size
from exporter.isolation.imports import importing

if TYPE_CHECKING:
    from exporter.profiling.eager import Model


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser(
        "profile",
        help="measure where a file's time goes, by module, source line and operator",
        description="Measure the latency and peak memory of ONNX files, whoever exported them, and their time, FLOPs "
        "and bytes by module, source line and operator. Several files run in turns, on the same inputs.",
    )
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help="an ONNX file, or the folder of an export")
    add("-o", "--output", metavar="FILE", help="save a page that works offline (.html), or .json or .txt")
    add("--against", metavar="SOURCE", help="time this PyTorch model too; it is named as for `export`")
    add("--threads", type=int, metavar="N", help="(default: one for each core)")
    add("--seconds", type=float, default=2.0, help="about how long to time each file's latency (default: 2)")
    add_provider_option(parser)
    inputs = parser.add_argument_group("the inputs; those that are not given are made")
    add = inputs.add_argument
    add("--inputs", action="append", default=[], metavar="FILE", help="a .npz, .npy, .safetensors, .pt or .json file")
    add("--size", type=axis_size, action="append", default=[], metavar="AXIS=N", help="as in sequence_length=512")
    add_media_options(inputs.add_argument)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    with importing():
        from exporter.api.profiling import profile
    from exporter.files.atomic import check_not_among, check_writable
    from exporter.files.reading import read_model
    from exporter.hub.folder.graph_files import find_only_graph
    from exporter.hub.input_files import read_feeds
    from exporter.reports.profile_report import suffix_of
    from exporter.validation.made_inputs import InputMaker

    graphs, console = [find_only_graph(Path(file)) for file in options.files], options.console
    if options.output:
        suffix_of(options.output)
        check_writable(Path(options.output))
        check_not_among(options.output, [*options.inputs, *options.image, *graphs])
    first = InputMaker(read_model(graphs[0]))
    slots = first.signature.slots
    feeds = read_feeds(options.inputs, [port.name for port in first.interface.inputs], slots)
    feeds = encoded_media(options, graphs[0], slots) | feeds
    against = _eager_model(options) if options.against else None
    console.progress(f"Timing {', '.join(map(str, graphs))}")
    report = profile(
        graphs,
        feeds,
        sizes=dict(options.size),
        against=against,
        threads=options.threads,
        provider=options.provider,
        seconds=options.seconds,
    )
    if options.output:
        report.save(options.output)
        console.summary(f"{report}\n\nSaved {options.output}")
    else:
        console.result(str(report))
    if console.json:
        console.data(report.to_dict())


def _eager_model(options: argparse.Namespace) -> Model:
    from exporter.hub.input_files import read_inputs
    from exporter.hub.parts import Choices
    from exporter.hub.sources.resolving import resolve

    options.console.progress(f"Loading {options.against}")
    inputs = read_inputs(options.inputs[0]) if len(options.inputs) == 1 else None
    model = (
        resolve(options.against, Choices(inputs=inputs, trust_remote_code=options.trust_remote_code)).parts[-1].model
    )
    return model if callable(model) else model.module()  # an ExportedProgram
