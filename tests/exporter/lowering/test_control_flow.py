import torch
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop

from tests.support import assert_exports, op_counts, ramp


def test_cond_with_weights_writes_and_dynamic_sizes():
    layer = nn.Linear(3, 3)

    def first(t):
        y = layer(t)
        y[0].zero_()
        return y.reshape(t.shape[0] * 3)

    def program(x):
        return torch.cond(x.sum() > 0, first, lambda t: t.flatten() * t.shape[0], (x,)) + x.shape[0]

    assert (
        op_counts(assert_exports(program, ramp(2, 3), dynamic=[[0]], more=[(-ramp(4, 3),), (ramp(1, 3),)]))["If"] == 1
    )


def test_cond_on_a_size_with_branches_of_different_sizes():
    def program(x):
        return torch.cond(x.shape[0] > 4, lambda t: t[:2] + 1, lambda t: t * 2, (x,)).sum(0)

    assert_exports(program, ramp(3, 2), dynamic=[[0]], more=[(ramp(6, 2),)])


def test_nested_while_loop_and_cond():
    def body(count, t):
        return count + 1, torch.cond(count % 2 == 0, lambda u: u * 3, lambda u: u + 1, (t,))

    def program(x):
        return while_loop(lambda _, t: t.sum() < 100, body, (torch.tensor(0), x))

    assert_exports(program, ramp(3), more=[(ramp(3) / 100,), (ramp(3) * 100,)])


def test_while_loop_with_an_int_counter():
    def program(x):
        return while_loop(lambda at, _: at < x.shape[0], lambda at, t: (at + 1, t * 2 + at), (0, x))[1]

    assert_exports(program, ramp(3), dynamic=[[0]], more=[(ramp(5),)])


def test_scan_over_a_dynamic_axis_in_reverse():
    def program(start, xs):
        return scan(lambda carry, x: ((carry + x).tanh(), carry * x), start, xs, reverse=True)

    assert_exports(program, ramp(3), torch.randn(5, 3), dynamic=[None, [0]], more=[(ramp(3), torch.randn(2, 3))])


def test_map():
    def program(xs, y):
        return map_rows(lambda x, other: x.cumsum(0) * other, xs, y)

    assert_exports(program, ramp(4, 3), ramp(3), dynamic=[[0], None], more=[(ramp(2, 3), ramp(3))])


def test_grad_blocks_may_write_outer_tensors():
    def program(x):
        y = x * 2
        row = y[0]
        with torch.enable_grad():
            y.t()[1].neg_()
        return row, y

    assert_exports(program, ramp(2, 3))


def test_nested_autocast_blocks():
    layer = nn.Linear(4, 4)

    def program(x):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            low = layer(x)
            with torch.autocast("cpu", enabled=False):
                full = layer(x)
            return low, full, torch.einsum("ij,kj->ik", x, low), nn.functional.mse_loss(low, x)

    assert_exports(program, torch.randn(2, 4), tolerance=3e-2)


def test_sizes_that_depend_on_data():
    def program(x, count):
        kept, stop = x[x > 2], count.item()
        torch._check(stop >= 0)
        torch._check(stop <= x.shape[0])
        return kept.new_ones(kept.shape[0] * 2 + 1), x[:stop], stop + 1, x * x.max().item()

    assert_exports(program, ramp(5), torch.tensor(3), more=[(-ramp(5), torch.tensor(0))])
