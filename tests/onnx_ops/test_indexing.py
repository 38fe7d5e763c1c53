import math

import pytest
import torch
import torch.nn.functional as F

import exporter
from tests.support import assert_exports

ALL = slice(None)
ROWS, COLUMNS, MASK = torch.tensor([[2], [-1]]), torch.tensor([0, -2, 1]), torch.tensor([True, False, True, True])


def keys(rows, columns, mask):
    """Neighbouring and parted indices, masks of one and two axes, and mixtures."""
    plane = mask[:, None] & mask
    return [
        (ALL, rows),
        (rows, columns),
        (ALL, rows, columns),
        (rows, ALL, columns),
        (ALL, columns, ALL, rows),
        (ALL, mask),
        (ALL, plane),
        (..., plane),
    ]


def test_reading_with_every_form_of_index():
    assert_exports(lambda x, *parts: [x[key] for key in keys(*parts)], torch.randn(4, 4, 4, 4), ROWS, COLUMNS, MASK)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool, torch.complex64])
def test_writing_with_every_form_of_index(dtype):
    def write(x, *parts):
        results = []
        for key in keys(*parts):
            results += [x.clone(), x.clone()]
            results[-2][key] = x.flip(0, 1, 2, 3)[key]
            results[-1][key] = 1
        return results

    assert_exports(write, torch.randn(4, 4, 4, 4).relu().to(dtype), ROWS, COLUMNS, MASK)


def test_indices_broadcast_at_run_time():
    def both(x, rows, columns):
        return x[rows[:, None], columns], x.index_put((rows[:, None], columns), x[0, 0], accumulate=True)

    x, more = torch.randn(4, 5), (torch.tensor([3]), torch.tensor([-1, 4, 0, 0]))
    assert_exports(both, x, COLUMNS, torch.tensor([1, 1]), dynamic=[None, [0], [0]], more=[(x, *more)])


def test_many_updates_of_one_row_are_all_counted():
    def accumulate(x, index, rows):
        return x.index_add(0, index, rows), x.index_put((index,), rows, accumulate=True)

    assert_exports(accumulate, torch.zeros(2, 64), torch.zeros(20000, dtype=torch.int64), torch.ones(20000, 64))


@pytest.mark.parametrize("include_self", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_scatter_reductions(dtype, include_self):
    def reductions(x, index, source):
        kinds = ("sum", "prod", "mean", "amax", "amin")
        return [x.scatter_reduce(0, index, source, kind, include_self=include_self) for kind in kinds]

    odd = math.nan if dtype.is_floating_point else 2**31 + 5
    x, source = torch.tensor([odd, 2, -3, 4], dtype=dtype), torch.tensor([1, odd, 3, -8, 1, 99], dtype=dtype)
    assert_exports(reductions, x, torch.tensor([0, 1, 1, 2, 2]), source)


def test_complex_scatters():
    def scatters(z, index):
        product = z.scatter(0, index, z, reduce="multiply")
        return product, z.index_fill(0, index, 2.0), z.index_add(0, index, z[:3], alpha=1j), z.scatter(0, index, 1j)

    assert_exports(scatters, torch.randn(4, dtype=torch.complex64), torch.tensor([2, 0, 2]))


def test_masks_that_hold_nowhere():
    def masked(x, mask):
        written = x.clone()
        written[mask] = x[mask] * 2
        spread = mask[:, None]
        return (
            written,
            x.masked_select(spread),
            x.masked_scatter(spread, x[mask] + 1),
            mask.nonzero(),
            torch.where(mask),
        )

    x = torch.randn(4, 2)
    assert_exports(masked, x, MASK, more=[(x, MASK & False)])


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_with_padding_and_empty_ones(mode):
    def bags(weight, indices, offsets):
        return F.embedding_bag(indices, weight, offsets, mode=mode, padding_idx=2, include_last_offset=True)

    weight = torch.randn(5, 3)
    more = [(weight, torch.tensor([2, 2, 4]), torch.tensor([0, 0, 2, 3, 3]))]
    args = weight, torch.tensor([1, 2, 0, 4, 4, 3]), torch.tensor([0, 3, 6])
    assert_exports(bags, *args, dynamic=[None, [0], [0]], more=more)


def test_repeats_that_the_data_gives():
    def repeat(x, counts):
        return x.repeat_interleave(counts, dim=1), x.repeat_interleave(counts[:1]), F.one_hot(counts)

    x = torch.randn(2, 3)
    assert_exports(
        repeat, x, torch.tensor([2, 0, 1]), more=[(x, torch.tensor([0, 0, 0])), (x, torch.tensor([0, 3, 0]))]
    )


def test_rearranging_dynamic_axes():
    def rearrange(x):
        rolled = x.roll((7, -x.shape[0] // 2), (0, 1)), x.roll(3)
        built = x.repeat(2, 1, x.shape[0]), x.repeat_interleave(2, 0), x.tril(x.shape[0] - 4), x.diag_embed(1)
        return rolled, built, x.flip(0, 1), x.chunk(2, 1), x.take_along_dim(x[:1].argsort(), 1)

    assert_exports(rearrange, torch.randn(5, 6), dynamic=[[0, 1]], more=[(torch.randn(7, 9),)])


@pytest.mark.parametrize(
    ("function", "nodes"),
    [
        (lambda x, index: x[:, index], ["Gather"]),
        (lambda x, index: F.embedding(index, x), ["Gather"]),
        (lambda x, index: x.index_copy(0, torch.tensor([2, 0, 1]), x), ["ScatterND"]),
        (lambda x, index: x.mean(-1), ["ReduceMean"]),
        (lambda x, index: torch.cat([x, x.new_zeros(0), x]), ["Concat"]),
    ],
)
def test_common_ops_take_their_conventional_form(function, nodes):
    exported = exporter.export(function, (torch.randn(3, 3), torch.tensor([2, 0, 1])))
    assert [node.op_type for node in exported.model.graph] == nodes


def test_cuts_at_places_that_the_data_gives():
    def cut(x, bounds):
        return x[bounds[0].item() : bounds[1].item()] * 2, x.tensor_split(bounds)

    x = torch.randn(5, 2)
    assert_exports(cut, x, torch.tensor([1, 3]), more=[(x, torch.tensor([-4, 9]))])
