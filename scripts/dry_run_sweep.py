"""Take PyTorch's operator samples through the dry run, as they are and with each axis emptied.

    python -m scripts.dry_run_sweep [--target cuda|portable] [--dtype float16 ...] [--samples 3] [-k PATTERN]

Prints each operator that is not accepted, and the counts by dtype. The status is 1 if a dtype is under 98%.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import faulthandler
import functools
import logging
import multiprocessing
import os
import re
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir
import torch

import exporter
from exporter.errors import OnnxOpsError
from exporter.graph.guards import GUARD_PREFIX
from scripts import cuda_stand_ins
from scripts.dry_run import A100, DryRun
from tests.conformance import samples

DTYPES = ("float32", "float16", "bfloat16")
# From best to worst. A run is undecided if it fails after the host has read values that a device would have computed.
KINDS = ("accepted", "undecided", "rejected")
Tensors = Sequence[torch.Tensor]


class Verdict(NamedTuple):
    kind: str
    detail: str = ""


_judge: Callable[[str, str, str, int], Verdict | None]  # in the child process


def judge(dry_run: DryRun, name: str, dtype: str, target: str, count: int = 3) -> Verdict | None:
    """The worst among an operator's samples, or None if none is exported."""
    verdicts = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        for number, module, inputs in samples.draw(name, getattr(torch, dtype), count, seed=0):
            for feed in _feeds(module, inputs, path, target):
                kind, detail = _verdict(dry_run, path, feed)
                shapes = [list(tensor.shape) for tensor in feed.values()]
                verdicts.append(Verdict(kind, detail and f"sample {number} at {shapes}: {detail}"))
    return max(verdicts, key=lambda verdict: KINDS.index(verdict.kind), default=None)


def _verdict(dry_run: DryRun, path: Path, feed: dict[str, torch.Tensor]) -> Verdict:
    """A file may turn sizes away by a check of its own, which is no fault of the provider."""
    cuda, cpu = dry_run(path, feed), dry_run(path, feed, device="cpu")
    if GUARD_PREFIX in cuda.fault and not cuda.read_device and cpu.fault:
        return Verdict("accepted")
    if cuda.fault:
        kind = "undecided" if cuda.read_device else "rejected"
        return Verdict(kind, f"on the CPU too: {cuda.fault}" if cpu.fault and cpu.has_started else cuda.fault)
    if not cpu.fault and not cuda.read_device and cuda.shapes != cpu.shapes:
        return Verdict("rejected", f"the results have the shapes {cuda.shapes}, not {cpu.shapes}")
    return Verdict("accepted")


def _feeds(module: torch.nn.Module, inputs: Tensors, path: Path, target: str) -> Iterator[dict[str, torch.Tensor]]:
    """Exports a sample with whichever axes can be dynamic."""
    axes = tuple(dict.fromkeys(range(tensor.ndim), torch.export.Dim.AUTO) for tensor in inputs)
    for dynamic_shapes in (axes, None):
        with contextlib.suppress(OnnxOpsError):
            options = {"dynamic_shapes": dynamic_shapes, "target": target, "verify": False}
            graph = exporter.export(module, samples.copies(inputs), path, **options).model.graph
            break
    else:
        return
    for tensors in (inputs, *_emptied(module, inputs)):
        if _fit(graph.inputs, tensors):
            yield {str(value.name): tensor for value, tensor in zip(graph.inputs, tensors, strict=False)}


def _fit(declared: Sequence[ir.Value], tensors: Tensors) -> bool:
    """Whether the static axes have their sizes, and the axes of one name have one size."""
    sizes: dict[object, int] = {}
    for value, tensor in zip(declared, tensors, strict=False):
        for dim, size in zip(value.shape or (), tensor.shape, strict=False):
            if size != (dim if isinstance(dim, int) else sizes.setdefault(dim.value or object(), size)):
                return False
    return True


def _emptied(module: torch.nn.Module, inputs: Tensors) -> Iterator[Tensors]:
    """For each axis of the first input, those that eager takes of: it alone is empty, or every axis of its size."""
    first, *others = inputs or [torch.zeros(())]
    for axis, size in enumerate(first.shape):
        alike = [one[tuple(slice(0 if length == size else None) for length in one.shape)] for one in inputs]
        for tensors in ([first.narrow(axis, 0, 0), *others], alike) if size > 1 else ():
            if _is_accepted(module, tensors):
                yield samples.copies(tensors)
                break


def _is_accepted(module: torch.nn.Module, inputs: Tensors) -> bool:
    """Asked of a child process, since some of eager's kernels crash on an empty tensor."""
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    try:
        faulthandler.disable()
        module(*inputs)
        os._exit(0)
    finally:
        os._exit(1)


def _isolated(
    dry_run: DryRun, names: Sequence[str], dtype: str, target: str, count: int
) -> Iterator[tuple[str, Verdict]]:
    """Judged in a child process, so that a crash costs one verdict."""
    pool = None
    for name in names:
        pool = pool or ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _start_child, (dry_run,))
        try:
            verdict = pool.submit(_judge_in_child, name, dtype, target, count).result()
        except BrokenExecutor:
            verdict, pool = Verdict("rejected", "the export ended the process"), None
        if verdict is not None:
            yield name, verdict
    if pool is not None:
        pool.shutdown()


def _start_child(dry_run: DryRun) -> None:
    global _judge
    _judge = functools.partial(judge, dry_run)
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)


def _judge_in_child(name: str, dtype: str, target: str, count: int) -> Verdict | None:
    return _judge(name, dtype, target, count)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", default="cuda", choices=["cuda", "portable"])
    parser.add_argument("--dtype", nargs="+", default=DTYPES)
    parser.add_argument("--samples", type=int, default=3, help="for each operator and dtype")
    parser.add_argument("--sm", type=int, default=A100, help="the compute capability to present")
    parser.add_argument("-k", default="", metavar="PATTERN", help="only the operators whose name holds this")
    options = parser.parse_args()
    status = 0
    with tempfile.TemporaryDirectory() as folder:
        environment = cuda_stand_ins.build(Path(folder))
        names = list(filter(re.compile(options.k).search, samples.operators()))
        for dtype in options.dtype:
            counts = collections.Counter[str]()
            for name, verdict in _isolated(
                DryRun(environment, options.sm), names, dtype, options.target, options.samples
            ):
                counts[verdict.kind] += 1
                if verdict.detail:
                    print(f"{verdict.kind} {name} in {dtype}: {verdict.detail}", flush=True)
            share = counts["accepted"] / max(counts["accepted"] + counts["rejected"], 1)
            print(f"{dtype}: {', '.join(f'{counts[kind]} {kind}' for kind in KINDS)}; {share:.1%}", flush=True)
            status |= share < 0.98
    return status


if __name__ == "__main__":
    sys.exit(main())
