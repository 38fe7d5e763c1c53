import pytest
import torch
from torch import nn
from torch.export import Dim

import exporter
from exporter.interface.metadata import Assumption, Axis, Interface, Port
from exporter.validation.inputs.resizing import resized
from tests.onnx_files import model_from


def sizes_tried(function, text, *args, **declared):
    ports = tuple(Port(value.name) for value in model_from(text).graph.inputs)
    file = model_from(text, Interface(ports, (Port("y"),), **declared))
    return [dict(trial.sizes) for trial in exporter.validate(function, file, args).trials]


def test_every_axis_is_tried_larger_and_at_one():
    tried = sizes_tried(torch.neg, "g (float[a, b] x) => (float[a, b] y) { y = Neg(x) }", torch.randn(2, 2))
    assert all(sizes in tried for sizes in ({"a": 1, "b": 1}, {"a": 1, "b": 2}, {"a": 2, "b": 1}))
    assert any(2 < sizes["a"] < sizes["b"] for sizes in tried)


def test_declared_ranges_and_relations_hold():
    text = 'g (float[n] x, float["2*n + 1"] z) => (float[m] y) { y = Concat<axis = 0>(x, z) }'
    seen = []

    def join(x, z):
        seen.append((len(x), len(z)))
        return torch.cat([x, z])

    sizes_tried(join, text, torch.randn(4), torch.randn(9), axes=(Axis("n", 3, 6),))
    assert sorted(set(seen)) == [(3, 7), (4, 9), (5, 11), (6, 13)]


def test_an_axis_that_shows_only_in_a_formula_is_found():
    text = 'g (float["4*n"] x) => (float[m] y) { y = Neg(x) }'
    assert {"n": 1} in sizes_tried(torch.neg, text, torch.randn(8), axes=(Axis("n"),))


def test_sizes_that_eager_refuses_are_skipped_and_others_found():
    def in_fours(x):
        return -x.view(-1, 4).flatten()

    file = model_from("g (float[n] x) => (float[n] y) { y = Neg(x) }")
    report = exporter.validate(in_fours, file, torch.randn(8))
    assert {trial.sizes["n"] for trial in report.trials} == {4, 8, 16}
    assert report.skipped
    assert "found no other size of 'n'" in exporter.validate(lambda x: -x.view(8), file, torch.randn(8)).summary()


def test_a_fault_at_size_one_is_caught():
    file = model_from("g (float[n, 1] x) => (float[m] y) { y = Squeeze(x) }")
    with pytest.raises(exporter.ValidationError, match="at n=1"):
        exporter.validate(lambda x: x.squeeze(1), file, torch.randn(3, 1))


def test_a_size_baked_into_the_file_is_caught():
    file = model_from("g (float[n] x) => (float[n] y) { s = Constant<value_ints = [4]>() y = Reshape(x, s) }")
    with pytest.raises(exporter.ValidationError, match="cannot run"):
        exporter.validate(torch.clone, file, torch.randn(4))


def test_an_assumption_is_broken_on_purpose():
    def branching(x):
        return -x if len(x) <= 100 else x

    text, assumptions = "g (float[n] x) => (float[n] y) { y = Neg(x) }", (Assumption("n <= 100", "m.py:3"),)
    with pytest.raises(exporter.ValidationError, match=r"(?s)at n=101.*assumed n <= 100 at m.py:3"):
        sizes_tried(branching, text, torch.randn(4), axes=(Axis("n"),), assumptions=assumptions)
    sizes_tried(branching, text, torch.randn(4), axes=(Axis("n", max=100),), assumptions=assumptions)


def test_both_sides_of_a_python_branch_on_a_dynamic_size_are_tried():
    def branching(x):
        return x * 2 if x.shape[0] > 40 else x

    report = exporter.export(branching, (torch.randn(3),), dynamic_shapes=[{0: Dim("n")}]).report.validation
    assert {trial.sizes["n"] > 40 for trial in report.trials} == {True, False}


def test_ids_and_indices_stay_valid():
    table = nn.Embedding(5, 2).eval()

    def look_up(ids, rows):
        return table(ids)[rows]

    args = torch.tensor([4, 0, 2, 4]), torch.tensor([3, 1])
    report = exporter.validate(
        look_up, exporter.export(look_up, args, dynamic_shapes=[{0: "n"}, {0: "m"}], verify=False).model, args
    )
    assert report.skipped == 0
    assert {"n": 1, "m": 2} in [trial.sizes for trial in report.trials]


def grown(example, *shape, name="x"):
    return resized(name, example, shape, (), cautious=False)


def test_masks_keep_their_padding_at_its_end():
    mask = grown(torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0]]), 3, 9, name="attention_mask")
    assert (mask.diff() <= 0).all()
    assert mask[:, 0].all()
    assert not mask.all()
    assert grown(torch.tensor([[0, 0, 1]]), 1, 1, name="attention_mask").all()


def test_a_mask_of_ones_gets_some_padding():
    assert grown(torch.ones(1, 4, dtype=torch.bool), 2, 6, name="mask").sum(1).tolist() == [6, 4]


def test_structure_in_the_values_survives():
    assert grown(torch.arange(3, 6), 5).tolist() == [3, 4, 5, 6, 7]
    assert (grown(torch.randn(6).sort().values, 15).diff() >= 0).all()
    assert set(grown(torch.tensor([0.0, -1e9, 0.0]), 8).tolist()) == {0.0, -1e9}
    assert len(grown(torch.tensor([7, 0, 3]), 8).unique()) == 8


def test_new_rows_differ_and_stay_in_range():
    example = torch.rand(1, 16)
    rows = grown(example, 4, 16)
    assert len(rows.unique()) == rows.numel()
    assert example.min() <= rows.min() <= rows.max() <= example.max()


@pytest.mark.parametrize(
    ("example", "shape", "strides"),
    [
        (torch.ones(3, 4).t(), (5, 6), (1, 5)),
        (torch.ones(1, 3, 2, 2).to(memory_format=torch.channels_last), (2, 3, 4, 5), (60, 1, 15, 3)),
        (torch.ones(3, 8)[:, ::2], (2, 5), (10, 2)),
        (torch.ones(4).expand(3, 4), (2, 6), (0, 1)),
    ],
)
def test_the_layout_survives(example, shape, strides):
    assert grown(example, *shape).stride() == strides


def test_an_assumption_too_costly_to_break_is_reported():
    text = "g (float[n] x) => (float[n] y) { y = Neg(x) }"
    interface = Interface((Port("x"),), (Port("y"),), axes=(Axis("n"),), assumptions=(Assumption("n <= 1000000"),))
    report = exporter.validate(torch.neg, model_from(text, interface), torch.randn(4))
    assert "assumed 'n <= 1000000', and no size beyond that was tried" in report.summary()


def test_a_table_that_eager_would_grow_is_tried_past_its_end():
    def positions(x):
        table = torch.arange(20.0) if x.shape[0] <= 20 else torch.arange(x.shape[0] * 1.0)
        return x + table.index_select(0, x.gt(-99).cumsum(0) - 1)

    exported = exporter.export(positions, (torch.randn(4),), dynamic_shapes=[{0: "n"}])
    assert max(trial.sizes["n"] for trial in exported.report.validation.trials) > 20


def test_one_tensor_passed_twice_hides_no_swap():
    file = model_from("g (float[n] a, float[n] b) => (float[n] y) { y = Sub(b, a) }")
    x = torch.randn(8)
    with pytest.raises(exporter.ValidationError):
        exporter.validate(torch.sub, file, (x, x))


def test_sizes_keep_the_relations_of_the_example():
    def step(new, past, mask):
        return torch.cat([past, new]) * mask

    text = """g (float[new] a, float[past] b, float[total] m) => (float[total] y) {
        both = Concat<axis = 0>(b, a) size = Shape(m) row = Reshape(both, size) y = Mul(row, m) }"""
    tried = sizes_tried(step, text, torch.randn(2), torch.randn(3), torch.randn(5))
    assert all(sizes["total"] == sizes["past"] + sizes["new"] for sizes in tried)
    assert len({sizes["new"] for sizes in tried}) > 2


def test_axes_that_are_equal_by_chance_are_also_tried_apart():
    text = "g (float[n] a, float[m] b) => (float[k] y) { size = Shape(a) head = Slice(b, zero, size) y = Neg(head) }"
    with pytest.raises(exporter.ValidationError, match="shape is"):
        exporter.validate(lambda a, b: -b, model_from(text, zero=torch.tensor([0])), (torch.randn(4), torch.randn(4)))


def test_a_large_input_is_not_grown():
    tried = sizes_tried(torch.neg, "g (float[a, b] x) => (float[a, b] y) { y = Neg(x) }", torch.rand(1, 5_000_000))
    assert len(tried) == 3
    assert all(sizes["a"] * sizes["b"] < 100 for sizes in tried[1:])
    assert any(sizes["a"] > 1 for sizes in tried)
