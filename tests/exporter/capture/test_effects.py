"""What cannot be undone does not happen on a side that eager does not take."""

import concurrent.futures
import decimal
import functools
import logging
import os
import queue
import threading
import types

import numpy as np
import pytest
import torch

import exporter
from tests.support import assert_exports, ramp, requirements

EFFECTS = {
    "event": lambda held: held.event.set(),
    "future": lambda held: held.future.set_result(1),
    "queue": lambda held: held.queue.put(1),
    "lock": lambda held: held.lock.acquire(),
    "level": lambda held: held.logger.setLevel(logging.DEBUG),
    "write": lambda held: held.file.write_text("dump"),
    "torch.save": lambda held: torch.save(torch.ones(1), held.file),
    "np.save": lambda held: np.save(held.file, np.ones(1)),
    "remove": lambda held: os.remove(held.file),
    "precision": lambda held: setattr(decimal.getcontext(), "prec", 2),
    "cache": lambda held: held.cached.cache_clear(),
    "breakpoint": lambda held: breakpoint(),
}


@pytest.mark.parametrize("effect", EFFECTS.values(), ids=EFFECTS)
def test_it_becomes_a_guard(effect, tmp_path, monkeypatch):
    held = types.SimpleNamespace(event=threading.Event(), future=concurrent.futures.Future(), lock=threading.Lock())
    held.queue, held.logger, held.file = queue.SimpleQueue(), logging.Logger("model"), tmp_path / "kept.npy"
    held.file.write_text("kept")
    held.cached, precision = functools.cache(abs), decimal.getcontext().prec
    held.cached(1)
    monkeypatch.setattr("sys.breakpointhook", held.event.set)

    def model(x):
        if x.max() > 100:
            effect(held)
        return x + 1

    exported = exporter.export(model, ramp(3))
    assert not (held.event.is_set() or held.future.done() or held.queue.qsize() or held.lock.locked())
    assert (held.logger.level, held.file.read_text()) == (logging.NOTSET, "kept")
    assert (held.cached.cache_info().currsize, decimal.getcontext().prec) == (1, precision)
    with pytest.raises(exporter.InvalidInputError):
        exported(ramp(3) * 100)


def test_a_side_may_log_and_hold_a_lock():
    lock, logger = threading.Lock(), logging.Logger("model")

    def model(x):
        if x.max() > 100:
            with lock:
                logger.info("large")
                x = x / 2
        return x

    assert not requirements(assert_exports(model, ramp(3), more=[(ramp(3) * 100,)]))
