import math

import pytest
import torch

from tests.support import assert_exports

FLOATS = {
    torch.float16: torch.int16,
    torch.bfloat16: torch.int16,
    torch.float32: torch.int32,
    torch.float64: torch.int64,
}
FLOATS |= {torch.float8_e4m3fn: torch.uint8, torch.float8_e5m2: torch.uint8}


def random_bytes(*shape):
    return torch.randint(0, 256, shape, dtype=torch.uint8)


@pytest.mark.parametrize("dtype", FLOATS)
def test_floats_and_their_bits(dtype):
    limits = torch.finfo(dtype)
    edges = [0.0, -0.0, 1.0, -2.0, limits.max, limits.min, limits.tiny, limits.tiny * limits.eps, math.inf, -math.inf]
    values = torch.cat([torch.tensor(edges, dtype=torch.float64).to(dtype), random_bytes(4096).view(dtype)])
    bits = values.view(FLOATS[dtype])
    numbers = bits[~values.double().isnan()].view(dtype)
    assert_exports(
        lambda x, y: (x.view(FLOATS[dtype]), y.view(dtype), 1 / y.view(dtype).double()), numbers, bits, tolerance=0
    )


@pytest.mark.parametrize("source", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
def test_integers_of_every_width(source):
    def program(x):
        return [x.view(dtype) for dtype in (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)]

    example, other = random_bytes(3, 16).view(source), random_bytes(50, 16).view(source)
    assert_exports(program, example, dynamic=[[0]], more=[(other,)])


def test_complex_and_bool():
    def program(z, x, flags):
        return z.view(torch.float32), z.view(torch.int64), x.view(torch.complex64), flags.view(torch.uint8)

    assert_exports(
        program, torch.randn(2, 3, dtype=torch.complex64), torch.randn(2, 4), torch.randn(4) > 0, tolerance=0
    )


def test_nan_reads_as_the_usual_one():
    assert_exports(lambda x: x.view(torch.int32), torch.tensor([math.nan]))


def test_a_nans_bits_survive_in_a_weight_and_on_a_round_trip():
    bits = torch.tensor([0x7FC00001, -1, 5], dtype=torch.int32)
    packed = bits.view(torch.float32)
    assert_exports(lambda x: (x.view(torch.float32).view(torch.int16), packed.view(torch.int32) + x), bits)
