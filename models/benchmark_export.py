"""Export time and memory beside `torch.onnx.export`, with verification off on both sides.

    python -m models.benchmark_export --chart docs/export-speed.svg

Each figure comes from a fresh process that has loaded the model and exported one linear layer, which pays for imports.
It needs Linux, for the peak memory.
"""

from __future__ import annotations

import argparse
import concurrent.futures
import ctypes
import dataclasses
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

OURS, PEER, FLOOR = "onnx-ops", "torch.onnx.export", "floor"
DEPTHS = (6, 60)


@dataclasses.dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float  # how far the process's peak memory rose


def _ours(example: zoo.Example, path: Path) -> None:
    exporter.export(example.model, f=path, kwargs=example.kwargs, dynamic_shapes=example.dynamic_shapes, verify=False)


def _peer(example: zoo.Example, path: Path) -> None:
    torch.onnx.export(
        example.model, (), path, kwargs=example.kwargs, dynamic_shapes=example.dynamic_shapes, verbose=False
    )


def _floor(example: zoo.Example, path: Path) -> None:
    """What any exporter built on an unchanged `torch.export.export` must spend."""
    torch.export.export(example.model, (), example.kwargs, dynamic_shapes=example.unnamed_dynamic_shapes)
    with path.open("wb") as file:
        for weight in example.model.parameters():
            file.write(weight.detach().contiguous().numpy().data)


EXPORTERS: dict[str, Callable[[zoo.Example, Path], None]] = {OURS: _ours, PEER: _peer, FLOOR: _floor}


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
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_measure_here, who, name, options).result()


def compare_zoo(names: list[str], tiny: bool) -> dict[str, dict[str, Cost]]:
    print("| Model | onnx-ops | torch.onnx.export | Floor | Speed-up | Peak memory added: ours, the peer's |")
    print("| --- | --- | --- | --- | --- | --- |")
    costs = {}
    for name in names:
        costs[name] = {who: measure(who, name, tiny=tiny) for who in EXPORTERS}
        ours, peer, floor = costs[name].values()
        times = " | ".join(f"{cost.seconds:.1f} s" for cost in (ours, peer, floor))
        print(
            f"| {name} | {times} | {peer.seconds / ours.seconds:.1f}x | {ours.megabytes:.0f}, {peer.megabytes:.0f} MB |"
        )
    peer_ratio, floor_ratio = (
        statistics.geometric_mean(row[who].seconds / row[OURS].seconds for row in costs.values())
        for who in (PEER, FLOOR)
    )
    print(
        f"\nGeometric mean: {peer_ratio:.1f} times as fast as the peer, in {1 / floor_ratio:.2f} of the floor's time.\n"
    )
    return costs


def compare_depths() -> None:
    for who in (OURS, PEER):
        few, many = (measure(who, "bert", tiny=True, num_hidden_layers=depth).seconds for depth in DEPTHS)
        print(f"{who}: {few:.1f} s for {DEPTHS[0]} layers, {many:.1f} s for {DEPTHS[1]}: {many / few:.1f} times")


def draw(costs: Mapping[str, Mapping[str, Cost]], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 0.7 * len(costs) + 0.8), layout="constrained")
    axes = figure.subplots()
    for shift, (who, colour) in enumerate({OURS: "#1f6feb", FLOOR: "#c9ced6", PEER: "#e8833a"}.items(), start=-1):
        places, seconds = (
            [row + shift * 0.27 for row in range(len(costs))],
            [row[who].seconds for row in costs.values()],
        )
        axes.bar_label(axes.barh(places, seconds, 0.25, label=who, color=colour), fmt="%.1f", padding=3, fontsize=8)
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
