import math

import mpmath
import pytest
import torch
from torch import special

import exporter
from tests.support import assert_exports


def grid(low, high, count=401):
    return torch.linspace(low, high, count, dtype=torch.float64)


def decades(low, high):
    return torch.logspace(low, high, 201, dtype=torch.float64)


WIDE = torch.cat([grid(-25.01, 25), decades(-30, 2.5)])
CHANCES = torch.cat([grid(0.001, 0.999, 400), decades(-300, -1), 1 - decades(-15, -1)])


@pytest.mark.parametrize(
    ("names", "x"),
    [
        ("erf erfc erfcx log_ndtr i0 i1 i0e i1e", WIDE[WIDE < 26]),
        ("erfinv ndtri", CHANCES),
        ("modified_bessel_k0 modified_bessel_k1 scaled_modified_bessel_k0 scaled_modified_bessel_k1", WIDE[WIDE > 0]),
        ("gammaln digamma", WIDE[WIDE < 100]),
    ],
)
def test_float64_is_exact_to_eleven_digits_even_in_the_tails(names, x):
    def functions(x):
        return [getattr(special, name)(x) for name in names.split()]

    actual = exporter.export(functions, (x,), verify=False)(x)
    torch.testing.assert_close(list(actual), functions(x), rtol=1e-11, atol=0)


def test_bessel_functions_satisfy_their_wronskian():
    """Eager's own are good to only six digits, so an identity checks the rest."""

    def functions(x):
        return special.bessel_j0(x), special.bessel_j1(x), special.bessel_y0(x), special.bessel_y1(x)

    x = torch.cat([grid(0.01, 30), decades(-8, 8)])
    j0, j1, y0, y1 = assert_exports(functions, x, tolerance=1e-6)(x)
    torch.testing.assert_close(j1 * y0 - j0 * y1, 2 / (math.pi * x), rtol=1e-12, atol=0)


def test_airy_function():
    """Eager's is off by 2e-6 just below -2.09."""
    x = grid(-25, 25)
    expected = torch.tensor([float(mpmath.airyai(point)) for point in x.tolist()], dtype=x.dtype)
    torch.testing.assert_close(assert_exports(special.airy_ai, x, tolerance=3e-6)(x), expected, rtol=1e-11, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_poles_limits_and_points_outside_the_domain(dtype):
    names = "gammaln digamma erfc erfcx erfinv ndtri log_ndtr i0e i1 bessel_j1 bessel_y0 bessel_y1 modified_bessel_k1"
    x = torch.tensor([0.0, -0.0, 1.0, -1.0, 2.0, -2.5, math.inf, -math.inf, math.nan], dtype=dtype)
    assert_exports(lambda x: [getattr(special, name)(x) for name in names.split()], x)


def test_zeta_and_polygamma_on_both_sides_of_zero():
    def functions(s, q):
        return special.zeta(s, q), special.polygamma(1, q + 0.125), special.polygamma(4, q)

    s = torch.tensor([0.5, 1, 1.01, 2, 2.5, 3, 40], dtype=torch.float64)[:, None]
    assert_exports(
        functions, s, torch.tensor([-30.25, -2, -0.75, 0, 0.1, 1, 12, 1e9], dtype=torch.float64), tolerance=1e-8
    )


def test_incomplete_gamma_from_tiny_to_huge_shapes():
    a = torch.tensor([0, 1e-3, 0.5, 1, 7, 150, 9999, 1e4, 1e6], dtype=torch.float64)[:, None]
    x = (a + a.sqrt() * grid(-6, 6, 25) + 0.25).clamp(min=0)
    assert_exports(lambda a, x: (a.igamma(x), a.igammac(x)), a, x)


def test_orthogonal_polynomials_of_mixed_degrees():
    names = [name for name in dir(special) if "_polynomial_" in name]
    x, degrees = grid(-1.5, 1.5, 13)[:, None], torch.tensor([-1, 0, 1, 2, 5, 12])
    assert_exports(
        lambda x, n: [(getattr(special, name)(x, n), getattr(special, name)(x, 3)) for name in names], x, degrees
    )
