import collections

import torch
from torch import nn

from exporter.isolation.snapshot import Snapshot


def test_assignments_are_named_and_undone():
    model = nn.Sequential(nn.BatchNorm1d(2))
    norm, mean = model[0], model[0].running_mean
    norm.history, norm.recent = {"keys": [1]}, collections.deque([1], maxlen=1)
    with Snapshot(model) as snapshot:
        assert not snapshot.changed()
        norm.running_mean = torch.ones(2)
        norm.calls = 1
        norm.history["keys"].append(2)
        norm.recent.append(2)
        found = {one.name: one.before for one in snapshot.assignments()}
    assert found == {"0.running_mean": mean, "0.calls": None, "0.history.keys.1": None, "0.recent.0": 1}
    assert norm.running_mean is mean
    assert (hasattr(norm, "calls"), norm.history, list(norm.recent)) == (False, {"keys": [1]}, [1])
