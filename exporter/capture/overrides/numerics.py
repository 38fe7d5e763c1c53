"""Numerical routines spelled out in simpler ops, as PyTorch would fix a dynamic size or read a tensor's values."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch


def _has_dynamic_shape(tensor: torch.Tensor) -> bool:
    return any(isinstance(size, torch.SymInt) for size in tensor.shape)


def _kron(_: Any, input: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    rank = max(input.ndim, other.ndim)
    outer, inner = ((1,) * (rank - factor.ndim) + tuple(factor.shape) for factor in (input, other))
    blocks = input.reshape([n for size in outer for n in (size, 1)]) * other.reshape(
        [n for size in inner for n in (1, size)]
    )
    return blocks.reshape([first * second for first, second in zip(outer, inner, strict=True)])


def _cov(
    function: Callable[..., Any],
    input: torch.Tensor,
    *,
    correction: int = 1,
    fweights: torch.Tensor | None = None,
    aweights: torch.Tensor | None = None,
) -> torch.Tensor:
    """PyTorch's version reads a tensor to decide on a warning."""
    if input.ndim > 2:
        return function(input, correction=correction, fweights=fweights, aweights=aweights)
    rows, given = torch.atleast_2d(input), [one for one in (fweights, aweights) if one is not None]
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


def _corrcoef(function: Callable[..., Any], input: torch.Tensor) -> torch.Tensor:
    if input.is_complex():
        return function(input)
    covariance = _cov(torch.cov, input)
    if not covariance.ndim:
        return covariance / covariance
    spread = covariance.diagonal().sqrt()
    return (covariance / spread[:, None] / spread).clamp(-1, 1)


def _gradient(
    function: Callable[..., Any], input: torch.Tensor, *, spacing: Any = None, dim: Any = None, edge_order: int = 1
) -> tuple[torch.Tensor, ...]:
    axes = range(input.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    steps = spacing if isinstance(spacing, (list, tuple)) else [1 if spacing is None else spacing] * len(axes)
    if not _has_dynamic_shape(input) or edge_order != 1 or any(isinstance(step, torch.Tensor) for step in steps):
        return function(input, spacing=spacing, dim=dim, edge_order=edge_order)

    def along(axis: int, step: float) -> torch.Tensor:
        last = input.shape[axis] - 1
        places = torch.arange(last + 1, device=input.device)
        before, after = (places - 1).clamp(min=0), (places + 1).clamp(max=last)
        rise = (input.index_select(axis, after) - input.index_select(axis, before)) / step
        return rise / (after - before).view(-1, *[1] * (input.ndim - 1 - axis % input.ndim))

    return tuple(along(axis, step) for axis, step in zip(axes, steps, strict=True))


def _matrix_norm(
    function: Callable[..., Any],
    input: torch.Tensor,
    ord: Any = "fro",
    dim: Any = (-2, -1),
    keepdim: bool = False,
    **options: Any,
) -> torch.Tensor:
    if ord not in (2, -2) or options or not _has_dynamic_shape(input):
        return function(input, ord, dim, keepdim, **options)
    values = torch.linalg.svdvals(input.movedim(tuple(dim), (-2, -1)))
    norms = values.amax(-1) if ord == 2 else values.amin(-1)
    return norms[..., None, None].movedim((-2, -1), tuple(dim)) if keepdim else norms


def _least_squares(
    function: Callable[..., Any],
    input: torch.Tensor,
    b: torch.Tensor,
    rcond: float | None = None,
    *,
    driver: Any = None,
) -> Any:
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


NUMERICS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((torch.kron, torch.Tensor.kron), _kron),
    **dict.fromkeys((torch.cov, torch.Tensor.cov), _cov),
    **dict.fromkeys((torch.corrcoef, torch.Tensor.corrcoef), _corrcoef),
    torch.gradient: _gradient,
    torch.linalg.matrix_norm: _matrix_norm,
    torch.linalg.lstsq: _least_squares,
}
