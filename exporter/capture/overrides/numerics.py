"""Numerical routines spelled out in simpler ops, as PyTorch would fix a dynamic size or read a tensor's values."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from exporter.capture.overrides.signatures import Overrides, ToTensor, ToTensors


def _has_dynamic_shape(tensor: Tensor) -> bool:
    return any(isinstance(size, torch.SymInt) for size in tensor.shape)


def _kron(_: object, input: Tensor, other: Tensor) -> Tensor:
    rank = max(input.ndim, other.ndim)
    outer, inner = ((1,) * (rank - factor.ndim) + tuple(factor.shape) for factor in (input, other))
    spread = input.reshape([n for size in outer for n in (size, 1)])
    blocks = spread * other.reshape([n for size in inner for n in (1, size)])
    return blocks.reshape([first * second for first, second in zip(outer, inner, strict=True)])


def _cov(
    function: ToTensor,
    input: Tensor,
    *,
    correction: int = 1,
    fweights: Tensor | None = None,
    aweights: Tensor | None = None,
) -> Tensor:
    """PyTorch's version reads a tensor to decide on a warning."""
    if input.ndim > 2:
        return function(input, correction=correction, fweights=fweights, aweights=aweights)
    rows, given = torch.atleast_2d(input), [part for part in (fweights, aweights) if part is not None]
    if not given:
        centred = rows - rows.sum(1, keepdim=True) / rows.shape[1]
        return (centred @ centred.mH / torch.sym_max(rows.shape[1] - correction, 0)).squeeze()
    weights = functools.reduce(torch.mul, given)
    total = weights.sum()
    centred = rows - (rows * weights).sum(1, keepdim=True) / total
    freedom = total - (correction if aweights is None else correction * (weights * aweights).sum() / total)
    if fweights is None and rows.shape[1] == 1 and correction == 1:  # whatever the rounding
        freedom = torch.zeros_like(freedom)
    return (centred @ (centred * weights).mH / freedom.clamp(min=0)).squeeze()


def _corrcoef(function: ToTensor, input: Tensor) -> Tensor:
    if input.is_complex():
        return function(input)
    covariance = _cov(torch.cov, input)
    if not covariance.ndim:
        return covariance / covariance
    spread = covariance.diagonal().sqrt()
    return (covariance / spread[:, None] / spread).clamp(-1, 1)


def _gradient(
    function: ToTensors,
    input: Tensor,
    *,
    spacing: Any = None,
    dim: int | Sequence[int] | None = None,
    edge_order: int = 1,
) -> Sequence[Tensor]:
    axes = range(input.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    steps = spacing if isinstance(spacing, (list, tuple)) else [1 if spacing is None else spacing] * len(axes)
    if not _has_dynamic_shape(input) or edge_order != 1 or any(isinstance(step, Tensor) for step in steps):
        return function(input, spacing=spacing, dim=dim, edge_order=edge_order)

    def along(axis: int, step: float) -> Tensor:
        last = input.shape[axis] - 1
        places = torch.arange(last + 1, device=input.device)
        before, after = (places - 1).clamp(min=0), (places + 1).clamp(max=last)
        rise = (input.index_select(axis, after) - input.index_select(axis, before)) / step
        return rise / (after - before).view(-1, *[1] * (input.ndim - 1 - axis % input.ndim))

    return tuple(along(axis, step) for axis, step in zip(axes, steps, strict=True))


def _matrix_norm(
    function: ToTensor,
    input: Tensor,
    ord: float | str = "fro",
    dim: Sequence[int] = (-2, -1),
    keepdim: bool = False,
    **options: object,
) -> Tensor:
    if ord not in (2, -2) or options or not _has_dynamic_shape(input):
        return function(input, ord, dim, keepdim, **options)
    values = torch.linalg.svdvals(input.movedim(tuple(dim), (-2, -1)))
    norms = values.amax(-1) if ord == 2 else values.amin(-1)
    return norms[..., None, None].movedim((-2, -1), tuple(dim)) if keepdim else norms


def _least_squares(
    function: ToTensors, input: Tensor, b: Tensor, rcond: float | None = None, *, driver: str | None = None
) -> Sequence[Tensor]:
    """The solution of least norm. Each of LAPACK's drivers leaves some of the other results empty."""
    driver = driver or ("gelsy" if input.device.type == "cpu" else "gels")
    if driver not in ("gels", "gelsy", "gelsd", "gelss"):
        return function(input, b, rcond, driver=driver)
    is_vector = b.ndim == 1 or (b.ndim == input.ndim - 1 and b.shape == input.shape[:-1])
    columns, rcond = b.unsqueeze(-1) if is_vector else b, 0.0 if driver == "gels" else rcond
    solution = torch.linalg.pinv(input, rtol=rcond) @ columns
    residuals, singular_values = (input.new_zeros(0, dtype=input.dtype.to_real()) for _ in range(2))
    rank = input.new_zeros(0, dtype=torch.int64) if driver == "gels" else torch.linalg.matrix_rank(input, rtol=rcond)
    if driver in ("gelsd", "gelss"):
        singular_values = torch.linalg.svdvals(input.detach())
    if driver != "gelsy" and input.shape[-2] > input.shape[-1] and (driver == "gels" or rank.eq(input.shape[-1]).all()):
        residuals = (input @ solution - columns).abs().square().sum(-2)
    fields = (solution.squeeze(-1) if is_vector else solution, residuals, rank, singular_values)
    return torch.return_types.linalg_lstsq(fields)  # type: ignore[attr-defined]


NUMERICS: Overrides = {
    **dict.fromkeys((torch.kron, Tensor.kron), _kron),
    **dict.fromkeys((torch.cov, Tensor.cov), _cov),
    **dict.fromkeys((torch.corrcoef, Tensor.corrcoef), _corrcoef),
    torch.gradient: _gradient,
    torch.linalg.matrix_norm: _matrix_norm,
    torch.linalg.lstsq: _least_squares,
}
