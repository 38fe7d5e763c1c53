import math

import pytest
import torch
import torch.nn.functional as F

from tests.support import assert_exports, op_counts

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]


def float_edges(dtype):
    sizes = [0.0, 1e-4, 0.1, 0.5, 1.0, 1.5, 2.0, 2.5, 7.25, 100.0, math.inf]
    return torch.tensor([*sizes, *(-size for size in sizes), math.nan], dtype=dtype)


def integer_edges(dtype):
    limits = torch.iinfo(dtype)
    numbers = [
        0,
        1,
        2,
        3,
        7,
        8,
        63,
        64,
        -1,
        -2,
        -7,
        2**31,
        2**32 - 1,
        -(2**31) - 1,
        2**53 + 1,
        limits.max,
        limits.min + 1,
    ]
    return torch.tensor([number for number in numbers if limits.min <= number <= limits.max], dtype=dtype)


def pairs(values):
    return torch.cartesian_prod(values, values).t().contiguous().unbind()


@pytest.mark.parametrize(
    ("function", "nodes"),
    [
        (lambda x: 1 - (x + 2) * x / 3, {"Add": 1, "Mul": 1, "Div": 1, "Sub": 1}),
        (lambda x: x**2, {"Pow": 1}),
        (lambda x: x**0.5, {"Sqrt": 1}),
        (F.silu, {"Sigmoid": 1, "Mul": 1}),
        (lambda x: F.gelu(x, approximate="tanh"), {"Gelu": 1}),
        (lambda x: F.relu6(F.dropout(x, 0.5, training=False)), {"Clip": 1}),
        (lambda x: F.hardswish(F.selu(F.softplus(x))), {"Softplus": 1, "Selu": 1, "HardSwish": 1}),
        (lambda x: x.masked_fill(x > 0, -math.inf), {"Greater": 1, "Where": 1}),
        (lambda x: F.prelu(x, torch.tensor([0.1, 0.2, 0.3])), {"PRelu": 1}),
    ],
)
def test_common_ops_give_their_conventional_nodes(function, nodes):
    assert op_counts(assert_exports(function, torch.randn(2, 3, 4))) == nodes


@pytest.mark.parametrize("dtype", FLOATS)
def test_unary_functions_at_the_edges(dtype):
    names = "sign signbit trunc frac round exp2 expm1 log1p log2 log10 logit rsqrt tan asin acos atan sinh cosh asinh"
    names += " acosh atanh erf sigmoid nan_to_num isfinite isposinf isneginf frexp angle"
    assert_exports(lambda x: [getattr(torch, name)(x) for name in names.split()], float_edges(dtype)[:-1])


@pytest.mark.parametrize("dtype", FLOATS)
def test_binary_functions_at_the_edges(dtype):
    names = "atan2 hypot pow fmod remainder floor_divide logaddexp maximum fmax fmin"
    assert_exports(lambda a, b: [getattr(torch, name)(a, b) for name in names.split()], *pairs(float_edges(dtype)))


@pytest.mark.parametrize("opset", [18, 24])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_activations(dtype, opset):
    def activations(x):
        plain = [
            F.relu,
            F.relu6,
            F.selu,
            F.silu,
            F.gelu,
            F.mish,
            F.hardswish,
            F.hardsigmoid,
            F.logsigmoid,
            F.softshrink,
        ]
        return (
            *(function(x) for function in plain),
            F.gelu(x, approximate="tanh"),
            F.elu(x, 0.3),
            F.celu(x, 0.3),
            F.leaky_relu(x, 0.1),
            F.rrelu(x),
            F.softplus(x),
            F.softplus(x, beta=-2, threshold=1),
            F.threshold(x, 0.5, -3),
            F.hardshrink(x, 1),
            F.glu(x),
            x.relu().clamp(-0.5, 0.75),
        )

    x = torch.linspace(-120, 120, 962, dtype=dtype)
    assert_exports(activations, x, dynamic=[[0]], more=[(x[478:484] / 7,)], opset_version=opset)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_are_exact_over_their_whole_range(dtype):
    def functions(a, b):
        divisor = b + (b == 0)
        return (
            (a // divisor, a % divisor, a.fmod(divisor), a.div(divisor, rounding_mode="trunc"), a // 3, a.gcd(b)),
            (a << b, a >> b, a >> 2, 1 << a, a & b, a ^ 5, ~a, -a),
            (a.maximum(b), a.minimum(b), a.clamp(1, 100), a.relu(), a.sign(), a**b, a**5, a**0, 2**a, a.square()),
        )

    assert_exports(functions, *pairs(integer_edges(dtype)))


def test_floor_division_of_the_smallest_integer():
    assert_exports(lambda a: (a // 3, a // -3), torch.tensor([-128, -127, 127], dtype=torch.int8))


def test_booleans():
    def functions(a, b):
        return a + b, a.add(b, alpha=0), a * b, a < b, a.maximum(b), a.where(b, ~a), a / b, a + 1, a.sign(), a.square()

    assert_exports(functions, *pairs(torch.tensor([False, True])))


def test_small_arguments_keep_their_digits():
    def ratios(x):
        return [function(x) / x for function in (torch.expm1, torch.log1p, torch.erf, torch.asinh, torch.atanh)]

    assert_exports(ratios, torch.logspace(-30, -1, 30), tolerance=1e-6)
    assert_exports(ratios, -torch.logspace(-300, -1, 30, dtype=torch.float64), tolerance=1e-14)


def test_logarithms_of_powers_are_whole():
    assert_exports(
        lambda a, b: (a.log2(), b.log10()), 2.0 ** torch.arange(-126, 128), 10.0 ** torch.arange(10), tolerance=0
    )


@pytest.mark.parametrize("dtype", FLOATS)
def test_mantissas_exponents_and_neighbors_are_exact(dtype):
    limits = torch.finfo(dtype)
    extremes = torch.tensor([limits.max, limits.tiny, limits.tiny * limits.eps, 1 - limits.eps / 2], dtype=dtype)
    values = torch.cat([float_edges(dtype)[:-1], extremes, -extremes])
    assert_exports(lambda a, b: (a.nextafter(b), *a.frexp(), a.copysign(b)), *pairs(values), tolerance=0)


def test_clamp_keeps_infinities_and_spreads_a_nan_bound():
    def clamps(x, bound):
        return x.clamp(min=0), x.clamp(max=0), x.clamp(2, 1), x.clamp(bound, bound + 1), x.clamp(math.nan, 1)

    assert_exports(
        clamps, float_edges(torch.float32), torch.tensor(0.5), more=[(torch.ones(23), torch.tensor(math.nan))]
    )


def test_numbers_promote_as_in_eager():
    def mixed(half, whole, wide):
        return (
            (half < 1e-8, half * 1e5, half / 1e5, half + wide, half // 0.1, half.add(half, alpha=0.5)),
            (whole * 0.5, whole < 300, whole + wide, whole.clamp(0.5), 2.0**whole, whole.masked_fill(whole > 1, 2.7)),
            (torch.where(whole > 1, 1, 0.5), torch.where(whole > 1, half, wide), half.lerp(half * 2, 0.75)),
        )

    half = torch.tensor([0.0, 0.001, 0.5], dtype=torch.float16)
    assert_exports(mixed, half, torch.tensor([0, 1, 100], dtype=torch.uint8), torch.tensor(0.25, dtype=torch.float64))


def test_floor_division_is_not_the_floor_of_the_quotient():
    assert_exports(lambda x: (x // 0.1, x % 0.1), torch.tensor([1.0, -1.0, 0.3], dtype=torch.float64))


def test_dynamic_sizes_as_numbers():
    def functions(x, whole):
        n = x.shape[0]
        return (
            (
                x * n,
                x / n,
                n - x,
                x**n,
                x // n,
                x.clamp(max=n),
                x.add(x, alpha=n),
                x.masked_fill(x > 0, n),
                x * n**-0.5,
            ),
            (whole % n, whole // n, whole / n, whole < n, whole.clamp(0, n - 1), whole**n, whole << n, whole * (n / 2)),
        )

    more = [(torch.randn(5), torch.arange(-4, 9))]
    assert_exports(functions, torch.randn(3), torch.arange(-2, 5), dynamic=[[0], [0]], more=more)


@pytest.mark.parametrize("shape", [(), (0,), (2, 0)])
def test_loops_take_tensors_without_axes_or_elements(shape):
    def functions(a, b):
        return a.gcd(b), a**b, torch.special.legendre_polynomial_p(a, b), a.double().igamma(b.double())

    assert_exports(functions, torch.full(shape, 6), torch.full(shape, 4))


def test_loops_broadcast_their_operands():
    def functions(a, b):
        return a.gcd(b), a**b, torch.special.hermite_polynomial_he(a, b), a.float().igammac(b.float())

    more = [(torch.arange(1, 5)[:, None], torch.arange(2))]
    assert_exports(functions, torch.arange(1, 3)[:, None], torch.arange(3), dynamic=[[0], [0]], more=more)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_complex_functions_on_both_sides_of_their_cuts(dtype):
    names = (
        "abs angle sgn exp expm1 log log1p sqrt reciprocal sin cos tan tanh asin acos atan asinh acosh atanh sigmoid"
    )
    z = torch.complex(*pairs(torch.tensor([0.0, -0.0, 1e-4, 0.5, -0.5, 2.0, -3.5], dtype=dtype.to_real())))
    assert_exports(lambda z: [getattr(torch, name)(z) for name in names.split()], z)


def test_complex_arithmetic_with_every_kind_of_operand():
    def functions(z, x):
        return (
            z * x,
            x * 1j,
            x / z,
            z / x,
            z / z.flip(0),
            2 - z,
            z + 1j,
            z**2,
            z**-1,
            z**x,
            2**z,
            z == x,
            z.where(x > 0, 1),
        )

    z = torch.tensor([1 + 2j, 0j, -3 - 0.5j])
    assert_exports(functions, z, torch.tensor([[0.5], [-2.0]]))
    assert op_counts(assert_exports(torch.mul, z, torch.rand(3)))["Mul"] == 2


def test_ldexp_by_powers_that_alone_would_overflow():
    x = torch.tensor([0.0, 1e-30, 1e30, -3.0])[:, None]
    assert_exports(lambda x, n: (x.ldexp(n), x.double().ldexp(n * 8)), x, torch.tensor([-140, -1, 0, 5, 140]))


def test_half_precision_keeps_its_intermediates_in_float32():
    def functions(x):
        return F.threshold(x, 1003.3, 0), F.softplus(x, 0.013, 3), x.add(x, alpha=-1.01)

    assert_exports(functions, torch.arange(880, 1008, dtype=torch.bfloat16), tolerance=0)


def test_in_place_forms():
    def update(x, whole):
        whole &= 7
        whole <<= 2
        whole //= 3
        whole **= 2
        x.clamp_(0.1, 2).lerp_(x * 2, 0.3).polygamma_(1).masked_fill_(whole > 9, -2).floor_divide_(0.3)
        return F.elu_(x)

    assert_exports(update, torch.randn(9), torch.arange(9))


@pytest.mark.parametrize("function", [torch.log1p, torch.nn.functional.logsigmoid])
def test_logarithms_near_zero_are_exact_relatively(function):
    sizes = torch.logspace(-30, 1.9, 2000)
    x = torch.cat([sizes, -sizes, torch.tensor([-1, torch.inf, -torch.inf, torch.nan])])
    actual = assert_exports(function, x)(x)
    torch.testing.assert_close(actual.double(), function(x.double()), rtol=5e-7, atol=0, equal_nan=True)
