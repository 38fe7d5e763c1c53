"""Run a file through the CUDA provider's real host code, on stand-ins for NVIDIA's libraries.

    python -m scripts.dry_run MODEL.onnx INPUTS.npz [--sm 80]

Every check of an argument, choice of kernel and launch is ONNX Runtime's own, but nothing is computed: whatever the
device would write reads as zeros. So it shows that a file is accepted, and never its results or its speed.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
from onnx_ir import tensor_adapters

from exporter.runtime.session import cause_of
from scripts import cuda_stand_ins

A100 = 80
_WORKER = Path(__file__).with_name("dry_run_worker.py")
_SAME_WIDTH = {1: torch.uint8, 2: torch.int16}  # for the dtypes that NumPy lacks


@dataclasses.dataclass
class Outcome:
    """Of the last run."""

    has_started: bool = False
    fault: str = ""
    launches: list[str] = dataclasses.field(default_factory=list)
    copies: int = 0
    shapes: list[list[int]] = dataclasses.field(default_factory=list)  # of the outputs
    read_device: bool = False  # the host went on with values that nobody computed, so a fault or a shape means little


class DryRun:
    """Its process lasts until it dies, as starting one costs more than most runs do."""

    def __init__(self, environment: Mapping[str, str], sm: int = A100) -> None:
        self._environment = {**environment, "CUDA_STAND_IN_LOG": "1", "CUDA_STAND_IN_SM": str(sm)}
        self._worker: subprocess.Popen[bytes] | None = None

    def __call__(
        self, path: str | os.PathLike[str], *feeds: Mapping[str, torch.Tensor], device: str = "cuda"
    ) -> Outcome:
        """Runs each feed in one session, up to the first fault. On the device "cpu" the run is a real one."""
        outcome = Outcome()
        arrays = [{name: _bits(tensor) for name, tensor in feed.items()} for feed in feeds]
        for event, detail in self._events(os.fspath(path), device, arrays):
            if event == "fault":
                if (cause := cause_of(detail)) not in outcome.fault:
                    outcome.fault = "; ".join(filter(None, [outcome.fault, cause]))
            elif outcome.fault:
                continue
            elif event == "start":
                outcome = Outcome(has_started=True)
            elif event == "launch":
                outcome.launches.append(detail)
            elif event == "copy":
                outcome.copies += 1
                outcome.read_device |= detail == "to host"
            elif event == "shapes":
                outcome.shapes = json.loads(detail)
        return outcome

    def close(self) -> None:
        if self._worker is not None:
            self._worker.kill()
            self._worker.communicate()
        self._worker = None

    def _events(self, *request: object) -> Iterator[tuple[str, str]]:
        self._worker = worker = self._worker or subprocess.Popen(
            [sys.executable, "-P", _WORKER], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=self._environment
        )
        assert worker.stdin is not None and worker.stdout is not None
        pickle.dump(request, worker.stdin)
        worker.stdin.flush()
        for line in worker.stdout:
            event, _, detail = line.decode(errors="replace").rstrip().partition(" ")
            if event == "done":
                return
            yield event, detail
        yield "fault", f"the process ended with status {worker.wait()}"
        self.close()


@contextlib.contextmanager
def dry_runs(sm: int = A100) -> Iterator[DryRun]:
    with tempfile.TemporaryDirectory() as folder:
        dry_run = DryRun(cuda_stand_ins.build(Path(folder)), sm)
        with contextlib.closing(dry_run):
            yield dry_run


def _bits(tensor: torch.Tensor) -> tuple[np.ndarray, int]:
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    plain = real.detach().resolve_neg().contiguous()
    is_foreign = plain.is_floating_point() and plain.dtype not in (torch.float16, torch.float32, torch.float64)
    bits = plain.view(_SAME_WIDTH[plain.element_size()]) if is_foreign else plain
    return bits.numpy(), int(tensor_adapters.from_torch_dtype(plain.dtype))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("inputs", help="arrays by input name")
    parser.add_argument("--sm", type=int, default=A100, help="the compute capability to present")
    options = parser.parse_args()
    feed = {name: torch.from_numpy(array) for name, array in np.load(options.inputs).items()}
    with dry_runs(options.sm) as dry_run:
        outcome = dry_run(options.model, feed, feed)  # the first run also fills caches
    print(outcome.fault or f"accepted: {len(outcome.launches)} launches, {outcome.copies} copies")
    return int(bool(outcome.fault))


if __name__ == "__main__":
    sys.exit(main())
