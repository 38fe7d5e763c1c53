"""A file does not answer where eager raises."""

import string

import pytest
import torch
import torch.nn.functional as F

import exporter
from exporter.graph.guards import guards_of
from tests.support import assert_exports, ramp, requirements


def unbound_after_a_branch(x):
    if x.sum() > 30:
        y = x * 2
    return y


def unbound_after_a_loop(x):
    for i in range(1, len(x)):  # noqa: B007
        pass
    return x * i


def unbound_in_a_closure(x):
    def scaled():
        return x * k

    if len(x) > 2:
        k = 3
    return scaled()


def deleted(x):
    y = x + 1
    if len(x) < 2:
        del y
    return y


def written_with_more_rows(x):
    y = x.clone()
    y[:3] = torch.ones(3, 3)
    return y


@pytest.mark.parametrize(
    "program",
    [
        unbound_after_a_branch,
        unbound_after_a_loop,
        unbound_in_a_closure,
        deleted,
        written_with_more_rows,
        lambda x: x[:3].clone().add_(torch.ones(3, 3)),
        lambda x: x[x > 5].max(),
        lambda x: x.narrow(0, 1, 3),
        lambda x: x.new_ones(x[1].shape),
        lambda x: x.to(torch.uint8).fill_(300 // len(x)),
        lambda x: x.unfold(0, 3, 1),
        lambda x: torch.arange(3, len(x)),
        lambda x: F.max_pool1d(x.t(), 3),
        lambda x: F.binary_cross_entropy_with_logits(x[:2], torch.ones(2, 3)),
        lambda x: torch.distributions.Normal(0.0, x.sum() - 10, validate_args=True).log_prob(x),
    ],
)
def test_a_guard_stands_for_the_error(program):
    exported = assert_exports(program, ramp(4, 3), dynamic=[{0: "n"}], more=[(ramp(6, 3),)])
    with pytest.raises((RuntimeError, ValueError, NameError, IndexError)):
        program(ramp(1, 3))
    with pytest.raises(exporter.InvalidInputError, match="requires"):
        exported(ramp(1, 3))


def test_a_variable_that_is_bound_wherever_it_is_read_needs_no_guard():
    def program(x):
        if len(x) > 2:
            y = x * 2
        return y if len(x) > 3 else x

    exported = assert_exports(program, ramp(4, 3), dynamic=[{0: "n"}], more=[(ramp(1, 3),)])
    assert not guards_of(exported.model)


def test_an_int_in_a_tensor_wraps():
    assert_exports(lambda x: (torch.tensor(len(x)) * 2**61 // 2**60).item(), ramp(4), dynamic=[[0]], more=[(ramp(3),)])


@pytest.mark.parametrize(
    "test",
    [
        lambda text: "k2".endswith(text),
        lambda text: text in "1 2",
        lambda t: int(t) > 1,
        lambda t: f"{int(t)!r:>3}" == "  2",
        lambda t: string.Template("n$t").substitute(t=t) == "n2",
    ],
)
def test_native_code_reads_the_digits_of_a_dynamic_number(test):
    more = [(ramp(1),), (ramp(2),), (ramp(3),)]
    exported = assert_exports(lambda x: x * 2 if test(str(len(x) % 4)) else x, ramp(4), dynamic=[[0]], more=more)
    assert not requirements(exported)
