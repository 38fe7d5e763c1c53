"""Two dynamic axes that are equal in the example may still broadcast."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

import exporter
from exporter.graph.guards import guards_of
from tests.support import assert_exports, ramp


def rows(first, second):
    return ramp(first, 3) / 20, ramp(second, 3).flip(1) / 30


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize(
    "op",
    [
        F.mse_loss,
        F.cosine_similarity,
        F.pairwise_distance,
        lambda a, b: F.kl_div(a, b, reduction="batchmean"),
        lambda a, b: F.triplet_margin_loss(a, b, b.flip(0)),
        lambda a, b: b.expand(torch.broadcast_shapes(a.shape, b.shape)),
        lambda a, b: torch.stack(torch.broadcast_tensors(a, b)),
    ],
)
def test_the_file_is_right_at_size_one(op):
    def model(a, b):
        return op(a, b), a.sum() / a.shape[0], b.sum() / b.shape[0]

    assert_exports(model, *rows(4, 4), dynamic=[[0], [0]], more=[rows(1, 5), rows(5, 1), rows(1, 1)])


def test_an_axis_that_meets_its_own_size_in_a_branch_may_be_one():
    def model(x):
        return (x + torch.arange(4.0)) / len(x) if x.sum() < 0 else torch.zeros(4)

    assert_exports(model, ramp(4), dynamic=[[0]], more=[(-ramp(1),), (-ramp(4),), (ramp(7),)])


def test_a_size_that_may_be_minus_one_is_guarded():
    exported = assert_exports(lambda x, size: x.view(size.item(), 2), ramp(6), torch.tensor(3))
    with pytest.raises(exporter.InvalidInputError, match=">= 0"):
        exported(ramp(6), torch.tensor(-1))


def test_out_into_a_view_needs_no_guard():
    def model(x):
        starts = x.new_zeros(len(x) + 1)
        torch.cumsum(x, 0, out=starts[1:])
        return starts

    assert not guards_of(assert_exports(model, ramp(3), dynamic=[[0]], more=[(ramp(1),)]).model)


def test_equal_takes_tensors_of_any_sizes():
    def model(x):
        return x * 2 if torch.equal(x, ramp(3, 2)) else x

    assert_exports(model, ramp(4, 2), dynamic=[[0]], more=[(ramp(3, 2),), (-ramp(3, 2),), (ramp(1, 2),)])


def test_the_largest_of_a_selection_whose_error_is_caught():
    def model(x):
        try:
            return x[x > 0].max()
        except RuntimeError:
            return x.new_zeros(())

    exported = assert_exports(model, ramp(4), dynamic=[[0]], more=[(ramp(6) - 2,)])
    with contextlib.suppress(exporter.InvalidInputError):
        assert exported(-ramp(4)) == 0


def test_an_expand_that_may_stretch_is_not_taken_for_contiguous():
    def model(a, b):
        b = b * 1
        return b.expand_as(a).contiguous().add_(1) + b

    with pytest.raises(exporter.UnsupportedError, match="only at some sizes"):
        assert_exports(model, *rows(4, 4), dynamic=[[0], [0]])


@pytest.mark.parametrize("view", [lambda a, b: a.t(), lambda a, b: a[:, :2], lambda a, b: b.expand_as(a)])
def test_is_contiguous_is_right_at_size_one(view):
    def model(a, b):
        return a * 2 if view(a, b).is_contiguous() else a

    assert_exports(model, *rows(4, 4), dynamic=[[0], [0]], more=[rows(5, 1), rows(1, 1)])
