"""Export time and memory beside both exporters of `torch.onnx.export`, which verify nothing.

    python -m models.benchmark_export --chart docs/export-speed.svg

Each figure comes from a fresh process that has loaded the model and exported one linear layer, which pays for imports.
It needs Linux, for the peak memory.
"""

from __future__ import annotations

import argparse
import concurrent.futures
import ctypes
import dataclasses
import functools
import gc
import multiprocessing
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

import exporter
from models import zoo

OURS, VALIDATED, PEER, TORCHSCRIPT = "onnx-ops", "onnx-ops, validated", "torch.onnx.export", "dynamo=False"
_COLOURS = {OURS: "#1f6feb", VALIDATED: "#8fb8f5", TORCHSCRIPT: "#c9ced6", PEER: "#e8833a"}
DEPTHS = (6, 60)


@dataclasses.dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float  # how far the process's peak memory rose


def _ours(example: zoo.Example, path: Path, verify: bool = False) -> None:
    exporter.export(example.model, f=path, kwargs=example.kwargs, dynamic_shapes=example.dynamic_shapes, verify=verify)


def _peer(example: zoo.Example, path: Path) -> None:
    torch.onnx.export(
        example.model, (), path, kwargs=example.kwargs, dynamic_shapes=example.dynamic_shapes, verbose=False
    )


class _Positional(torch.nn.Module):
    """The TorchScript tracer needs positional inputs and plain outputs."""

    def __init__(self, example: zoo.Example) -> None:
        super().__init__()
        self.model, self.names = example.model, list(example.kwargs)

    def forward(self, *args: torch.Tensor) -> Any:
        results = self.model(**dict(zip(self.names, args, strict=True)))
        return tuple(results.values()) if isinstance(results, Mapping) else results


def _torchscript(example: zoo.Example, path: Path) -> None:
    model, args = _Positional(example).eval(), tuple(example.kwargs.values())
    torch.onnx.export(model, args, path, input_names=model.names, dynamic_axes=example.dynamic_shapes, dynamo=False)


EXPORTERS: dict[str, Callable[[zoo.Example, Path], None]] = {
    OURS: _ours,
    VALIDATED: functools.partial(_ours, verify=True),
    PEER: _peer,
    TORCHSCRIPT: _torchscript,
}


def _peak_megabytes() -> float:
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def _forget_peak() -> None:
    """Or what loading the model took, and then freed, would hide what the export takes."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")


def _measure_here(who: str, name: str, options: Mapping[str, Any]) -> Cost:
    warnings.simplefilter("ignore")
    example = zoo.load(name, **options)
    for weight in example.model.parameters():
        weight.detach().sum()  # weights mapped from a file count as memory only once read
    with tempfile.TemporaryDirectory() as folder:
        layer = zoo.Example(torch.nn.Linear(2, 2).eval(), {"input": torch.ones(2, 2)}, {"input": {0: "rows"}})
        EXPORTERS[who](layer, Path(folder, "layer.onnx"))
        _forget_peak()
        before, started = _peak_megabytes(), time.perf_counter()
        EXPORTERS[who](example, Path(folder, "model.onnx"))
        return Cost(time.perf_counter() - started, _peak_megabytes() - before)


def measure(who: str, name: str, **options: Any) -> Cost:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["models.zoo", "transformers.modeling_utils", "exporter.api.exporting"])
    with concurrent.futures.ProcessPoolExecutor(1, context) as process:
        return process.submit(_measure_here, who, name, options).result()


def compare_zoo(names: list[str], tiny: bool) -> dict[str, dict[str, Cost]]:
    print(f"| Model | {' | '.join(EXPORTERS)} | Speed-up | Peak memory added: ours, `torch.onnx.export`'s |")
    print("| --- " * (len(EXPORTERS) + 3) + "|")
    costs = {}
    for name in names:
        costs[name] = row = {who: measure(who, name, tiny=tiny) for who in EXPORTERS}
        ours, peer, times = row[OURS], row[PEER], " | ".join(f"{cost.seconds:.2f} s" for cost in row.values())
        memory = f"{ours.megabytes:.0f}, {peer.megabytes:.0f} MB"
        print(f"| {name} | {times} | {peer.seconds / ours.seconds:.0f}x | {memory} |", flush=True)
    print()
    for who, other in ((OURS, PEER), (VALIDATED, PEER), (OURS, TORCHSCRIPT)):
        ratio = statistics.geometric_mean(row[other].seconds / row[who].seconds for row in costs.values())
        print(f"Geometric mean: {who} is {ratio:.1f} times as fast as {other}.")
    return costs


def compare_depths() -> None:
    for who in (OURS, PEER):
        few, many = (measure(who, "bert", tiny=True, num_hidden_layers=depth).seconds for depth in DEPTHS)
        print(f"{who}: {few:.1f} s for {DEPTHS[0]} layers, {many:.1f} s for {DEPTHS[1]}: {many / few:.1f} times")


def draw(costs: Mapping[str, Mapping[str, Cost]], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 0.9 * len(costs) + 0.8), layout="constrained")
    axes = figure.subplots()
    for shift, (who, colour) in enumerate(_COLOURS.items()):
        places, seconds = (
            [row + (shift - 1.5) * 0.21 for row in range(len(costs))],
            [row[who].seconds for row in costs.values()],
        )
        axes.bar_label(axes.barh(places, seconds, 0.2, label=who, color=colour), fmt="%.1f", padding=3, fontsize=8)
    axes.set(yticks=range(len(costs)), yticklabels=list(costs), xlabel="seconds to export")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", help=f"from {', '.join(zoo.ZOO)}; by default all, then two depths of one")
    parser.add_argument("--tiny", action="store_true", help="tiny configurations, with nothing to download")
    parser.add_argument("--chart", type=Path, help="where to draw the times")
    options = parser.parse_args(argv)
    os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}
    costs = compare_zoo(options.models or list(zoo.ZOO), options.tiny)
    if options.chart:
        draw(costs, options.chart)
    if not options.models:
        compare_depths()


if __name__ == "__main__":
    main()
