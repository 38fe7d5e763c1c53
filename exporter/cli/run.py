"""`onnx-ops run`: run an ONNX file on tensors from files."""

from __future__ import annotations

import argparse
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from exporter.cli import Commands, add_provider_option
from exporter.errors import InvalidInputError

if TYPE_CHECKING:
    import torch


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser(
        "run",
        help="run an ONNX file on inputs from .npz or .safetensors",
        description="Run an ONNX file once, summarise its outputs, and save them if asked.",
    )
    parser.add_argument("model", help="the ONNX file")
    parser.add_argument("inputs", nargs="*", help=".npz or .safetensors files that hold the inputs by name")
    parser.add_argument("-o", "--output", metavar="FILE", help="save the outputs in this .npz or .safetensors file")
    add_provider_option(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    from exporter.files.atomic import check_not_among
    from exporter.files.tensors import check_tensor_destination, write_tensors
    from exporter.runtime.runner import load

    if options.output:
        check_tensor_destination(options.output)
        check_not_among(options.output, options.inputs)
    runner = load(options.model, options.provider)
    outputs = runner.run(_read_feeds(options.inputs, [port.name for port in runner.interface.inputs]))
    if options.output:
        write_tensors(outputs, options.output)
    _print_summary(outputs)
    print(f"Ran on {runner.provider.upper()}." + (f" Saved the outputs in {options.output}." if options.output else ""))


def _read_feeds(paths: Sequence[str], input_names: Sequence[str]) -> dict[str, torch.Tensor]:
    from exporter.files.tensors import read_tensors

    # np.savez gives these names to arrays that were passed without one.
    by_position = {f"arr_{index}": name for index, name in enumerate(input_names)}
    feeds = {}
    for path in paths:
        for key, tensor in read_tensors(path).items():
            name = key if key in input_names else by_position.get(key, key)
            if name in feeds:
                raise InvalidInputError(f"input {name!r} is given twice, the second time in {path}")
            feeds[name] = tensor
    return feeds


def _print_summary(outputs: Mapping[str, torch.Tensor]) -> None:
    from exporter.runtime.signature import describe
    from exporter.text import print_table

    rows = [[name, describe(tensor.dtype, tensor.shape), *_statistics(tensor)] for name, tensor in outputs.items()]
    print_table(["output", "type", "min", "mean", "max", "not finite"], rows)


def _statistics(tensor: torch.Tensor) -> list[str]:
    values = tensor.double()
    finite = values[values.isfinite()]
    figures = [f"{figure:.6g}" for figure in (finite.min(), finite.mean(), finite.max())] if len(finite) else ["-"] * 3
    return [*figures, str(values.numel() - len(finite))]
