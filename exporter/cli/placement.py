"""`onnx-ops placement`: which nodes CUDA would leave on the CPU."""

from __future__ import annotations

import argparse

from exporter.cli import Commands
from exporter.isolation.imports import importing


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser(
        "placement",
        help="predict which nodes CUDA would leave on the CPU; needs no GPU",
        description="Predict which nodes of any ONNX file ONNX Runtime's CUDA provider would leave on the CPU, why, "
        "and how many host-device copies that costs. The status is 1 if the model would need a copy or would not load.",
    )
    parser.add_argument("model", help="the ONNX file")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    with importing():
        from exporter.cuda.placement import placement

    result = placement(options.model)
    options.console.result(str(result))
    options.console.data(result.to_dict())
    return int(result.copies > 0 or not result.loads)
