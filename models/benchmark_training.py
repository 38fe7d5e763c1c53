"""A fine-tuning step of BERT as one graph, beside eager PyTorch on the CPU: losses, time and peak memory.

    python -m models.benchmark_training [--model NAME] [--target TARGET] [--steps N] [--threads N] [--dropout]

Each side has a process of its own. They take turns, so that a change in the machine's load meets both.
A time is the mean of the steps after the first two.
"""

from __future__ import annotations

import argparse
import concurrent.futures
import contextlib
import functools
import multiprocessing
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

import exporter
from exporter.text import print_table

SENTENCES = ["I love this film, and would see it again.", "Dull."]
WARM_UP = 2


class Step(torch.nn.Module):
    def __init__(self, name: str, dropout: bool) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.model = transformers.AutoModelForSequenceClassification.from_pretrained(name).train(dropout)
        matrices, others = ([one for one in self.parameters() if (one.ndim > 1) is flag] for flag in (True, False))
        groups = [{"params": matrices, "weight_decay": 0.01}, {"params": others, "weight_decay": 0.0}]
        self.optimizer = torch.optim.AdamW(groups, lr=1e-5)

    def forward(self, ids: torch.Tensor, mask: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        loss = self.model(ids, attention_mask=mask, labels=labels).loss
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.detach()


@functools.cache
def batch_for(name: str) -> tuple[torch.Tensor, ...]:
    tokens = transformers.AutoTokenizer.from_pretrained(name)(SENTENCES, padding=True, return_tensors="pt")
    return tokens["input_ids"], tokens["attention_mask"], torch.tensor([1, 0])


def export(name: str, dropout: bool, path: Path, target: str) -> None:
    shapes = [{0: "batch", 1: "length"}, {0: "batch", 1: "length"}, {0: "batch"}]
    exporter.export(Step(name, dropout), batch_for(name), path, dynamic_shapes=shapes, target=target, verify=False)


@functools.cache
def step_of(name: str, dropout: bool, path: Path | None) -> Callable[..., torch.Tensor]:
    return Step(name, dropout) if path is None else exporter.load(path, "cpu")


def take_step(name: str, dropout: bool, path: Path | None, threads: int) -> tuple[float, ...]:
    """The loss, the seconds by the clock and on the CPU, and this process's peak of memory in GiB."""
    torch.set_num_threads(threads)
    step, batch = step_of(name, dropout, path), batch_for(name)
    started, used = time.perf_counter(), time.process_time()
    loss = float(step(*batch))
    seconds = time.perf_counter() - started, time.process_time() - used
    return loss, *seconds, int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="google-bert/bert-base-uncased")
    parser.add_argument("--target", default="portable")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--dropout", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        paths = {"eager": None, "onnx-ops": Path(folder, "step.onnx")}
        context = multiprocessing.get_context("spawn")
        workers = {side: stack.enter_context(concurrent.futures.ProcessPoolExecutor(1, context)) for side in paths}
        starting = [worker.submit(torch.get_num_threads) for worker in workers.values()]
        export(options.model, options.dropout, Path(folder, "step.onnx"), options.target)
        concurrent.futures.wait(starting)
        results: dict[str, list[tuple[float, ...]]] = {side: [] for side in paths}
        for _ in range(options.steps):
            for side, path in paths.items():
                task = workers[side].submit(take_step, options.model, options.dropout, path, options.threads)
                results[side].append(task.result())
    rows = []
    for side, steps in results.items():
        losses, *times, peaks = zip(*steps, strict=True)
        means = [f"{statistics.mean(seconds[WARM_UP:]):.3f}" for seconds in times]
        rows.append([side, *means, f"{max(peaks):.1f}", " ".join(f"{loss:.5f}" for loss in losses)])
    print_table(["", "seconds a step", "CPU seconds", "peak GiB", "losses"], rows)


if __name__ == "__main__":
    main()
