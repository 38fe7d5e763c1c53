"""Our file beside `torch.onnx.export`'s, eager and `torch.compile`, taking turns in one process."""

from __future__ import annotations

import functools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

import exporter
from exporter.runtime.session import Session
from models import zoo
from scripts.gpu_report.case import Case, Figures
from scripts.gpu_report.model_cases import example_on

BATCH, LENGTH = 8, 128
WARM_UP, MOST_ROUNDS, SECONDS = 3, 50, 5


def cases() -> Iterator[Case]:
    for name in zoo.ZOO:
        yield Case("latency", name, functools.partial(_latency, name), is_timed=True)


@torch.no_grad()
def _latency(name: str, provider: str) -> Figures:
    torch.set_num_threads(os.cpu_count() or 1)
    dtype = torch.float16 if provider == "cuda" else torch.float32
    example = example_on(provider, name, dtype, batch=BATCH, length=LENGTH)
    model, feeds = example.model, example.kwargs
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = Path(folder, "ours.onnx"), Path(folder, "theirs.onnx")
        options = {"kwargs": feeds, "dynamic_shapes": example.dynamic_shapes}
        exporter.export(model, (), ours, target=provider, verify=False, **options)
        torch.onnx.export(model, (), theirs, verbose=False, **options)
        runs = {
            "onnx-ops": functools.partial(Session(ours, provider).run, feeds),
            "torch.onnx.export": functools.partial(Session(theirs, provider).run, feeds),
            "eager": functools.partial(model, **feeds),
            "torch.compile": functools.partial(torch.compile(model), **feeds),
        }
        return {"dtype": str(dtype), **_median_milliseconds(runs, provider)}


def _median_milliseconds(runs: dict[str, Callable[[], object]], provider: str) -> Figures:
    def timed(run: Callable[[], object]) -> float:
        started = time.perf_counter()
        run()
        if provider == "cuda":
            torch.cuda.synchronize()
        return 1000 * (time.perf_counter() - started)

    for run in [*runs.values()] * WARM_UP:
        timed(run)
    rounds, deadline = [], time.monotonic() + SECONDS
    while len(rounds) < WARM_UP or (len(rounds) < MOST_ROUNDS and time.monotonic() < deadline):
        rounds.append([timed(run) for run in runs.values()])
    return {f"{name} ms": statistics.median(times) for name, times in zip(runs, zip(*rounds, strict=True), strict=True)}
