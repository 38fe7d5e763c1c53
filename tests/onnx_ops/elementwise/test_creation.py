import pytest
import torch

from tests.support import assert_exports


def test_sizes_and_fills_may_be_dynamic():
    def make(x):
        n = x.shape[0]
        return (
            (torch.zeros(n, 2), torch.ones(n, dtype=torch.bool), torch.full((2, n), n), x.new_full((n,), n / 2)),
            (torch.full_like(x, 2.7, dtype=torch.int32), x.new_ones(n, dtype=torch.complex64), torch.full((n,), 1j)),
            (
                torch.arange(n),
                torch.arange(n, 0, -2),
                torch.arange(0, n, 0.3),
                torch.arange(n / 2),
                torch.eye(n, n + 1),
            ),
            (torch.linspace(0, n, 4), torch.scalar_tensor(n, dtype=torch.int64) + torch.tensor(1, dtype=torch.int8)),
        )

    assert_exports(make, torch.ones(4), dynamic=[[0]], more=[(torch.ones(7),), (torch.ones(1),)])


def test_empty_tensors_have_their_shape_and_dtype():
    def make(x):
        made = (
            torch.empty(2, 3),
            torch.empty_like(x),
            x.new_empty_strided((2, 3), (1, 2)),
            torch.empty_strided((2,), (3,)),
        )
        return [tensor.isnan() & False for tensor in made], [tensor.fill_(1) for tensor in made]

    assert_exports(make, torch.ones(4, dtype=torch.int16))


def test_a_long_range_does_not_drift():
    assert_exports(lambda x: torch.arange(0, x.shape[0] * 1000, 0.1), torch.ones(10), dynamic=[[0]], tolerance=2e-7)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int16, torch.float16, torch.float64])
def test_ranges_round_as_in_eager(dtype):
    def make(end):
        return (
            [torch.linspace(-4.3, 50, steps, dtype=dtype) for steps in (0, 1, 2, 7, 50)],
            [
                torch.linspace(1, end, 5, dtype=dtype),
                torch.logspace(0, 3, 4, dtype=dtype),
                torch.eye(2, 3, dtype=dtype),
            ],
            [
                torch.arange(1.5, 9.2, 2, dtype=dtype),
                torch.arange(5, -3, -3, dtype=dtype),
                torch.arange(0, dtype=dtype),
            ],
        )

    assert_exports(make, torch.tensor(10.0))


@pytest.mark.parametrize("periodic", [True, False])
def test_windows(periodic):
    def make(x):
        plain = (
            torch.hann_window,
            torch.hamming_window,
            torch.blackman_window,
            torch.bartlett_window,
            torch.kaiser_window,
        )
        return (
            [window(length, periodic, dtype=x.dtype) for window in plain for length in (0, 1, 2, 9)],
            torch.hamming_window(8, periodic, 0.6, 0.4),
            torch.kaiser_window(8, periodic, 3.0),
        )

    assert_exports(make, torch.ones(1, dtype=torch.float64))


@pytest.mark.filterwarnings("ignore:torch.range")
def test_a_closed_range_includes_its_end():
    assert_exports(lambda x: (torch.range(0, 5, 0.5), torch.range(1, 4, dtype=torch.int64)), torch.ones(1))


def test_triangle_indices():
    def make(x):
        return [(torch.tril_indices(3, 4, offset), torch.triu_indices(4, 3, offset)) for offset in (-5, -1, 0, 2)]

    assert_exports(make, torch.ones(1))
