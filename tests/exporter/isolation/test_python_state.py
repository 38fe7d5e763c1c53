import collections
import itertools
import sys
import threading
import types

import numpy as np
import torch
from torch import nn

from exporter.isolation.python_state import PythonState

SETTINGS = {"scale": 1}


class Slotted:
    __slots__ = ("count",)


class Restless(nn.Module):
    calls = 0

    def __init__(self):
        super().__init__()
        self.norm, self.recent = nn.BatchNorm1d(2), collections.deque([1], maxlen=1)
        self.slotted, self.array, self.ticks, self.items = Slotted(), np.zeros(1), itertools.count(), iter([1, 2])
        self.vocabulary = {"word": [1]}

    def forward(self):
        Restless.calls += 1
        SETTINGS["scale"] = 2
        self.norm.running_mean = torch.ones(2)
        self.slotted.count = next(self.ticks) + next(self.items)
        self.array += 1
        self.recent.append(2)


def test_changes_are_named_and_undone():
    model = Restless()
    mean = model.norm.running_mean
    with PythonState(model).restored() as state:
        model()
        names = {state.name_of(change.holder, change.key) for change in state.entries()}
    assert names == {"Restless.calls", "SETTINGS.scale", "norm.running_mean", "slotted.count", "recent"}
    assert model.norm.running_mean is mean
    assert (Restless.calls, SETTINGS, list(model.recent), hasattr(model.slotted, "count")) == (
        0,
        {"scale": 1},
        [1],
        False,
    )
    assert (model.array[0], next(model.ticks), next(model.items)) == (0, 0, 1)


def test_what_no_code_names_is_not_saved():
    model, outer = Restless(), sys.getprofile()
    vocabulary = [model.vocabulary]
    with PythonState(model).restored() as state:
        model()
    assert vocabulary[0] not in state and model.recent in state
    assert sys.getprofile() is outer


def test_what_another_thread_writes_stays_written():
    shared = types.SimpleNamespace(ours=0, theirs=0, jobs=[])

    def serve():
        shared.theirs += 1
        shared.jobs.append(1)

    def call():
        shared.ours = shared.theirs + len(shared.jobs) + 1
        (thread := threading.Thread(target=serve)).start()
        thread.join()

    with PythonState(call).restored():
        call()
    assert vars(shared) == {"ours": 0, "theirs": 1, "jobs": [1]}
