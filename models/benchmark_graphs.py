"""Run time and node count of our files beside torch.onnx.export's, on the zoo and ONNX Runtime's CPU provider.

    python -m models.benchmark_graphs [MODEL ...] [--threads N] [--rounds N] [--tiny]

The files of a model take turns, so that a change in the machine's load meets them all. A time is the median of the
rounds, on one image or on one row of 512 tokens. Every file's outputs are first compared with eager's.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import onnxruntime as ort
import torch
from torch.utils import _pytree as pytree

import exporter
from exporter.files.reading import read_model
from exporter.text import print_table
from models import zoo

PEER = "torch.onnx"
TARGETS = ("portable", "cpu")
WARM_UP = 2


def export_all(example: zoo.Example, folder: Path) -> dict[str, Path]:
    paths = {name: folder / f"{name}.onnx" for name in (PEER, *TARGETS)}
    model, kwargs, shapes = example.model, example.kwargs, example.dynamic_shapes
    torch.onnx.export(model, (), paths[PEER], kwargs=kwargs, dynamic_shapes=shapes, verbose=False)
    for target in TARGETS:
        exporter.export(model, (), paths[target], kwargs=kwargs, dynamic_shapes=shapes, verify=False, target=target)
    return paths


def start(path: Path, threads: int) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or an idle session slows the next one
    return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def median_seconds(example: zoo.Example, paths: dict[str, Path], options: argparse.Namespace) -> dict[str, float]:
    inputs = zoo.inputs_for(example.model, 1, options.length)
    feeds = {name: tensor.numpy() for name, tensor in inputs.items()}
    with torch.no_grad():
        expected = pytree.tree_leaves(example.model(**inputs))
    sessions = {name: start(path, options.threads) for name, path in paths.items()}
    for session in sessions.values():
        torch.testing.assert_close(
            list(map(torch.from_numpy, session.run(None, feeds))), expected, rtol=1e-3, atol=1e-3
        )
    clock = time.thread_time if options.threads == 1 else time.perf_counter
    times: dict[str, list[float]] = {name: [] for name in sessions}
    for _ in range(WARM_UP + options.rounds):
        for name, session in sessions.items():
            started = clock()
            session.run(None, feeds)
            times[name].append(clock() - started)
    return {name: statistics.median(seconds[WARM_UP:]) for name, seconds in times.items()}


def measure(name: str, options: argparse.Namespace) -> list[list[str]]:
    example = zoo.load(name, tiny=options.tiny)
    with tempfile.TemporaryDirectory() as folder:
        paths = export_all(example, Path(folder))
        nodes = {file: sum(1 for _ in read_model(path).graph.all_nodes()) for file, path in paths.items()}
        seconds = median_seconds(example, paths, options)
    share = {file: f"{nodes[file] / nodes[PEER]:.0%}" for file in paths}
    speed = {file: f"{seconds[PEER] / seconds[file]:.2f}x" for file in paths}
    return [[name, file, str(nodes[file]), share[file], f"{seconds[file] * 1e3:.2f}", speed[file]] for file in paths]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"some of {', '.join(zoo.ZOO)}; by default all")
    parser.add_argument("--threads", type=int, default=1, help="with 1, the default, times are that thread's CPU time")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--length", type=int, default=512, help="tokens in the row of text")
    parser.add_argument("--tiny", action="store_true", help="use the tiny configurations, which need no download")
    options = parser.parse_args(argv)
    if unknown := sorted(set(options.models) - set(zoo.ZOO)):
        parser.error(f"the zoo has no {', '.join(unknown)}")
    if min(options.threads, options.rounds, options.length) < 1:
        parser.error("--threads, --rounds and --length must be at least 1")
    rows = [row for name in options.models or zoo.ZOO for row in measure(name, options)]
    print(f"torch {torch.__version__}, ONNX Runtime {ort.__version__}, threads: {options.threads}")
    print_table(["model", "file", "nodes", "of the peer's", "ms", "speed-up"], rows)


if __name__ == "__main__":
    main()
