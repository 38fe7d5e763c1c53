import pytest
import torch
from torch import nn
from torch.export import Dim

import exporter
from exporter.interface.metadata import Axis, Interface
from tests.support import assert_exports, assert_same, op_counts, ramp


def shapes(values):
    return [[str(dim) if not isinstance(dim, int) else dim for dim in value.shape] for value in values]


def test_the_users_names_reach_the_file():
    rows = Dim("rows", max=64)
    exported = assert_exports(
        lambda x, y: (x @ y.t(), torch.cat([x, y])), ramp(2, 3), ramp(4, 3), dynamic=[{0: rows}, {0: "n"}]
    )
    assert shapes(exported.model.graph.inputs) == [["rows", 3], ["n", 3]]
    assert shapes(exported.model.graph.outputs)[0] == ["rows", "n"]
    assert shapes(exported.model.graph.outputs)[1][0] in ("rows + n", "n + rows")
    assert Interface.of(exported.model).axes == (Axis("rows", 0, 64), Axis("n"))


def test_dynamic_axes_names_inputs_and_outputs():
    axes = {"a": {0: "batch"}, "b": [1], "out": {0: "twice"}}
    exported = exporter.export(
        lambda x, y: x.repeat(2, 1) * y.sum(),
        (ramp(2, 3), ramp(2, 3)),
        input_names=["a", "b"],
        output_names=["out"],
        dynamic_axes=axes,
    )
    assert shapes([*exported.model.graph.inputs, *exported.model.graph.outputs]) == [
        ["batch", 3],
        [2, "b_dim1"],
        ["twice", 3],
    ]


@pytest.mark.parametrize("size", [0, 1])
def test_a_tiny_example_leaves_its_axis_dynamic(size):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(16, 2))
    assert_exports(model, torch.randn(size, 3, 4, 4), dynamic=[{0: Dim("batch")}], more=[(torch.randn(3, 3, 4, 4),)])


def test_tiny_examples_whose_axes_add_up():
    def step(past, new, mask):
        return torch.cat([past, new]) * mask

    more = [(ramp(3), ramp(2), ramp(5)), (ramp(3), ramp(1), ramp(4))]
    assert_exports(
        step, ramp(0), ramp(1), ramp(1), dynamic=[{0: "past"}, {0: "new"}, {0: "total"}], more=more, verify=True
    )


def test_derived_axes():
    half = Dim("half")
    dynamic = [{0: half}, {0: 2 * half + 1}]
    assert_exports(
        lambda x, y: y[1:].view(-1, 2).sum(1) + x,
        ramp(3),
        ramp(7),
        dynamic=dynamic,
        more=[(ramp(5), ramp(11))],
        verify=True,
    )
    assert_exports(lambda y: y.view(2, -1), ramp(6), dynamic=[{0: 2 * half}], more=[(ramp(10),)], verify=True)


def test_a_dynamic_int_argument():
    exported = exporter.export(lambda x, n: x.repeat(n), (ramp(2), 3), dynamic_shapes=[None, Dim.DYNAMIC])
    assert_same(exported(ramp(2), 5), ramp(2).repeat(5))


@pytest.mark.parametrize("dim", ["batch", Dim("batch"), Dim.DYNAMIC])
@pytest.mark.parametrize("size", [1, 3])
def test_an_axis_that_the_code_fixes_is_named_with_the_line(dim, size):
    def program(x):
        y = x + 1
        return y.view(size * 2)

    with pytest.raises(exporter.CaptureError, match=r"(?s)axis 0 .*input 'x'.*y\.view\(size \* 2\)"):
        exporter.export(program, (ramp(size, 2),), dynamic_shapes=[{0: dim}])


def test_an_automatic_axis_may_be_fixed():
    exported = exporter.export(lambda x: x.view(6), (ramp(3, 2),), dynamic_shapes=[{0: Dim.AUTO}])
    assert shapes(exported.model.graph.inputs) == [[3, 2]]


def branches_on_a_size(x):
    return x * 2 if x.shape[0] > 4 else x * 3


def test_a_branch_on_a_size_is_an_if_unless_the_range_settles_it():
    exported = assert_exports(branches_on_a_size, ramp(6), dynamic=[{0: "n"}], more=[(ramp(3),)], verify=True)
    assert op_counts(exported)["If"] == 1
    assert not op_counts(assert_exports(branches_on_a_size, ramp(6), dynamic=[{0: Dim("n", min=5)}]))["If"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dynamic_shapes": [None]}, "one entry for each"),
        ({"dynamic_shapes": {"z": None}}, "'z'"),
        ({"dynamic_shapes": [{2: "n"}, None]}, "has 1 axes"),
        ({"dynamic_shapes": [{0: 1.5}, None]}, "must be a Dim"),
        ({"dynamic_shapes": [{0: Dim("n", min=5)}, None]}, "example has 2"),
        ({"dynamic_shapes": [{0: "n"}, {0: "n"}]}, "size 2 in 'x' but 3 in 'y'"),
        ({"dynamic_shapes": [None, {0: 2 * Dim("n")}]}, "size of 3 cannot be"),
        ({"dynamic_axes": {"z": [0]}}, "'z'"),
        ({"input_names": ["a", "a"]}, "already has"),
        ({"output_names": ["c", "d", "e"]}, "3 names"),
        ({"output_names": "out"}, "list of names"),
    ],
)
def test_specs_that_do_not_fit_the_arguments(options, message):
    with pytest.raises(exporter.InvalidInputError, match=message):
        exporter.export(lambda x, y: x.sum() + y, (ramp(2), ramp(3)), **options)


@pytest.mark.parametrize("example", [3, 9])
def test_slices_are_right_on_both_sides_of_their_bounds(example):
    bounds = [(None, 4), (-4, None), (4, None), (None, -4), (2, -3), (-5, 6), (-6, -2)]

    def program(x):
        pieces = [x[start:stop:step] for start, stop in bounds for step in (1, 2)]
        return [(piece.flatten() * piece.shape[0]) for piece in pieces]

    more = [(ramp(size, 2),) for size in (1, 2, 4, 5, 7, 12)]
    assert_exports(program, ramp(example, 2), dynamic=[{0: "n"}], more=more)


def test_slices_have_their_sizes_on_an_axis_of_one_element():
    def program(x):
        pieces = x[:2], x[-2:], x[2:], x[:-2], x[1:2], x[1:-1], x[1:][:1]
        return [torch.ones(piece.shape) for piece in pieces], x[1:-1] + x[2:] + x[:-2]

    assert_exports(program, ramp(5, 2), dynamic=[{0: "n"}], more=[(ramp(size, 2),) for size in (1, 2, 3)])


def test_squeezing_a_dynamic_axis_is_a_requirement_or_a_refusal():
    exported = exporter.export(lambda x: x.squeeze(), (ramp(3, 1),), dynamic_shapes=[{0: "n"}], verify=False)
    assert [one.condition for one in Interface.of(exported.model).assumptions] == ["n != 1"]
    assert_exports(lambda x: x.squeeze(), ramp(3, 1), dynamic=[{0: Dim("n", min=2)}], verify=True)
    with pytest.raises(exporter.CaptureError, match="fixes its size to 1"):
        exporter.export(lambda x: x.squeeze(0), (ramp(1, 2),), dynamic_shapes=[{0: "n"}], verify=False)


@pytest.mark.parametrize("rows", [2, 3])
def test_either_axis_may_be_the_one_that_is_broadcast(rows):
    def program(x, y):
        return (x + y) / len(x + y)

    more = [(ramp(1), ramp(4)), (ramp(4), ramp(4)), (ramp(1), ramp(0))]
    assert_exports(program, ramp(rows), ramp(1), dynamic=[{0: "a"}, {0: "b"}], more=more)
    automatic = [{0: Dim.AUTO}, {0: Dim.AUTO}]
    assert_exports(lambda x, y: x + y, ramp(rows), ramp(1), dynamic=automatic, more=[(ramp(5), ramp(1))])


def test_an_axis_that_is_fixed_through_an_expression_is_named():
    def program(x):
        return nn.functional.pad(x, (1, 1), value=1 / x.shape[1])

    with pytest.raises(exporter.CaptureError, match=r"axis 1 .*fixes its size"):
        exporter.export(program, (ramp(2, 10),), dynamic_shapes=[{1: "n"}], verify=False)
