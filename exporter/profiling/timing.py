"""Timing several things in turns, so that a busy moment or a warm cache favours none."""

from __future__ import annotations

import time
from collections.abc import Callable

ROUNDS = 7
MOST_RUNS = 10_000  # in a turn


def turn(run: Callable[[], object], seconds: float, most: int) -> list[float]:
    """The durations of runs for about this long. The first only warms the caches, unless it takes the whole turn."""
    timings: list[float] = []
    end = time.perf_counter() + seconds
    while not timings or (time.perf_counter() < end and len(timings) <= most):
        started = time.perf_counter()
        run()
        timings.append(time.perf_counter() - started)
    return timings[1:] or timings
