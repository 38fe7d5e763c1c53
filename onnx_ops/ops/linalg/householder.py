"""Householder reflections and the QR factorization, with LAPACK's signs."""

from typing import Any

from onnx_ops.core import Size, Tensor, aten, op
from onnx_ops.core.complex import partwise
from onnx_ops.ops.linalg.matrices import (
    adjoint,
    as_row,
    column,
    conj,
    greatest,
    grid,
    identity,
    is_zero,
    iterate,
    leading,
    lowers_in_float64,
    nonzero,
    real,
    row,
    shorter_side,
    squared_modulus,
    taxicab,
    total,
    triangle,
    where,
    zeros,
)


def _reflect(target: Tensor, direction: Tensor, tau: Tensor) -> Any:
    return target - (direction * tau) * (adjoint(direction) @ target)


@lowers_in_float64(aten.geqrf)
def geqrf(matrix: Tensor) -> list[Any]:
    """R, with the direction of each reflection below its diagonal; and their factors."""
    rows, columns = grid(matrix)

    def eliminate(k: Size, work: Tensor, taus: Tensor) -> list[Any]:
        lead, on_diagonal = where(rows < k, 0, column(work, k)), op.Equal(rows, k)
        head, scale = row(lead, k), nonzero(greatest(taxicab(lead), -2))
        length = op.Sqrt(total(squared_modulus(lead / scale), -2)) * scale
        settled = is_zero(greatest(taxicab(where(on_diagonal, lead - real(lead), lead)), -2))
        negative = (real(head) < 0) | (1 / real(head) < 0)  # -0.0 too
        image = where(negative ^ settled, length, -length)
        tau = (image - head) / nonzero(image)
        direction = where(on_diagonal, 1, lead / nonzero(head - image))
        stored = where(op.Equal(columns, k) & (rows >= k), where(on_diagonal, image, direction), work)
        reflected = where(columns > k, _reflect(work, direction, conj(tau)), stored)
        return [reflected, where(op.Equal(columns, k), tau, taus)]

    count, taus = shorter_side(matrix), zeros([*matrix.sizes()[:-2], 1, matrix.size(-1)], matrix.dtype)
    packed, taus = iterate(count, [matrix, taus], eliminate, unroll=False)
    return [packed, leading(partwise(op.Squeeze, taus, [-2]), -1, count)]


@lowers_in_float64(aten.ormqr)
def ormqr(packed: Tensor, taus: Tensor, other: Tensor, left: bool = True, transposed: bool = False) -> Any:
    """The product of another matrix with the Q that these reflections make."""
    if not left:
        return adjoint(ormqr(packed, taus, adjoint(other), True, not transposed))
    rows, count, factors = grid(packed)[0], taus.size(-1), as_row(conj(taus) if transposed else taus)

    def apply(step: Size, product: Tensor) -> list[Any]:
        k = step if transposed else count - 1 - step
        direction = where(rows > k, column(packed, k), op.Equal(rows, k).to(real(packed).dtype))
        return [_reflect(product, direction, column(factors, k))]

    return iterate(count, [other], apply, unroll=False)[0]


@lowers_in_float64(aten.linalg_householder_product)
def householder_product(packed: Tensor, taus: Tensor) -> Any:
    return ormqr(packed, taus, identity(packed))


@lowers_in_float64(aten.linalg_qr)
def qr(matrix: Tensor, mode: str) -> list[Any]:
    packed, taus = geqrf(matrix)
    count = matrix.size(-2) if mode == "complete" else shorter_side(matrix)
    basis = zeros([0], matrix.dtype) if mode == "r" else ormqr(packed, taus, identity(matrix, columns=count))
    return [basis, triangle(leading(packed, -2, count), upper=True)]
