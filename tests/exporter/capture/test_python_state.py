"""Python state that one call leaves for the next is state of the file, has no effect, or is refused."""

import collections
import copy
import itertools
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn

import exporter
from tests.support import assert_same, ramp

CALLS = [ramp(count, 3) * scale for count, scale in ((4, 1), (2, -1), (7, 2), (1, 3), (4, 1))]


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.n = 0

    def forward(self, x):
        self.n += 1
        return x * self.n


class Average(nn.Module):
    def __init__(self):
        super().__init__()
        self.e = None

    def forward(self, x):
        m = x.mean(0)
        self.e = m if self.e is None else 0.9 * self.e + 0.1 * m
        return x - self.e


class Window(nn.Module):
    def __init__(self):
        super().__init__()
        self.h = collections.deque(maxlen=3)

    def forward(self, x):
        self.h.append(x.mean(0))
        return torch.stack(list(self.h)).mean(0)


class Longest(nn.Module):
    def __init__(self):
        super().__init__()
        self.m = 0

    def forward(self, x):
        self.m = max(self.m, len(x))
        return x / self.m


class FirstBatch(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = True
        self.register_buffer("b", torch.zeros(3))

    def forward(self, x):
        if self.first:
            self.b.copy_(x.mean(0))
            self.first = False
        return x - self.b


class StartsAsAnother(nn.Module):
    def __init__(self):
        super().__init__()
        self.h0 = torch.zeros(3)
        self.h = self.h0

    def forward(self, x):
        self.h = self.h + x[0]
        return self.h + self.h0


class Modes(nn.Module):
    def __init__(self):
        super().__init__()
        self.mode = "a"

    def forward(self, x):
        self.mode = {"a": "b", "b": "c", "c": "a"}[self.mode]
        return x * (2 if self.mode == "a" else 1)


class Log(nn.Module):
    def __init__(self):
        super().__init__()
        self.h = []

    def forward(self, x):
        self.h.append(x.sum().item())
        return x * 2


class CacheBySize(nn.Module):
    def __init__(self):
        super().__init__()
        self.c = {}

    def forward(self, x):
        n = len(x)
        if n not in self.c:
            self.c[n] = torch.arange(n)[:, None]
        return x + self.c[n]


class LazyTable(nn.Module):
    def __init__(self):
        super().__init__()
        self.t = None

    def forward(self, x):
        if self.t is None:
            self.t = torch.linspace(0, 1, 3)
        return x * self.t


class CountsForNothing(nn.Module):
    def __init__(self):
        super().__init__()
        self.n = 0
        self.last = None

    def forward(self, x):
        self.n += 1
        self.last = x
        return self.last * 2


class GrowingHistory(nn.Module):
    def __init__(self):
        super().__init__()
        self.h = []

    def forward(self, x):
        self.h.append(x.mean(0))
        return torch.stack(self.h).mean(0)


class WholeInput(nn.Module):
    def __init__(self):
        super().__init__()
        self.p = None

    def forward(self, x):
        y = x if self.p is None else x + self.p.sum()
        self.p = x
        return y


class Cycles(nn.Module):
    def __init__(self):
        super().__init__()
        self.it = itertools.cycle([1, 1, 1, 2])

    def forward(self, x):
        return x * next(self.it)


class Array(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = np.zeros(1)

    def forward(self, x):
        self.a += 1
        return x * (2 if self.a[0] > 3 else 1)


class TableOfTheFirstSize(nn.Module):
    def __init__(self):
        super().__init__()
        self.t = None

    def forward(self, x):
        if self.t is None:
            self.t = torch.arange(len(x)).float()
        return x * self.t.sum()


def export_and_call(model):
    eager = copy.deepcopy(model.eval())
    exported = exporter.export(model, (CALLS[0],), dynamic_shapes=[{0: "n"}], verify=False)
    for x in CALLS:
        expected = eager(x)
        assert_same((exported(x), model(x)), (expected, expected))
    return exported


@pytest.mark.parametrize("kind", [Counter, Average, Window, Longest, FirstBatch, StartsAsAnother, Modes])
def test_it_becomes_state(kind):
    assert len(export_and_call(kind()).model.graph.inputs) > 1


@pytest.mark.parametrize("kind", [Log, CacheBySize, LazyTable, CountsForNothing])
def test_what_no_result_depends_on_is_left_out(kind):
    assert len(export_and_call(kind()).model.graph.inputs) == 1


@pytest.mark.parametrize("kind", [GrowingHistory, WholeInput, Cycles, Array, TableOfTheFirstSize])
def test_the_rest_is_refused_with_its_line(kind):
    with pytest.raises(exporter.CaptureError, match=r"(?s)test_python_state.py:\d+: .*self\..*in a buffer"):
        export_and_call(kind())


def test_a_cache_that_grows_on_both_paths_of_a_call_is_no_state():
    def offset(x):
        return None if x.sum() < 0 else x.mean()

    class Table(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.arange(3.0)

        def forward(self, x):
            shift = offset(x)
            if len(x) > len(self.table):
                self.table = torch.arange(len(x)).float()
            return (x if shift is None else x + shift) * self.table[: len(x), None]

    assert len(export_and_call(Table()).model.graph.inputs) == 1


def test_a_log_that_another_thread_also_appends_to_keeps_that_threads_entries():
    held, written = types.SimpleNamespace(log=["first"]), []
    turns, done, stop = threading.Semaphore(0), threading.Semaphore(0), threading.Event()

    def other(entries=held.log):
        while turns.acquire() and not stop.is_set():
            written.append(object())
            entries.append(written[-1])
            done.release()

    def model(x):
        held.log.append("before")
        turns.release()
        done.acquire()
        if x.sum() > 0:
            held.log.append(x + 1)
        return x

    (thread := threading.Thread(target=other)).start()
    try:
        exporter.export(model, ramp(3))
    finally:
        stop.set()
        turns.release()
        thread.join()
    assert written
    assert held.log == ["first", *written]
