"""Run time of single operators: our files beside torch.onnx.export's and eager, on ONNX Runtime's CPU provider.

    python -m models.benchmark_operators [-k REGEX] [--rounds N] [--cache FOLDER]

A time is the median CPU time of one thread, over rounds in which the files take turns. Every file's outputs are first
compared with eager's, and an operator counts if the peer's are right. The peer's files are kept, as it exports slowly.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import hashlib
import io
import logging
import re
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnxruntime as ort
import torch
from torch.utils import _pytree as pytree
from torchvision.transforms import v2

import exporter
from exporter.text import print_table
from models import operator_cases
from models.benchmark_graphs import PEER, TARGETS, WARM_UP, start

EAGER = "eager"
LIMIT = 1.5  # times the peer's time
IMAGES = [(3, 480, 640), (3, 1080, 1920), (8, 3, 375, 500)]

Run = Callable[[], object]


class Call(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.function(*tensors)


def checked_run(path: Path, model: Call, inputs: Sequence[torch.Tensor]) -> Run:
    """Raises unless the file gives eager's results."""
    session, expected = start(path, threads=1), pytree.tree_leaves(model(*inputs))
    feeds = {given.name: tensor.numpy() for given, tensor in zip(session.get_inputs(), inputs, strict=True)}
    for actual, wanted in zip(session.run(None, feeds), expected, strict=True):
        limit = 1e-3 if wanted.is_floating_point() else 0
        torch.testing.assert_close(torch.as_tensor(actual), wanted, rtol=limit, atol=limit)
    return functools.partial(session.run, None, feeds)


def our_runs(model: Call, inputs: tuple[torch.Tensor, ...], **options: Any) -> dict[str, Run]:
    runs: dict[str, Run] = {EAGER: functools.partial(model, *inputs)}
    with tempfile.TemporaryDirectory() as folder:
        for target in TARGETS:
            path = Path(folder, f"{target}.onnx")
            exporter.export(model, inputs, path, target=target, verify=False, **options)
            runs[target] = checked_run(path, model, inputs)
    return runs


def peer_run(model: Call, inputs: tuple[torch.Tensor, ...], cache: Path) -> dict[str, Run]:
    """Empty if the peer fails, or is wrong."""
    try:
        program = torch.export.export(model, inputs)
        nodes = [(node.target, node.args, node.kwargs) for node in program.graph.nodes]
        key = repr((torch.__version__, nodes, [(tensor.shape, tensor.dtype) for tensor in inputs]))
        path = cache / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.onnx"
        if not path.exists():
            with contextlib.redirect_stdout(io.StringIO()):
                torch.onnx.export(program, inputs, path, external_data=False, verbose=False)
        return {PEER: checked_run(path, model, inputs)}
    except Exception:  # any failure of the peer counts
        return {}


def median_milliseconds(runs: Mapping[str, Run], rounds: int) -> dict[str, float]:
    """Each timed run follows an untimed one of its own, so that all find their memory equally warm."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(WARM_UP + rounds):
        for name, run in runs.items():
            run()
            started = time.thread_time()
            run()
            times[name].append(time.thread_time() - started)
    return {name: statistics.median(seconds[WARM_UP:]) * 1e3 for name, seconds in times.items()}


def cells(times: Mapping[str, float], reference: str) -> list[str]:
    if reference not in times:
        return [f"{times[target]:.3f}" for target in TARGETS]
    return [f"{times[target]:.3f} ({times[target] / times[reference]:.2f}x)" for target in TARGETS]


def sweep_operators(options: argparse.Namespace) -> None:
    rows, counted = [], {}
    for name, (function, *operands) in operator_cases.CASES.items():
        if re.search(options.k, name):
            torch.manual_seed(0)
            model, inputs = Call(function), tuple(operand.drawn() for operand in operands)
            times = median_milliseconds(
                our_runs(model, inputs) | peer_run(model, inputs, options.cache), options.rounds
            )
            if PEER in times:
                counted[name] = times
            rows.append(
                [name, f"{times[EAGER]:.3f}", f"{times[PEER]:.3f}" if PEER in times else "fails", *cells(times, PEER)]
            )
    print_table(["operator", f"{EAGER}, ms", PEER, *TARGETS], rows)
    for target in TARGETS if counted else ():
        ratios = {name: times[target] / times[PEER] for name, times in counted.items()}
        slow = [f"{name} {ratio:.1f}x" for name, ratio in ratios.items() if ratio > LIMIT]
        within, mean = len(ratios) - len(slow), statistics.geometric_mean(ratios.values())
        print(f"{target}: {within} of {len(ratios)} ({within / len(ratios):.1%}) within {LIMIT}x of the peer's time;")
        print(f"  geometric mean {mean:.2f}x; beyond: {', '.join(slow) or 'none'}")


def sweep_preprocessing(rounds: int) -> None:
    model, rows = Call(v2.Compose([v2.Resize(256), v2.CenterCrop(224)])), []
    for shape in IMAGES:
        for kind, shapes in {
            "static": None,
            "dynamic": ([{len(shape) - 2: "height", len(shape) - 1: "width"}],),
        }.items():
            inputs = (torch.randint(256, shape, dtype=torch.uint8),)
            times = median_milliseconds(our_runs(model, inputs, dynamic_shapes=shapes), rounds)
            rows.append([f"uint8{list(shape)}", kind, f"{times[EAGER]:.3f}", *cells(times, EAGER)])
    print_table(["Resize and CenterCrop", "sizes", f"{EAGER}, ms", *TARGETS], rows)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-k", default="", metavar="REGEX", help="only the operators that match, or `preprocessing`")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache" / "onnx-ops" / "peer-operators")
    options = parser.parse_args(argv)
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    options.cache.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    print(f"torch {torch.__version__}, ONNX Runtime {ort.__version__}")
    sweep_operators(options)
    if re.search(options.k, "preprocessing"):
        sweep_preprocessing(options.rounds)


if __name__ == "__main__":
    main()
