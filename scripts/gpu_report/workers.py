"""Running cases in child processes, so that a crash, a hang or a poisoned CUDA context costs one case."""

from __future__ import annotations

import collections
import dataclasses
import logging
import multiprocessing
import os
import time
import traceback
import warnings
from collections.abc import Iterable, Iterator
from multiprocessing.connection import Connection, wait

import torch

from scripts.gpu_report.case import Case, Failure, Figures


@dataclasses.dataclass(frozen=True)
class Result:
    status: str  # "ok", "skipped", "failed", "crashed" or "timed out"
    seconds: float
    figures: Figures = dataclasses.field(default_factory=dict)
    detail: str = ""

    @property
    def went_wrong(self) -> bool:
        return self.status not in ("ok", "skipped")


@dataclasses.dataclass(frozen=True)
class Limits:
    processes: int
    seconds: float  # for all cases; one that is cut short by this has no result
    seconds_per_case: float


class _Worker:
    def __init__(self, provider: str) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, provider))
        self.process.start()
        theirs.close()

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.connection.close()


def run_cases(cases: Iterable[Case], provider: str, limits: Limits) -> Iterator[tuple[Case, Result]]:
    """Starts them in order, and gives each result as it comes."""
    deadline = time.monotonic() + limits.seconds
    pending, idle = collections.deque(cases), list[_Worker]()
    busy: dict[_Worker, tuple[Case, float]] = {}
    try:
        while (pending or busy) and time.monotonic() < deadline:
            while pending and _has_room([case for case, _ in busy.values()], pending[0], limits.processes):
                worker, case = idle.pop() if idle else _Worker(provider), pending.popleft()
                worker.connection.send(case)
                busy[worker] = case, time.monotonic()
            answered = wait([worker.connection for worker in busy], timeout=0.2)
            for worker, (case, started) in list(busy.items()):
                seconds = time.monotonic() - started
                if worker.connection in answered:
                    result, is_usable = _answer_of(worker, seconds)
                elif seconds > limits.seconds_per_case:
                    result, is_usable = Result("timed out", seconds), False
                else:
                    continue
                del busy[worker]
                if is_usable and not case.is_timed:
                    idle.append(worker)
                else:
                    worker.stop()
                yield case, result
    finally:
        for worker in (*idle, *busy):
            worker.stop()


def _has_room(running: list[Case], case: Case, processes: int) -> bool:
    return not running or (len(running) < processes and not any(other.is_timed for other in (*running, case)))


def _answer_of(worker: _Worker, seconds: float) -> tuple[Result, bool]:
    try:
        return worker.connection.recv()
    except (EOFError, OSError):
        worker.process.join(5)
        return Result("crashed", seconds, detail=f"exit code {worker.process.exitcode}"), False


def _serve(connection: Connection, provider: str) -> None:
    with open(os.devnull, "w") as nowhere:
        for stream in (1, 2):
            os.dup2(nowhere.fileno(), stream)
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    while True:
        result = _run(connection.recv(), provider)
        connection.send((result, provider == "cpu" or _context_works()))


def _run(case: Case, provider: str) -> Result:
    started = time.monotonic()
    torch.manual_seed(0)
    try:
        figures = case.run(provider)
    except Exception as error:
        detail = str(error) if isinstance(error, Failure) else traceback.format_exc(limit=-6)
        return Result("failed", time.monotonic() - started, detail=detail)
    return Result("skipped" if "skipped" in figures else "ok", time.monotonic() - started, figures)


def _context_works() -> bool:
    try:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # the other workers share the GPU
    except RuntimeError:
        return False
    return True
