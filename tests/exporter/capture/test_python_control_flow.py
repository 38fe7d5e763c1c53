"""Python's own branches and loops, on inputs that take other paths than the example."""

import functools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import exporter
from exporter.graph.origin import Origin
from tests.support import assert_exports, assert_same, op_counts, ramp, requirements

SIZES = [(ramp(size, 2) - 6,) for size in (1, 2, 5, 9)]


def convert(program, more=SIZES, **options):
    exported = assert_exports(program, ramp(3, 2), dynamic=[{0: "n"}], more=more, **options)
    assert requirements(exported) == []
    return exported


def if_elif_else(x):
    if x.sum() > 20:
        y = x * 2
    elif len(x) == 1:
        y = x[:, :1].expand(-1, 2)
    else:
        y = x[1:]
    return y


def early_return(x):
    if 1 < len(x) <= 3:
        return x.sum(0), 1
    if not (x > 0).all() and x.max() > 0:
        return x.mean(0), 2
    return x[0], len(x)


def break_and_continue(x):
    total, count = x[0] * 0, 0
    for index, row in enumerate(x):
        if row[0] < -2:
            continue
        if index > 5:
            break
        total += row
        count += 1
    else:
        count = -count
    return total, count


def return_from_a_loop(x):
    for row in reversed(range(len(x))):
        if x[row, 0] < 0:
            return x[row]
    return x[0] * 0


def halving(x):
    steps = 0
    while x.abs().max() > 1:
        x, steps = x / 2, steps + 1
    return x, steps


def lists(x):
    forward = [row.cumsum(0) for row in x]
    backward = [forward[-1]]
    for row in reversed(forward):
        backward.append(backward[-1] + row)
    return torch.stack(forward, 1), torch.cat(backward[::-1]), len(backward)


def pieces_of_other_sizes(x):
    spans = [slice(start, start + 2) for start in range(0, len(x), 2)]
    return torch.cat([x[span].softmax(0) for span in spans]), torch.cat([part.flip(0) for part in x.split(4)])


def growing(x):
    seen = x[:1]
    for row in x.unbind(0):
        seen = torch.cat([seen, seen.sum(0, keepdim=True) * 0.5 + row])
    return seen


def shapes_compared(x):
    return x * 2 if x.shape == (5, 2) or len(x) in (1, 9) else x + 0


def numbers(x):
    scale = 1.0 / math.sqrt(len(x)) if len(x) > 1 else 3
    return x * scale * max(len(x), 2) + int(math.log(len(x) * 200, 10)) + divmod(len(x), 4)[1]


def alias_on_one_path(x):
    y = x[0] if x.sum() > 0 else x[0].clone()
    y += 1
    return x + 0


def optional_value(x):
    mask = None
    if x.sum() > 0:
        mask = x > 0
    side = "reflect" if len(x) > 3 else "replicate"
    return F.pad((x if mask is None else x * mask).T[None], (2, 2), mode=side)


def built_backwards(x):
    front, back = [], []
    for row in x:
        front.insert(0, row)
        back.append(row * 2)
    back.reverse()
    return torch.stack([x[0], *front]), torch.cat([x[0]] + back)  # noqa: RUF005


def early_exit_from_fixed_steps(x):
    for step in (torch.sin, torch.exp, torch.neg):
        x = step(x)
        if x.sum() > 3:
            break
    return x


@functools.lru_cache
def positions(length):
    return torch.arange(length)[:, None]


def caches_by_size(x):
    grids = {5: torch.zeros(5, 1)}
    length = len(x)
    if length not in grids:
        grids[length] = torch.ones(length, 1)
    return x + grids[length] + positions(length)


def tensor_as_a_list_of_numbers(x):
    return x.new_zeros(sum(int(value) % 3 for value in x[:, 0].tolist()))


@pytest.mark.parametrize(
    "program",
    [
        if_elif_else,
        early_return,
        break_and_continue,
        return_from_a_loop,
        halving,
        lists,
        pieces_of_other_sizes,
        growing,
        shapes_compared,
        numbers,
        alias_on_one_path,
        optional_value,
        built_backwards,
        early_exit_from_fixed_steps,
        caches_by_size,
        tensor_as_a_list_of_numbers,
    ],
)
def test_it_needs_no_condition(program):
    code = program.__code__
    convert(program)
    assert program.__code__ is code


def test_a_comprehension_with_a_condition():
    convert(lambda x: torch.cat([row for row in x if row[1] > -5]))


def test_six_ifs_are_six_nodes_and_few_traces(capsys):
    def program(x):
        print("a trace")
        for bound in range(6):
            if x.sum() > bound:
                x = x - 1
        return x

    exported = exporter.export(program, (ramp(2),), verify=False)
    assert capsys.readouterr().out.count("a trace") == 2
    branches = [node for node in exported.model.graph if node.op_type == "If"]
    assert [Origin.of(node).source.partition(": ")[2] for node in branches] == ["if x.sum() > bound:"] * 6


def test_a_body_is_traced_as_often_for_a_long_example_and_gathers_its_results_in_linear_time(capsys):
    cell = nn.GRUCell(2, 3)

    def program(x):
        state, states = x.new_zeros(1, 3), []
        for step in range(len(x)):
            print("a round")
            states.append(state := cell(x[step][None], state))
        return torch.stack(states)

    exported = exporter.export(program, (ramp(500, 2),), dynamic_shapes=[{0: "n"}], verify=False)
    assert 1 <= capsys.readouterr().out.count("a round") <= 4
    assert op_counts(exported)["Loop"] == 1
    assert not any("Sequence" in op for op in op_counts(exported))
    with torch.no_grad():
        assert_same(exported(ramp(7, 2)), program(ramp(7, 2)))


def test_a_state_that_starts_as_none_requires_one_round():
    def program(x):
        state = None
        for row in x:
            state = row if state is None else state * 0.5 + row
        return state

    exported = assert_exports(program, ramp(3, 2), dynamic=[{0: "n"}], more=SIZES)
    assert requirements(exported) == ["requires n >= 1"]


class GrowingTable(nn.Module):
    def __init__(self):
        super().__init__()
        self.length = 4
        self.register_buffer("table", torch.arange(4.0).sin(), persistent=False)

    def forward(self, x):
        if len(x) > self.length:
            self.length = len(x)
            self.table = torch.arange(len(x)).float().sin()
        return x * self.table[: len(x), None]


def test_a_cache_that_grows_on_demand():
    model = GrowingTable().eval()
    exported = exporter.export(model, (ramp(3, 2),), dynamic_shapes=[{0: "n"}])
    assert (model.length, len(model.table)) == (4, 4)
    for (x,) in SIZES[::-1]:
        assert_same(exported(x), model(x))


def test_state_that_one_side_updates():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("hits", torch.zeros(()))

        def forward(self, x):
            if x.sum() > 0:
                self.hits = self.hits + 1
            return x * self.hits

    model = Counter().eval()
    exported = exporter.export(model, (ramp(2),))
    for x in (ramp(2), -ramp(2), ramp(2)):
        assert_same(exported(x), model(x))


def test_the_models_own_raise_is_a_guard():
    def program(x):
        if x.min() < -100 or (len(x) > 50 and x.max() > 100):
            raise ValueError("out of range")
        assert x.isfinite().all() and len(x) < 1000
        return F.relu(x)

    exported = assert_exports(program, ramp(3, 2), dynamic=[{0: "n"}], more=SIZES)
    for refused in (ramp(3, 2) - 200, ramp(60, 2), ramp(2, 2) / 0, torch.zeros(1000, 2)):
        with pytest.raises(exporter.InvalidInputError, match="requires"):
            exported(refused)


def test_a_raise_that_the_model_catches_is_a_branch():
    def program(x):
        try:
            if x.max() > 8:
                raise OverflowError
            assert x.min() > -3, "too low"
            x = x + 1
        except (OverflowError, AssertionError):
            x = x * 0
        return x

    convert(program, more=[*SIZES, (ramp(2, 2) + 20,)])


def test_a_handler_for_everything_hides_nothing():
    def program(x):
        try:
            for row in range(len(x)):
                x = x + x[row]
        except BaseException:
            pass
        return x

    convert(program)


def test_sides_of_other_ranks_follow_the_example_and_say_so():
    def program(x):
        return x.sum() if len(x) > 4 else x

    exported = assert_exports(program, ramp(3, 2), dynamic=[{0: "n"}], more=SIZES[:2], verify=True)
    assert requirements(exported) == ["requires n <= 4"]
    assert "the rank 0 on one path and 2 on another" in str(exported.report)
    with pytest.raises(exporter.InvalidInputError, match="requires n <= 4"):
        exported(ramp(5, 2))


SETTINGS = {"scale": 1}


def double_the_scale():
    SETTINGS["scale"] *= 2


def test_a_global_that_a_callee_changes_on_one_side():
    def program(x):
        SETTINGS["scale"] = 1
        if x.sum() > 0:
            double_the_scale()
        scaled, SETTINGS["scale"] = x * SETTINGS["scale"], 1
        return scaled

    convert(program)


def test_a_write_to_a_numpy_array_on_one_side():
    def program(x):
        weights = np.ones(2, np.float32)
        if x.sum() > 0:
            weights[0] = 5
        return x * torch.from_numpy(weights)

    convert(program)


def test_a_side_that_cannot_be_traced_is_turned_away():
    def program(x):
        return x * math.gamma(x.max()) if x.sum() > 100 else x + 1

    exported = assert_exports(program, ramp(3))
    with pytest.raises(exporter.InvalidInputError, match="requires"):
        exported(ramp(3) * 100)


def test_a_loop_that_would_fix_the_axis_is_refused_with_its_line():
    def program(x):
        for _ in range(len(x)):
            x = x[None]
        return x

    with pytest.raises(exporter.CaptureError, match=r"(?s)fixes its size to 2.*for _ in range.*rank"):
        exporter.export(program, (ramp(2),), dynamic_shapes=[{0: "n"}])


def test_a_branch_that_only_changes_a_layout_costs_no_node():
    def enlarged(x):
        x = x.sin().mT
        if x.shape[0] >= 64:
            x = x.contiguous()
        return torch.nn.functional.interpolate(x, scale_factor=2.0)

    graph = exporter.export(enlarged, (torch.randn(2, 3, 4),), dynamic_shapes=[{0: "rows", 1: "width"}]).model.graph
    assert [node.op_type for node in graph] == ["Sin", "Transpose", "Resize"]
    assert str(graph.outputs[0].shape) == "[rows,4,2*width]"


def test_helpers_that_may_return_none_after_a_write():
    def peak(row):
        if (row > 0).any():
            return row.max()
        return None

    def model(x):
        total = torch.zeros(2)
        for row in x:
            for shift in range(8):  # each is joined before the next, or there would be 256 paths
                total += 1
                top = peak(row - shift)
                total = total if top is None else total - top
        return total

    exported = assert_exports(model, ramp(3, 2), dynamic=[[0]], more=[(ramp(5, 2) - 6,), (ramp(0, 2),)])
    assert not requirements(exported)


def test_a_guard_deep_in_branches_is_named():
    def model(x, depth=0):
        if depth == 8:
            assert x.sum() < 100
        return model(x + 1, depth + 1) if depth < 8 and x[0] > depth else x

    with pytest.raises(exporter.InvalidInputError, match="the model requires"):
        exporter.export(model, ramp(3), verify=False)(ramp(3) * 50)


def test_a_helper_that_may_return_none_to_a_caller_without_branches():
    def peak(x):
        return x.max() if (x > 0).any() else None

    def model(x):
        x += 1
        top = peak(x)
        return x * 2 if top is None else x - top

    assert not requirements(assert_exports(model, ramp(3), more=[(-ramp(3) - 1,)]))
