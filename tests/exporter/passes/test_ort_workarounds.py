"""Each of these programs, written plainly in ONNX, gives a wrong result in ONNX Runtime."""

import pytest
import torch

from tests.support import assert_exports, op_counts, ramp


def mean(x):
    return x.mean(-1, keepdim=True)


def normed(centred, power=2):
    return centred / (mean(centred**power) + 0.1).sqrt()


def affine(x):
    return x * torch.tensor([1.0, 2, 3]) + torch.tensor([3.0, 1, 2])


def rounded(x, step):
    return torch.fake_quantize_per_tensor_affine(x, step, 128, 0, 255)


PROGRAMS = {
    "transposed times vector": lambda x: x.T @ x[:, 0],
    "reversed by index": lambda x: x[torch.arange(x.shape[0] - 1, -1, -1)],
    "index through zero": lambda x: x[torch.arange(1 - x.shape[0], 2)],
    "whole reciprocal": lambda x: torch.div(1, x.long().abs() + 2, rounding_mode="trunc") * (x * 9).long(),
    "fourth moment": lambda x: affine(normed(x - mean(x), power=4)),
    "mean minus x": lambda x: affine(normed(mean(x) - x)),
    "deviation over x": lambda x: affine((mean((centred := x - mean(x)) ** 2) + 0.1).sqrt() / centred),
    "dropped axis": lambda x: affine((centred := x - x.mean(-1)) / ((centred**2).mean(-1) + 0.1).sqrt()),
    "rounded twice": lambda x: rounded(rounded(x, 0.3), 0.07),
    "log of sigmoid": lambda x: (x * 30).sigmoid().clamp(min=1e-12).log(),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_look_alike_keeps_its_meaning(name):
    assert_exports(PROGRAMS[name], ramp(3, 3).sin(), dynamic=[[0]] if "index" in name else None)


def test_a_true_layer_norm_and_a_plain_sigmoid_stay_as_they_are():
    counts = op_counts(assert_exports(lambda x: affine(normed(x - mean(x))).sigmoid(), ramp(3, 3).sin()))
    assert (counts["Sum"], counts["Sigmoid"]) == (0, 1)


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("one", [torch.tensor(1.0), torch.ones(1, 1), torch.tensor(1)], ids=["float", "2-d", "int"])
def test_a_reciprocal_overflows_before_it_is_multiplied(one, optimize):
    y, z = torch.tensor([1e-40, 2.0]), torch.tensor([1e-30, 3.0])
    assert_exports(lambda y, z: torch.div(one, y) * z, y, z, optimize=optimize)


@pytest.mark.parametrize(
    ("function", "is_guarded"),
    [
        (torch.erf, True),
        (lambda x: (1 + torch.erf(x / 2)) * x.flip(0), True),
        (lambda x: x * 0.5 * (1 + torch.erf(x / 2**0.5)), False),
        (lambda x: x * (0.5 * (torch.erf(x * 0.5**0.5) + 1)), False),
    ],
)
def test_erf_keeps_nan_by_itself_unless_it_is_part_of_a_gelu(function, is_guarded):
    exported = assert_exports(function, torch.tensor([torch.nan, -9.0, -1.0, -0.3, 0.0, 2.0, 9.0]))
    assert ("Clip" in op_counts(exported)) == is_guarded


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
def test_a_chosen_zero_keeps_its_sign_where_that_shows(dtype):
    def program(mask, x, y):
        chosen = torch.where(mask, x, y)
        return 1 / chosen, y / chosen.t(), chosen.signbit(), torch.atan2(chosen, y), 1 / y.masked_fill(mask, -0.0)

    numbers = torch.tensor([-0.0, 0.0, -1e-7, -3.0, 2.0], dtype=dtype)
    for mask in (torch.ones(5, 5, dtype=torch.bool), torch.zeros(5, 5, dtype=torch.bool)):
        assert_exports(program, mask, numbers[:, None], numbers.repeat(5, 1))
