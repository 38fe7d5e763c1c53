"""Random programs on inputs that take other paths than the example. A run may be turned away, but never be wrong."""

import copy
import re

import pytest
import torch

import exporter
from exporter.capture.conditions import ARITHMETIC_GUARD
from exporter.graph.origin import Origin
from tests import random_control_flow
from tests.support import assert_same, requirements


def is_own_raise(origin):
    """Python raises too, on a divisor of 0 or an int made of NaN."""
    return origin.op == ARITHMETIC_GUARD or re.search(r"\b(assert|raise)\b", origin.source)


def guards_beyond_its_raises(seed, folder):
    """The file must raise where eager does, and else give eager's results."""
    model = random_control_flow.load(seed, folder)
    example, *others = random_control_flow.inputs(seed)
    exported = exporter.export(model, example, dynamic_shapes=[{0: "rows"}, None, {0: "others"}], verify=False)
    guards = (node for node in exported.model.graph.all_nodes() if node.name.startswith("requires "))
    names = [node.name for node in guards if not is_own_raise(Origin.of(node))]
    may_turn_away = not set(names).isdisjoint(requirements(exported))
    for inputs in (example, *others):
        ours, theirs, eager = map(copy.deepcopy, (inputs, inputs, model))
        exported.reset()
        for _ in range(3):  # each call reads the state that the last has left
            try:
                with torch.no_grad():
                    expected = eager(*theirs)
            except (AssertionError, RuntimeError):
                with pytest.raises(exporter.InvalidInputError):
                    exported(*ours)
                break
            try:
                assert_same((exported(*ours), ours), (expected, theirs), tolerance=0)
            except exporter.InvalidInputError:
                assert may_turn_away
                break
    return names


@pytest.mark.parametrize("seeds", [range(10), pytest.param(range(5000), marks=pytest.mark.sweep)], ids=len)
def test_none_is_wrong_and_nearly_all_need_no_guard(seeds, tmp_path):
    free = [not guards_beyond_its_raises(seed, tmp_path) for seed in seeds]
    assert sum(free) >= 0.95 * len(free)
