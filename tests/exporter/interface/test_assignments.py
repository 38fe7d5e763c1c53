import copy
import json
import types

import pytest
import torch

import exporter
from exporter.interface.metadata import METADATA_KEY
from tests.support import assert_same, ramp


def in_dict(x, state):
    state["total"] = state["total"] * 0.5 + x
    state["last"] = (x, None)
    state.pop("stale", None)
    return state["total"].relu()


def in_list(x, state):
    state.append(state.pop(0) + x)
    return x * 2


def in_object(x, state):
    state.total = state.total + x
    return state.total * state.gain


@pytest.mark.parametrize(
    ("step", "state", "outputs"),
    [
        (in_dict, {"total": ramp(2), "stale": ramp(1)}, ["state_total.updated", "state_last_0.updated"]),
        (in_list, [ramp(2), -ramp(2)], ["state_0.updated", "state_1.updated"]),
        (in_object, types.SimpleNamespace(total=ramp(2), gain=ramp(2)), ["state_total.updated"]),
    ],
)
def test_what_the_model_assigns_comes_out_and_goes_back_in(step, state, outputs):
    ours, theirs = copy.deepcopy(state), copy.deepcopy(state)
    exported = exporter.export(step, kwargs={"x": ramp(2), "state": state})
    assert [value.name for value in exported.model.graph.outputs] == ["output", *outputs]
    assert_same(getattr(state, "__dict__", state), getattr(theirs, "__dict__", theirs))
    assert_same(exported(x=-ramp(2), state=ours), step(-ramp(2), theirs))
    assert_same(getattr(ours, "__dict__", ours), getattr(theirs, "__dict__", theirs))


def test_a_file_that_needs_no_more_stays_in_version_1():
    exported = exporter.export(lambda d: d.x + 1, (types.SimpleNamespace(x=ramp(2)),), verify=False)
    stored = json.loads(exported.model.metadata_props[METADATA_KEY])
    assert stored["format_version"] == 1 and "patch" not in stored


def test_validation_sees_a_wrong_assignment(tmp_path):
    state = types.SimpleNamespace(total=ramp(2), gain=ramp(2))
    exporter.export(in_object, (ramp(2), state), tmp_path / "m.onnx")

    def other(x, state):
        result, state.total = in_object(x, state), x
        return result

    with pytest.raises(exporter.ValidationError, match=r"state_total\.updated"):
        exporter.validate(other, tmp_path / "m.onnx", (ramp(2), state))


def test_an_entry_that_is_both_written_and_replaced_is_refused():
    def step(state):
        state[0] = state[0].add_(1) * 2

    with pytest.raises(exporter.UnsupportedError, match="also puts another tensor in its place"):
        exporter.export(step, ([ramp(2)],))


class Memory:
    def __init__(self, seen=None):
        self.seen = seen


def remember(x, memory):
    memory.seen = x if memory.seen is None else torch.cat([memory.seen, x])
    return memory.seen.sum()


def test_state_that_starts_as_none_and_grows():
    shapes = [None, {"seen": {0: "length"}}]
    exported = exporter.export(
        remember, (ramp(2), Memory()), dynamic_shapes=shapes, more_inputs=[(ramp(2), Memory(ramp(4)))]
    )
    memory = Memory()
    assert [exported(ramp(2) * step, memory).item() for step in (1, 2, 3, 4)] == [3, 9, 18, 30]
    assert memory.seen.shape == (8,)


def test_state_that_starts_empty():
    def step(x, cache):
        cache[:] = [cache[0] + x, cache[1] * 2] if cache else [x, x.sum()]
        return cache[0] * cache[1]

    exported = exporter.export(step, (ramp(2), []), more_inputs=[(ramp(2), [ramp(2), torch.tensor(1.0)])])
    ours, theirs = [], []
    for _ in range(3):
        assert_same(exported(ramp(2), ours), step(ramp(2), theirs))


def test_state_that_is_none_at_first_and_then_both_updated_and_returned():
    def step(x, state):
        state = [x * 0, x] if state is None else state
        state[0] = state[0] + x
        return state[0] * state[1], state

    exported = exporter.export(step, (ramp(2), None), more_inputs=[(ramp(2), [ramp(2), -ramp(2)])])
    ours = theirs = None
    for _ in range(3):
        (actual, ours), (expected, theirs) = exported(ramp(2), ours), step(ramp(2), theirs)
        assert_same((actual, ours), (expected, theirs))
