"""Samples of distributions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from onnx_ops.core import (
    AS_WELL,
    BOOL,
    DOUBLE,
    INT64,
    PARTWISE,
    Complex,
    DType,
    Scalar,
    Size,
    Tensor,
    Value,
    aten,
    cast,
    full_like,
    loop,
    lowers,
    op,
    prims,
)
from onnx_ops.core.dtypes import PART_OF, default_float, to_torch, widened
from onnx_ops.ops.elementwise.arithmetic import scaled
from onnx_ops.ops.elementwise.blocks import anywhere, in_float64
from onnx_ops.ops.elementwise.trigonometry import tan
from onnx_ops.ops.sampling import noise


def _like(sample: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The form of a factory that takes its sizes, and by default its dtype, from a tensor."""

    def like(self: Tensor, *parameters: object, dtype: DType | None, **placement: object) -> Tensor:
        return sample(*parameters, self.sizes(), dtype=dtype or self.dtype)

    return like


@lowers(aten.rand, complex=PARTWISE)
def rand(size: Sequence[Size], *, dtype: DType | None, **placement: object) -> Value:
    return noise.uniform(size, dtype or default_float())


@lowers(aten.randn, complex=AS_WELL)
def randn(size: Sequence[Size], *, dtype: DType | None, **placement: object) -> Tensor:
    if dtype in PART_OF:
        return Complex(noise.normal(size, PART_OF[dtype]), noise.normal(size, PART_OF[dtype])) * math.sqrt(0.5)
    return noise.normal(size, dtype or default_float())


@lowers(aten.randint)
def randint(*bounds_and_size: Any, dtype: DType | None, **placement: object) -> Value:
    *bounds, size = bounds_and_size
    low, high = (0, *bounds)[-2:]
    return noise.integers(size, low, high).to(dtype or INT64)


lowers(aten.rand_like, complex=PARTWISE)(_like(rand))
lowers(aten.randn_like, complex=AS_WELL)(_like(randn))
lowers(aten.randint_like)(_like(randint))


@lowers(aten.random)
def random(self: Value, *bounds: int | None, generator: torch.Generator | None) -> Value:
    low, high = (0, *(bounds or [None]))[-2:]
    if high is None and self.dtype.is_floating_point():  # as far as the dtype holds every integer
        high = int(2 / torch.finfo(to_torch(self.dtype)).eps) + 1
    elif high is None:
        high = 2 if self.dtype == BOOL else int(self.dtype.max) + 1
    return randint(low, high, self.sizes(), dtype=self.dtype)


@lowers(aten.randperm)
def randperm(n: Size, *, dtype: DType | None, **placement: object) -> Value:
    return op.TopK(noise.uniform([n], DOUBLE), [n])[1].to(dtype or INT64)


@lowers(prims.uniform)
def uniform(shape: Sequence[Size], *, low: Scalar, high: Scalar, dtype: DType, **placement: object) -> Value:
    return (noise.uniform(shape, dtype).to(widened(dtype)) * (high - low) + low).to(dtype)


@lowers(aten.uniform, complex=PARTWISE)
def uniform_like(self: Value, low: float, high: float, *, generator: torch.Generator | None) -> Value:
    return uniform(self.sizes(), low=low, high=high, dtype=self.dtype)


@lowers(prims.normal, complex=AS_WELL)
def normal(shape: Sequence[Size], *, mean: Scalar, std: Scalar, dtype: DType | None, **placement: object) -> Tensor:
    spread = scaled(randn(shape, dtype=dtype), std)
    # Eager adds a real mean to both parts.
    return spread.map(lambda part: part + mean) if isinstance(spread, Complex) else spread + mean


@lowers(aten.normal.float_float, complex=AS_WELL)
def normal_of_numbers(
    mean: float, std: float, size: Sequence[Size], *, dtype: DType | None, **placement: object
) -> Tensor:
    return normal(size, mean=mean, std=std, dtype=dtype)


@lowers(aten.normal_functional, complex=AS_WELL)
def normal_like(self: Tensor, mean: float, std: float, *, generator: torch.Generator | None) -> Tensor:
    return normal(self.sizes(), mean=mean, std=std, dtype=self.dtype)


@lowers(aten.normal.Tensor_float, aten.normal.float_Tensor, aten.normal.Tensor_Tensor)
def normal_of_tensors(mean: Scalar, std: Scalar, *, generator: torch.Generator | None) -> Tensor:
    dtype = next(operand.dtype for operand in (mean, std) if isinstance(operand, Value) and not operand.is_number)
    mean, std = cast(mean, dtype), cast(std, dtype)
    return normal((mean + std).sizes(), mean=mean, std=std, dtype=dtype)


@lowers(aten.log_normal)
def log_normal(self: Value, mean: float, std: float, *, generator: torch.Generator | None) -> Value:
    return op.Exp(normal(self.sizes(), mean=mean, std=std, dtype=widened(self.dtype))).to(self.dtype)


@lowers(aten.exponential)
def exponential(self: Value, rate: float, *, generator: torch.Generator | None) -> Value:
    return (noise.exponential(self.sizes()) / rate).to(self.dtype)


@lowers(aten.geometric)
def geometric(self: Value, p: float, *, generator: torch.Generator | None) -> Value:
    return (op.Floor(noise.exponential(self.sizes()) / -math.log1p(-p)) + 1).to(self.dtype)


@lowers(aten.cauchy)
def cauchy(self: Value, median: float, sigma: float, *, generator: torch.Generator | None) -> Value:
    return (tan((noise.uniform(self.sizes(), DOUBLE) - 0.5) * math.pi) * sigma + median).to(self.dtype)


@lowers(aten.bernoulli)
def bernoulli(self: Value, p: Scalar | None = None, *, generator: torch.Generator | None) -> Value:
    chance = cast(self if p is None else p, DOUBLE)
    return (noise.uniform(self.sizes(), DOUBLE) < chance).to(self.dtype)


@lowers(aten.multinomial)
def multinomial(self: Value, num_samples: Size, replacement: bool, *, generator: torch.Generator | None) -> Value:
    weights = self.to(DOUBLE)
    if not replacement or num_samples == 1:  # the winners of a race of exponential clocks
        return op.TopK(weights / (noise.exponential(self.sizes()) + 1e-30), [num_samples], axis=-1)[1]
    edges = op.Unsqueeze(op.CumSum(weights, -1), [-2])
    darts = noise.uniform([*self.sizes()[:-1], num_samples, 1], DOUBLE) * op.Gather(edges, [-1], axis=-1)
    return op.ReduceSum((edges <= darts).to(INT64), [-1], keepdims=0)


@lowers(aten.poisson)
@in_float64
def poisson(rate: Value, generator: torch.Generator | None) -> Value:
    """The number of arrivals by the time `rate`, with exponential waits between them."""

    def arrive(_: Value, count: Value, clock: Value) -> list[Value]:
        return [count + (clock < rate).to(DOUBLE), clock + noise.exponential(rate.sizes())]

    start = [full_like(rate, 0), noise.exponential(rate.sizes())]
    return loop(None, start, arrive, proceed=lambda _, clock: anywhere((clock < rate) & (rate < math.inf)))[0]


def _gamma(shape: Value) -> Value:
    """By Marsaglia and Tsang's rejection method, for the shape plus 1, then scaled back."""
    sizes, center = shape.sizes(), shape + 2 / 3

    def attempt(_: Value, sample: Value, pending: Value) -> list[Value]:
        x = noise.normal(sizes, DOUBLE)
        cube = op.Pow(1 + x / op.Sqrt(9 * center), 3)
        accepted = -noise.exponential(sizes) < x * x / 2 + center * (1 - cube + op.Log(cube))
        return [op.Where(pending, center * cube, sample), pending & ~accepted]

    start = [shape, (shape > 0) & (shape < math.inf)]
    sample, _ = loop(None, start, attempt, proceed=lambda _, pending: anywhere(pending))
    return sample * op.Exp(-noise.exponential(sizes) / shape)


@lowers(aten._standard_gamma)
def standard_gamma(self: Value, generator: torch.Generator | None) -> Value:
    return op.Max(_gamma(self.to(DOUBLE)).to(self.dtype), torch.finfo(to_torch(self.dtype)).tiny)


@lowers(aten._sample_dirichlet)
def sample_dirichlet(self: Value, generator: torch.Generator | None) -> Value:
    """Gamma samples over their sum. As in eager, none is 0 or 1."""
    samples, limits = (
        op.Max(_gamma(self.to(DOUBLE)), torch.finfo(torch.float64).tiny),
        torch.finfo(to_torch(self.dtype)),
    )
    return op.Clip((samples / op.ReduceSum(samples, [-1])).to(self.dtype), limits.tiny, 1 - limits.eps / 2)
