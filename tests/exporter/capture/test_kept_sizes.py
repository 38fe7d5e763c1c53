"""Code that `torch.export` alone would trace at one size, or not at all."""

import math
from math import sqrt

import pytest
import torch
import torch.nn.functional as F

from tests.support import assert_exports, ramp


def python_numbers(x):
    rows = len(x)
    assert isinstance(len([x]), int)
    assert int("3") == 3
    padded = F.pad(x, (0, 0, 0, 2 ** math.ceil(math.log2(rows)) - rows))
    return x.view(rows, -1) / sqrt(rows), x[: int(rows * 0.7)] * float(rows), padded * math.log(rows)


def factories(x):
    rows = x.shape[0]
    windows = torch.hann_window(rows), torch.hamming_window(rows, False), torch.kaiser_window(rows, True, 3.0)
    spaced = torch.linspace(0, rows, rows, dtype=torch.int64), torch.logspace(-1, 1, steps=rows)
    triangles = torch.tril_indices(rows, 3, -1), torch.triu_indices(rows, rows, offset=1)
    return windows, spaced, triangles, torch.fft.rfftfreq(rows), x.new_tensor([rows / 2, 1]), torch.as_tensor(x.shape)


def sizes_as_arguments(x):
    rows, places = x.shape[0], x[:, 0].long()
    heads = x[None, None] / 9
    return (
        F.one_hot(places % rows, rows),
        torch.unravel_index(places, x.shape),
        x[[0, rows - 1]],
        F.adaptive_max_pool2d(x[None], (None, 1)),
        F.scaled_dot_product_attention(heads, heads, heads, scale=1 / rows),
    )


def composites(x):
    return (
        (x @ x.T).fill_diagonal_(-1),
        torch.kron(x, x[:, 0]),
        torch.corrcoef(x.sin().T),
        torch.view_as_complex(x).mean(),
        torch.fake_quantize_per_tensor_affine(x, 0.7, 3, 0, 255),
        torch.distributions.Normal(x, x).log_prob(x + 1),
    )


@pytest.mark.parametrize("program", [python_numbers, factories, sizes_as_arguments, composites])
def test_the_axis_stays_dynamic(program):
    assert_exports(program, ramp(5, 2), dynamic=[[0]], more=[(ramp(2, 2),), (ramp(9, 2),)])
    assert not {"len", "int", "float"} & globals().keys()
    assert sqrt is math.sqrt


def test_a_generator_that_loops_over_the_axis():
    def rows(x):
        for row in range(len(x)):
            yield x[row]

    assert_exports(lambda x: sum(rows(x)), ramp(5), dynamic=[[0]], more=[(ramp(2),), (ramp(9),)])


def test_istft_to_the_length_of_its_input():
    def round_trip(x):
        window = torch.hann_window(8)
        return torch.istft(torch.stft(x, 8, 3, window=window, return_complex=True), 8, 3, window=window, length=len(x))

    assert_exports(round_trip, ramp(20).sin(), dynamic=[[0]], more=[(ramp(31).sin(),)])


def test_writes_to_slices_whose_bounds_are_tensors():
    def write(cache, new, at):
        cache[at : at + new.shape[0]] = new
        cache[..., None, at:] = -1
        return cache.new_ones(int(at) + 1)

    more = [(ramp(9, 4), ramp(4, 4), torch.tensor(0))]
    assert_exports(write, ramp(9, 4), ramp(2, 4), torch.tensor(3), dynamic=[None, [0], None], more=more)


def test_ops_on_a_selection_that_may_be_empty():
    def program(x):
        kept = x[x[:, 0] > 4]
        normed = F.batch_norm(kept, torch.ones(2), torch.ones(2))
        return normed, kept.roll(1, 0), kept.logsumexp(0), torch.cdist(kept, x)

    assert_exports(program, ramp(5, 2), more=[(-ramp(5, 2),), (ramp(5, 2) + 9,)])


def test_suppression_of_the_boxes_above_a_threshold():
    ops = pytest.importorskip("torchvision.ops")

    def detect(boxes, scores):
        kept = scores > 1
        return ops.batched_nms(boxes[kept], scores[kept], scores[kept].long() // 4, 0.5)

    boxes = ramp(5, 1) + torch.tensor([0, 0, 9, 9])
    assert_exports(detect, boxes, ramp(5), more=[(boxes, -ramp(5))])


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.functionalize])
def test_ops_that_are_traced_by_shape_alone_keep_their_values_under_a_transform(transform):
    def program(x):
        pooled, order = F.max_pool1d(x, 2), x.argsort(-1)
        return x.mean(-1), torch.cdist(x, x), pooled, x.take_along_dim(order, -1), F.one_hot(order, 4), x[..., :3]

    assert_exports(transform(program), ramp(2, 3, 4).sin(), more=[(ramp(2, 3, 4).cos(),)])


def test_numerical_routines():
    def routines(x):
        slopes = (
            torch.gradient(x),
            torch.gradient(x, spacing=0.5, dim=-2),
            torch.gradient(x, spacing=[2, 3], dim=(2, 0)),
        )
        norms = torch.linalg.matrix_norm(x, 2), torch.linalg.matrix_norm(x, ord=-2, dim=(2, 0), keepdim=True)
        tall, wide = torch.linalg.lstsq(x[..., :2], x[..., 2:]), torch.linalg.lstsq(x[:, :2], x[:, 2:4, 0])
        return slopes, norms, tuple(tall), wide.solution

    seeded = torch.Generator().manual_seed(0)
    example, other = (torch.randn(batch, 5, 4, generator=seeded) for batch in (3, 7))
    assert_exports(routines, example, dynamic=[[0]], more=[(other,)])


def test_a_size_of_one_is_a_size_like_any_other():
    def scaled(x):
        return x if x.shape[0] == 1 else x * 2

    assert_exports(scaled, ramp(4), dynamic=[{0: "rows"}], more=[(ramp(1),), (ramp(0),)], verify=True)


def test_a_derived_size_that_is_one_in_the_example():
    def coarse(x):
        y = F.avg_pool2d(x, 8)
        return (
            y.roll(1, 2),
            y.cumprod(2),
            F.normalize(y, dim=2),
            F.unfold(y, 3, padding=1),
            y[0, 0, 0].outer(y[0, 0, :, 0]),
        )

    assert_exports(coarse, torch.randn(1, 2, 8, 8), dynamic=[[2, 3]], more=[(torch.randn(1, 2, 16, 24),)])


def test_legacy_constructors():
    def program(x):
        rows = x.size(0)
        blank = torch.FloatTensor(rows, 2).zero_(), x.new(x.size()).fill_(1)
        return blank, torch.LongTensor([rows] * rows), torch.Tensor(range(rows)), x.new([x.sum(), rows])

    assert_exports(program, ramp(3, 2), dynamic=[[0]], more=[(ramp(5, 2),)])


def test_windows_of_a_dynamic_size():
    def pyramid(x):
        window = [math.ceil(size / 3) for size in x.shape[2:]]
        padding = [size // 2 for size in window]
        y = x.clone()
        y.unfold(2, window[0], window[0])[..., 0] = 0
        return F.max_pool2d(x, window, window, padding), F.avg_pool2d(x, window, 2, padding), y

    assert_exports(pyramid, torch.randn(1, 2, 7, 9), dynamic=[[2, 3]], more=[(torch.randn(1, 2, 13, 4),)])
