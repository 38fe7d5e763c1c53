import pytest
import torch

import exporter
from exporter.interface.metadata import Assumption, Axis, Interface, Port
from tests.exporter.validation.planting import file_of, rejection, summary_of
from tests.onnx_files import model_from


def branching(condition, otherwise=torch.cos):
    return lambda x, *more: torch.cond(condition(x, *more), torch.sin, otherwise, (x,))


@pytest.mark.parametrize(
    ("condition", "more"),
    [
        (lambda x: x.sum() > 0, ()),
        (lambda x: x.max() < 5000, ()),
        (lambda x: x.shape[0] < 100, ()),
        (lambda x, flag: flag, (torch.tensor(True),)),
        (lambda x, step: step != 17, (torch.tensor(5),)),
    ],
)
def test_a_fault_on_the_side_that_the_example_does_not_take_is_caught(condition, more):
    args, shapes = (torch.rand(4), *more), [{0: "n"}, *[None] * len(more)]

    def with_arguments(function):
        return (lambda x, other: function(x, other)) if more else (lambda x: function(x))

    right, wrong = with_arguments(branching(condition)), with_arguments(branching(condition, torch.tanh))
    assert "never ran" not in summary_of(right, *args, dynamic_shapes=shapes)
    rejection(right, file_of(wrong, *args, dynamic_shapes=shapes), *args)


def test_branches_within_branches_and_loops_are_reached():
    def model(x, inner=torch.cos):
        def turn(count, y):
            return count + 1, torch.cond(y.sum() > 0, torch.clone, branching(lambda y: y.min() > -50, inner), (y,))

        return torch.while_loop(lambda count, _: count < 1, turn, (torch.tensor(0), x))[1]

    x = torch.rand(4)
    assert "never ran" not in summary_of(lambda x: model(x), x)
    assert "inputs made to take the false side" in rejection(model, file_of(lambda x: model(x, torch.tanh), x), x)


def rare(x, taken=torch.sin):
    return torch.cond((x[0] * x[1] - x[2]).abs() + (x[0] - 2 * x[1]).abs() == x[3] - 3, taken, torch.cos, (x,))


def test_a_side_that_never_ran_is_named_until_more_inputs_take_it():
    x, other = torch.rand(4), torch.tensor([2.0, 1, 2, 3])
    file = file_of(lambda x: rare(x, torch.tanh), x)
    summary = exporter.validate(rare, file, x).summary()
    assert "never ran, so pass more_inputs that take it: the true side of" in summary
    assert "test_branches.py" in summary
    assert "at more_inputs[0]" in rejection(rare, file, x, more_inputs=[(other,)])
    assert "never ran" not in summary_of(lambda x: rare(x), x, more_inputs=[other])


def test_more_inputs_have_the_form_of_the_example():
    def model(x, *, y, scale):
        return (x - y) * scale

    x, y = torch.rand(3), torch.rand(3)
    file = file_of(model, x, kwargs={"y": y, "scale": 2})
    options = {"kwargs": {"y": y, "scale": 2}}
    assert len(exporter.validate(model, file, x, **options, more_inputs=[((y,), {"scale": 2, "y": x})]).trials) == 2
    for more, message in [
        (x, "must be a list"),
        ([(x, y)], r"more_inputs\[0\] must be a pair"),
        ([((x[:2],), {"y": y, "scale": 2})], r"more_inputs\[0\] does not fit the file: .*wrong shape"),
        ([((x,), {"y": y, "scale": 3})], "scale"),
    ]:
        with pytest.raises(exporter.InvalidInputError, match=message):
            exporter.validate(model, file, x, **options, more_inputs=more)


def checking_file(assumptions=()):
    """The negation of at most 4 elements. The Gather is out of range for more."""
    text = """g (float[n] x) => (float[n] y) {
        n = Shape(x) most = Constant<value_ints = [4]>() beyond = Greater(n, most) at = Cast<to = 7>(beyond)
        ["requires n <= 4"] sign = Gather(signs, at) y = Mul(x, sign) }"""
    interface = Interface((Port("x"),), (Port("y"),), axes=(Axis("n"),), assumptions=assumptions)
    return model_from(text, interface, signs=-torch.ones(1))


def test_invented_inputs_that_the_file_turns_away_are_no_failure_but_the_users_are():
    x = torch.randn(4)
    assert "the file runs only while 'n <= 4'" in exporter.validate(torch.neg, checking_file(), x).summary()
    assert "n <= 4" in rejection(torch.neg, checking_file(), x, more_inputs=[torch.randn(5)])


def test_a_condition_that_the_file_checks_costs_no_trial():
    report = exporter.validate(torch.neg, checking_file((Assumption("n <= 4"),)), torch.randn(4))
    assert (report.skipped, report.notes) == (0, ())
    assert {trial.sizes["n"] for trial in report.trials} == {1, 3, 4}


def test_invented_inputs_on_which_the_model_never_ends_are_dropped():
    def doubling(x):
        while x.sum() != 4:
            x = x + 0
        return x

    file = model_from("g (float[4] x) => (float[4] y) { y = Identity(x) }")
    assert len(exporter.validate(doubling, file, torch.ones(4)).trials) == 1


def test_a_python_branch_on_a_size_is_taken_both_ways():
    def model(x):
        return x * 2 if x.shape[0] % 5 else x + 1

    report = exporter.export(model, (torch.randn(3),), dynamic_shapes=[{0: "n"}]).report.validation
    assert any(trial.sizes["n"] % 5 == 0 for trial in report.trials)
    assert not report.notes


def test_a_branch_on_the_batch_is_reached_without_growing_the_image():
    shapes = []

    def model(x):
        shapes.append(x.shape)
        return x.cos() if x.shape[0] >= 64 else x.sin()

    report = exporter.export(model, (torch.randn(2, 8, 8),), dynamic_shapes=[{0: "b", 1: "h", 2: "w"}]).report
    assert "never ran" not in str(report)
    assert {shape[1:] for shape in shapes if type(shape[0]) is int and shape[0] >= 64} == {(8, 8)}
