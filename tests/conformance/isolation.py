"""Judging in a child process, so that a crash or a hang costs one verdict."""

import concurrent.futures
import faulthandler
import logging
import multiprocessing
import os
import sys
import warnings

import onnxruntime
import torch

from tests.conformance.judging import Outcome, judge
from tests.conformance.samples import operators

SECONDS_PER_OPERATOR = 300


class IsolatedJudge:
    """Its process lasts until it dies, as starting one costs more than most verdicts do."""

    def __init__(self, provider="cpu", **sampling):
        operators()  # loaded before any fork
        can_fork = sys.platform == "linux" and provider == "cpu"  # CUDA does not survive a fork
        self._context = multiprocessing.get_context("fork" if can_fork else "spawn")
        self.provider = provider
        self._options = {"provider": provider, **sampling}
        self._pool = None

    def __call__(self, name, column):
        self._pool = self._pool or concurrent.futures.ProcessPoolExecutor(1, self._context, _silence)
        try:
            return self._pool.submit(_judge_in_time, name, column, self._options).result()
        except concurrent.futures.BrokenExecutor:
            self.close()
            return Outcome("unrunnable", f"the process died, or took over {SECONDS_PER_OPERATOR} s")

    def close(self):
        if self._pool is not None:
            self._pool.shutdown()
        self._pool = None


def _silence():
    sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    onnxruntime.set_default_logger_severity(4)
    torch.set_num_threads(1)


def _judge_in_time(name, column, options):
    torch.backends.mkldnn.enabled = "float16" not in column  # or eager's rounding depends on the processor
    faulthandler.dump_traceback_later(SECONDS_PER_OPERATOR, exit=True)
    try:
        return judge(name, column, **options)
    finally:
        faulthandler.cancel_dump_traceback_later()
