import pytest
import torch

import exporter
from tests.exporter.validation.planting import afterwards, failed_export, plant


def is_rare(x):
    return (x[0] * x[1] - x[2]).abs() + (x[0] - 2 * x[1]).abs() == x[3] - 3


def on_a_flag(x):
    if is_rare(x):
        return x.sin()
    return x.cos()


def on_a_number(x):
    count = is_rare(x).long().item()
    return x.sin() if count == 1 else x.cos()


def within_another(x):
    if is_rare(x):
        x = x + 1
        if is_rare(x.flip(0)):
            x = x.sin()
    return x


def in_a_loop(x):
    for row in x.expand(len(x), 4):
        if is_rare(row):
            x = x.sin()
    return x


@pytest.mark.parametrize("model", [on_a_flag, on_a_number, within_another, in_a_loop])
def test_a_fault_on_a_side_that_no_known_input_takes_is_caught(model, monkeypatch):
    x, options = torch.rand(4), {"dynamic_shapes": [{0: "n"}]} if model is in_a_loop else {}
    assert "never ran" not in str(exporter.export(model, (x,), **options).report)
    plant(monkeypatch, "sin", "", afterwards(lambda result: result * 2.0))
    assert "the example, forcing" in str(failed_export(model, (x,), **options))


def twice_the_same_test(x):
    flag = x.sum() > 100
    if flag:
        x = x + 1
    if flag:
        x = x * 2
    return x + flag


def a_side_outside_its_domain(x):
    if (x < 0).all():
        return (-x).log().long() + x[x < 0].max().long()
    return x.long()


def a_helper_also_given_constants(x):
    def clipped(values):
        return values / 2 if values.max() > 100 else values

    return clipped(x) + clipped(torch.ones(4))


def a_builtin_beside_a_branch(x):
    return max(x[0], x[1]) if x.sum() > 100 else min(x[2], x[3])


@pytest.mark.parametrize(
    "model", [twice_the_same_test, a_side_outside_its_domain, a_helper_also_given_constants, a_builtin_beside_a_branch]
)
def test_forcing_raises_no_false_alarm(model):
    assert exporter.export(model, (torch.rand(4),)).report.validation.passed


def test_an_invented_size_at_which_plain_python_never_ends_is_dropped():
    def levels(x):
        n, count = x.shape[0], 0
        while n != 2:
            n, count = n // 2, count + 1
        return x * count

    report = exporter.export(levels, (torch.randn(8),), dynamic_shapes=[{0: "n"}]).report.validation
    assert report.passed
    assert report.skipped
