"""`onnx-ops run`: run an ONNX file on tensors from files, on text or on images."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from exporter.cli import Commands, add_provider_option
from exporter.cli.console import FORMAT_VERSION
from exporter.cli.media import add_media_options, encoded_media, labels_of
from exporter.isolation.imports import importing

if TYPE_CHECKING:
    import torch

_FIGURES = ("min", "mean", "max")


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser(
        "run",
        help="run an ONNX file on inputs from files, on text or on images",
        description="Run an ONNX file once, summarise its outputs, and save them if asked.",
    )
    parser.add_argument("model", help="the ONNX file, or the folder of an export")
    parser.add_argument("inputs", nargs="*", help=".npz, .npy, .safetensors, .pt or .json files that hold the inputs")
    parser.add_argument("-o", "--output", metavar="FILE", help="save the outputs in this .npz or .safetensors file")
    add_media_options(parser.add_argument)
    add_provider_option(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    with importing():
        from exporter.runtime.runner import load
    from exporter.files.atomic import check_not_among
    from exporter.files.reading import data_files_of
    from exporter.files.tensors import check_tensor_destination, write_tensors
    from exporter.hub.folder.graph_files import find_only_graph
    from exporter.hub.input_files import read_feeds

    graph = find_only_graph(Path(options.model))
    if options.output:
        check_tensor_destination(options.output)
        weights = (graph.parent / name for name in data_files_of(graph))
        check_not_among(options.output, [*options.inputs, *options.image, graph, *weights])
    runner = load(graph, options.provider)
    feeds = read_feeds(options.inputs, [port.name for port in runner.interface.inputs], runner.signature.slots)
    media = encoded_media(options, graph, runner.signature.slots)
    outputs = runner.run(media | feeds)
    labels = labels_of(graph, outputs) if media else None
    if options.output:
        write_tensors(outputs, options.output)
    facts = [_facts(name, tensor) for name, tensor in outputs.items()]
    console = options.console
    if not console.json and not (console.quiet and options.output):
        with console.printing():
            _print_table(facts)
            for given, row in zip(options.text or options.image, labels or (), strict=False):
                console.result(f"\n{given}")
                console.result("\n".join(f"  {entry['score']:8.4f}  {entry['label']}" for entry in row))
    saved = f" Saved the outputs in {options.output}." if options.output else ""
    console.summary(f"Ran on {runner.provider.upper()}.{saved}")
    if console.json:
        if not options.output:
            facts = [output | {"values": _values(outputs[output["name"]])} for output in facts]
        ran = {"provider": runner.provider, "file": options.output, "outputs": facts} | (
            {"labels": labels} if labels else {}
        )
        console.data({"format_version": FORMAT_VERSION, **ran})


def _facts(name: str, tensor: torch.Tensor) -> dict[str, Any]:
    values = tensor.double()
    finite = values[values.isfinite()]
    figures = {key: getattr(finite, key)().item() if len(finite) else None for key in _FIGURES}
    described = {"name": name, "dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape)}
    return described | figures | {"not_finite": values.numel() - len(finite)}


def _values(tensor: torch.Tensor) -> object:
    """JSON has no number that is not finite, so those are the strings "NaN", "Infinity" and "-Infinity"."""
    return json.loads(json.dumps(tensor.tolist()), parse_constant=str)


def _print_table(facts: list[dict[str, Any]]) -> None:
    from exporter.runtime.signature import describe
    from exporter.text import print_table

    rows = []
    for output in facts:
        figures = ["-" if output[key] is None else f"{output[key]:.6g}" for key in _FIGURES]
        rows.append([output["name"], describe(output["dtype"], output["shape"]), *figures, str(output["not_finite"])])
    print_table(["output", "type", *_FIGURES, "not finite"], rows)
