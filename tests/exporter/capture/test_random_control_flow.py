"""Random programs on inputs that take other paths than the example. A run may be turned away, but never be wrong."""

import contextlib
import copy

import pytest
import torch

import exporter
from tests import random_control_flow
from tests.support import assert_same, requirements


def needs_no_condition(seed, folder):
    model = random_control_flow.load(seed, folder)
    example, *others = random_control_flow.inputs(seed)
    exported = exporter.export(model, example, dynamic_shapes=[{0: "rows"}, None], verify=False)
    is_free = not requirements(exported)
    for inputs in (example, *others):
        ours, theirs, eager = map(copy.deepcopy, (inputs, inputs, model))
        exported.reset()
        with torch.no_grad(), contextlib.nullcontext() if is_free else contextlib.suppress(exporter.InvalidInputError):
            for _ in range(2):  # the second call reads the state that the first has left
                assert_same((exported(*ours), ours), (eager(*theirs), theirs), tolerance=0)
    return is_free


@pytest.mark.parametrize("seeds", [range(30), pytest.param(range(2000), marks=pytest.mark.sweep)], ids=len)
def test_none_is_wrong_and_nearly_all_need_no_condition(seeds, tmp_path):
    free = [needs_no_condition(seed, tmp_path) for seed in seeds]
    assert sum(free) >= 0.95 * len(free)
