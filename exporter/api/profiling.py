"""`exporter.profile`."""

from __future__ import annotations

import contextlib
import math
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch

from exporter.errors import InvalidInputError
from exporter.files.reading import read_model
from exporter.isolation.interrupts import termination_unwinds
from exporter.isolation.turns import ONE_AT_A_TIME
from exporter.profiling.eager import Model, eager_call
from exporter.profiling.overhead import profiler_overhead
from exporter.profiling.results import Latency
from exporter.profiling.sessions import MeasuredFile
from exporter.profiling.timing import MOST_RUNS, ROUNDS, turn
from exporter.reports.profile_report import ProfileReport
from exporter.runtime.providers import choose_provider
from exporter.validation.made_inputs import InputMaker, check_size_names

File = str | os.PathLike[str]


def profile(
    files: File | Sequence[File],
    inputs: Mapping[str, torch.Tensor] | None = None,
    *,
    sizes: Mapping[str, int] | None = None,
    against: Model | None = None,
    threads: int | None = None,
    provider: str = "auto",
    seconds: float = 2.0,
) -> ProfileReport:
    """Measure ONNX files, whoever exported them: latency, peak memory, and cost by module, source line and operator.

    Args:
        files: One path, or several to run in turns on the same inputs.
        inputs: Tensors by input name. Those that are left out are made.
        sizes: For the made inputs, by the name of a dynamic axis.
        against: A PyTorch model to time on the same inputs. It is left as it was.
        threads: For ONNX Runtime and PyTorch; by default `torch.get_num_threads()`.
        provider: "cpu", "cuda", "cuda:N", or "auto" for CUDA where it works.
        seconds: About how long to time each file's latency. A slow file takes longer.
    """
    paths = list(files) if isinstance(files, Sequence) and not isinstance(files, str) else [files]
    _check(paths, inputs, against, threads, seconds)
    makers = [InputMaker(read_model(path)) for path in paths]
    check_size_names(sizes := sizes or {}, makers)
    given, provider = makers[0].checked(inputs or {}), choose_provider(provider)
    with ONE_AT_A_TIME, termination_unwinds(), _threads(threads), contextlib.ExitStack() as stack:
        measured: list[MeasuredFile] = []
        for path, maker in zip(paths, makers, strict=True):
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="onnx-ops-", ignore_cleanup_errors=True))
            feeds = maker.shared(measured[0].feeds) if measured else given
            measured.append(MeasuredFile(path, provider, maker.attempts(feeds, sizes), Path(folder)))
        eager, eager_timings = None, []
        if against is not None:
            eager = stack.enter_context(eager_call(against, makers[0].interface, measured[0].feeds))
        for number in range(1 + ROUNDS):
            for file in measured:
                file.take_turn(seconds / ROUNDS, warms_up=not number)
            timings = turn(eager, seconds / ROUNDS, MOST_RUNS) if eager else []
            eager_timings += timings if number else []
        latency = Latency.of(eager_timings) if eager else None
        overhead = profiler_overhead()
        return ProfileReport([file.result(overhead) for file in measured], latency, torch.get_num_threads())


def _check(paths: Sequence[object], inputs: object, against: object, threads: object, seconds: object) -> None:
    if not paths:
        raise InvalidInputError("there is no file to profile")
    if not isinstance(inputs, Mapping | None):
        raise InvalidInputError(f"inputs must be a dict of tensors by input name, not a {type(inputs).__name__}")
    if against is not None and not callable(against):
        raise InvalidInputError(f"against must be a module or a function, not a {type(against).__name__}")
    if threads is not None and not (isinstance(threads, int) and 0 < threads <= 1024):
        raise InvalidInputError(f"threads must be a whole number from 1 to 1024, not {threads!r}")
    if not (isinstance(seconds, int | float) and 0 <= seconds < math.inf):
        raise InvalidInputError(f"seconds must be a finite number that is not negative, not {seconds!r}")


@contextlib.contextmanager
def _threads(count: int | None) -> Iterator[None]:
    """Our sessions take their count from PyTorch."""
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(count or before)
        yield
    finally:
        torch.set_num_threads(before)
