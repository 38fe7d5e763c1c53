"""Writes and aliases, where random programs do not reach."""

import pytest
import torch
import torch.nn.functional as F

import exporter
from tests.support import assert_exports, op_counts, ramp

aten, prims = torch.ops.aten, torch.ops.prims
LAST = torch.channels_last

WRITES = {
    "through a bit cast": lambda y: y.view(torch.int32).bitwise_and_(0x7FC00000),
    "through a narrower bit cast": lambda y: y.view(torch.int16)[:, 1::2].add_(128),
    "through a bit cast of a window": lambda y: y.unfold(1, 2, 1).view(torch.int32)[:, 1].add_(1 << 23),
    "through an imaginary part": lambda y: torch.view_as_complex(y.view(3, 2, 2)).imag.neg_(),
    "through a conjugate": lambda y: torch.view_as_complex(y.view(3, 2, 2)).conj()[1].mul_(1j),
    "through a conjugate's imaginary part": lambda y: torch.view_as_complex(y.view(3, 2, 2)).conj().imag.add_(1),
    "through one row of an expand": lambda y: y.expand(2, 3, 4)[1].add_(1),
    "through an einsum that is a view": lambda y: torch.einsum("ij->ji", y)[0].add_(1),
    "through broadcast_tensors": lambda y: torch.broadcast_tensors(y[0], y)[0][1].add_(1),
    "through device_put": lambda y: prims.device_put(y, torch.device("cpu")).add_(1),
    "through alpha dropout in eval mode": lambda y: F.alpha_dropout(y, 0.5).add_(1),
    "through prims views": lambda y: prims.split_dim(prims.collapse_view(y, 0, 1), 0, 2)[1].add_(1),
    "through tensor_split": lambda y: y.tensor_split([1, 3], 1)[1].add_(1),
    "through mT and ravel": lambda y: y.mT.mT.ravel()[::5].add_(1),
    "through data": lambda y: y.data.add_(1),
    "after t_": lambda y: y[:].t_().unsqueeze_(0)[0, 1].add_(1),
    "after as_strided_": lambda y: y[:].as_strided_((2, 2), (5, 1)).add_(1),
    "after resize_": lambda y: y[:].resize_(5).add_(1),
    "with a wider operand": lambda y: y[1].add_(torch.full((4,), 0.1, dtype=torch.float64)),
    "with out=": lambda y: torch.sum(y.clone(), 0, out=y[1]),
    "with two outs": lambda y: torch.aminmax(y.clone(), dim=0, out=(y[2], y[0])),
    "with out= of a factory": lambda y: torch.arange(4, out=y[0]),
    "with out= that is resized": lambda y: y.add_(torch.mul(y, 2, out=torch.empty(0))),
    "with _foreach": lambda y: torch._foreach_add_([y[0], y[2]], 5),
    "with fill_diagonal_": lambda y: y.fill_diagonal_(-1),
    "with an augmented assignment": lambda y: y[1:].__imul__(y[0].clone()),
    "with prims.copy_to": lambda y: prims.copy_to(y[0], y[1].clone()),
    "with an inplace activation": lambda y: F.hardtanh(y.t()[1], 3, 7, inplace=True),
    "with index_put_": lambda y: y.t().index_put_((torch.tensor([0, 0]),), torch.ones(3), accumulate=True),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_reaches_every_alias_and_no_copy(name):
    def program(x):
        y = x.clone()
        view, copy = y.t()[1:], y.clone()
        WRITES[name](y)
        return y, view, copy

    exported = assert_exports(program, ramp(3, 4))
    assert not torch.equal(exported(ramp(3, 4))[0], ramp(3, 4))


def test_many_updates_stay_tied_to_the_input():
    def program(x):
        for step in range(300):
            x[step % 3].add_(1).neg_()

    exported = assert_exports(program, ramp(3, 2))
    assert [output.name for output in exported.model.graph.outputs] == ["x.updated"]


def test_plain_views_cost_no_gather_or_scatter():
    def program(x):
        return x.contiguous(memory_format=LAST).permute(0, 2, 3, 1)[:, 1:].reshape(2, -1).clone().t()

    assert set(op_counts(assert_exports(program, ramp(2, 3, 4, 5)))) == {"Transpose", "Slice", "Reshape"}


def test_copies_are_identity_nodes_until_the_clean_up():
    def program(x):
        return prims.device_put(prims.clone(x.clone().contiguous(memory_format=LAST)), torch.device("cpu")).relu()

    assert op_counts(assert_exports(program, ramp(2, 3, 2, 2), optimize=False))["Identity"] >= 4
    assert op_counts(assert_exports(program, ramp(2, 3, 2, 2))) == {"Relu": 1}


def test_the_report_lists_dropped_requests_with_their_lines():
    def program(x):
        y = x.contiguous(memory_format=LAST)
        return y.to("cpu", torch.float64)

    dropped = assert_exports(program, ramp(2, 3, 2, 2)).report.dropped
    assert [one.request for one in dropped] == ["memory_format=torch.channels_last", "device=cpu"]
    assert dropped[0].source.endswith("y = x.contiguous(memory_format=LAST)")


def test_a_write_to_overlapping_elements_is_refused():
    with pytest.raises(exporter.UnsupportedError, match=r"(?s)add_.*share memory.*unfold\(0, 2, 1\)"):
        exporter.export(lambda x: x.clone().unfold(0, 2, 1).add_(1), (ramp(4),))


def test_example_inputs_that_share_written_memory_are_refused():
    whole = ramp(4)
    with pytest.raises(exporter.UnsupportedError, match="shares memory with 'y'"):
        exporter.export(lambda x, y: x.add_(1) + y, (whole[:3], whole[1:]))


def test_one_tensor_passed_twice_is_two_inputs():
    x = ramp(3)
    assert_exports(lambda a, b: a - 2 * b, x, x, more=[(ramp(3), -ramp(3))])


def reshaped_then_written(x):
    y = x.clone()
    y.t().reshape(-1).zero_()
    return y


@pytest.mark.parametrize("program", [reshaped_then_written, lambda x: x.t().contiguous().add_(1)])
def test_an_alias_that_depends_on_a_dynamic_size_is_refused(program):
    with pytest.raises(exporter.UnsupportedError, match="returns an alias when rows is 1"):
        exporter.export(program, (ramp(3, 4),), dynamic_shapes=[{0: "rows"}])


def test_a_range_that_rules_the_alias_out_is_exported():
    rows = torch.export.Dim("rows", min=2)
    assert_exports(reshaped_then_written, ramp(3, 4), dynamic=[{0: rows}], more=[(ramp(2, 4),)])


def test_a_write_to_a_doubtful_copy_is_exported_when_the_source_is_not_read_again():
    assert_exports(lambda x: (x * 2).t().reshape(-1).add_(1), ramp(3, 4), dynamic=[[0]], more=[(ramp(1, 4),)])
