"""Rounding a matrix to integers: a search for the scales, then GPTQ's error compensation (Frantar et al., 2022)."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch

_DAMPING = 0.05  # of the inputs' mean square, added to each one's
_CORRECTED_SHARE = 0.5  # of the least-squares correction, all of which would fit the samples too closely
_SHRINKS = {4: (1.0, 0.96, 0.92, 0.88, 0.84, 0.8, 0.74), 8: (1.0,)}  # of the range that a block's levels span
_PANEL = 64  # columns whose errors reach the later ones in one product
_CHUNK = 1 << 21  # elements that are rounded at a time


@dataclasses.dataclass(frozen=True)
class Grid:
    """The levels: scale * (code - zero), with a scale for each block of a row."""

    bits: int
    block: int
    has_zero_points: bool = False  # without them, zero is the middle code
    taps: int = 0  # where a row meets 8-bit inputs: the places in a convolution's window, or 1 for a product

    def neighbours(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Pairs of columns. Without VNNI, x86 adds each pair's products in 16 bits, so its levels may total 128."""
        order = (
            torch.arange(self.block, device="cpu").view(-1, self.taps).T.flatten()
        )  # channels last, as the kernels have them
        return order[:-1:2], order[1::2]

    @property
    def top(self) -> int:
        return 2**self.bits - 1

    @property
    def stored_bits(self) -> float:
        """For each weight, with its share of a float32 scale and a zero point."""
        return self.bits + (32 + self.bits * self.has_zero_points) / self.block

    @property
    def middle(self) -> int:
        return 2 ** (self.bits - 1)


@dataclasses.dataclass(frozen=True)
class Rounded:
    grid: Grid
    packed: np.ndarray  # uint8 [rows, columns * bits / 8]
    scales: np.ndarray  # float32 [rows, blocks], each exact in the weight's own dtype
    zeros: np.ndarray  # uint8 [rows, blocks]
    input_scales: np.ndarray | None = None  # float32 [columns], by which a product multiplies its input first

    def codes(self, rows: slice = slice(None)) -> np.ndarray:
        packed = self.packed[rows]
        if self.grid.bits == 8:
            return packed
        wide = packed.astype("<u2")
        return ((wide | wide << 4) & 0x0F0F).view(np.uint8)

    def values(self, rows: slice = slice(None)) -> np.ndarray:
        scales = self.scales[rows]
        values = self.codes(rows).reshape(*scales.shape, -1).astype(np.float32)
        values -= self.zeros[rows, :, None]
        values *= scales[..., None]
        values = values.reshape(len(scales), -1)
        return values if self.input_scales is None else values * self.input_scales


def pack(codes: np.ndarray, bits: int) -> np.ndarray:
    """Two 4-bit codes a byte, the first in the low half. Each row starts a byte."""
    if bits == 8:
        return codes
    even = np.pad(codes, [(0, 0), (0, codes.shape[1] % 2)])
    return even[:, ::2] | even[:, 1::2] << 4


@dataclasses.dataclass(frozen=True)
class Compensation:
    """What rounding needs to know of a product's inputs."""

    importance: torch.Tensor  # of each column
    order: torch.Tensor  # of the columns, with the least important last, as nothing makes up for their errors
    carry: torch.Tensor  # in that order; row i has the share of column i's error that each later column takes
    correction: torch.Tensor  # w + w @ correction best undoes the error that the inputs come with

    @classmethod
    def of(cls, originals: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> Compensation | None:
        """None for inputs that say nothing: all zero, or not finite."""
        width = inputs[0].shape[-1]
        moments, drift = torch.zeros(2, width, width, dtype=torch.float32, device="cpu")
        for original, given in zip(originals, inputs, strict=True):
            x = given.reshape(-1, width)
            moments.addmm_(x.T, x)
            if original.shape == given.shape:  # which a size that depends on values may not be
                drift.addmm_((original.reshape(-1, width) - x).T, x)
        mean = moments.diagonal().mean()
        if not (mean > 0 and moments.isfinite().all() and drift.isfinite().all()):
            return None
        moments, drift = moments.double() / mean, drift.double() / mean
        moments.diagonal().add_(_DAMPING)
        order = moments.diagonal().argsort(descending=True, stable=True)
        # The upper Cholesky factor of the inverse, from the factor of the matrix reversed.
        last_first = order.flip(0)
        factor = torch.linalg.cholesky(moments[last_first][:, last_first]).flip(0, 1)
        upper = torch.linalg.solve_triangular(
            factor, torch.eye(width, dtype=factor.dtype, device="cpu"), upper=True
        ).float()
        correction = torch.empty_like(upper)
        correction[:, order] = _CORRECTED_SHARE * drift[:, order].float() @ upper.T @ upper
        return cls(moments.diagonal().float(), order, upper / upper.diagonal()[:, None], correction)


def round_matrix(matrix: np.ndarray, grid: Grid, compensation: Compensation | None = None) -> Rounded:
    """`matrix` has a row for each output."""
    pieces = []
    step = max(1, _CHUNK // matrix.shape[1], 1024 if compensation else 1)
    for start in range(0, len(matrix), step):
        rows = torch.from_numpy(matrix[start : start + step].astype(np.float32, order="C"))
        if compensation is not None:
            rows = rows.addmm(rows, compensation.correction)
        blocks = rows.view(len(rows), -1, grid.block)
        importance = None if compensation is None else compensation.importance.view(-1, grid.block)
        scales, zeros = _search(blocks, grid, importance)
        scales = torch.from_numpy(scales.numpy().astype(matrix.dtype).astype(np.float32))
        divisors = scales.where(scales != 0, 1)
        if compensation is None:
            levels = _balanced(blocks / divisors, grid.taps) if grid.taps > 1 else (blocks / divisors).round_()
            codes = levels.add_(zeros).clamp_(0, grid.top).view_as(rows)
        else:
            codes = _compensated(rows, divisors[..., 0], zeros[..., 0], grid, compensation)
        if grid.taps:
            first, second = grid.neighbours()
            taken = codes[:, first] - grid.middle
            codes[:, second] = codes[:, second].clamp(-taken.clamp(max=0), 2 * grid.middle - taken.clamp(min=0))
        as_bytes = [part.to(torch.uint8).numpy() for part in (codes, zeros[..., 0])]
        pieces.append((pack(as_bytes[0], grid.bits), scales[..., 0].numpy(), as_bytes[1]))
    return Rounded(grid, *map(np.concatenate, zip(*pieces, strict=True)))


def _balanced(exact: torch.Tensor, taps: int) -> torch.Tensor:
    """Rounded so that each window's errors cancel, as neighbouring pixels are alike (SQuant; Guo et al., 2022)."""
    windows = exact.reshape(-1, taps)
    levels = windows.floor()
    rests = windows - levels
    ranks = rests.argsort(-1, descending=True).argsort(-1)
    return levels.add_(ranks < rests.sum(-1, keepdim=True).round()).view_as(exact)


def _search(blocks: torch.Tensor, grid: Grid, importance: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
    """The scale and the zero of each block that leave the least squared error."""
    low, high = blocks.amin(-1, keepdim=True).clamp(max=0), blocks.amax(-1, keepdim=True).clamp(min=0)
    if grid.taps and grid.block > 1:
        first, second = grid.neighbours()
        high = high.maximum((blocks[..., first] + blocks[..., second]).abs().amax(-1, keepdim=True))
    if grid.has_zero_points:
        full = high / grid.top - low / grid.top
        zeros = (-low / full).nan_to_num(0).round().clamp(0, grid.top)
    else:
        # At 4 bits the one extra level below zero counts, so the scale's sign turns it to the largest weight.
        full = torch.maximum(high, -low) / (grid.middle - 1)
        full = torch.where(high > -low, high, low) / -grid.middle if grid.bits == 4 else full
        zeros = torch.full_like(full, grid.middle)
    if len(_SHRINKS[grid.bits]) == 1:
        return full, zeros
    weighted = blocks if importance is None else blocks * importance
    best, most = full, torch.zeros_like(full)
    for shrink in _SHRINKS[grid.bits]:
        levels = (blocks / (full * shrink).where(full != 0, 1)).round_().clamp_(-zeros, grid.top - zeros)
        along = (weighted * levels).sum(-1, keepdim=True)
        levels.square_()
        fitted = along / (levels if importance is None else levels.mul_(importance)).sum(-1, keepdim=True)
        gain = fitted * along  # what the least-squares scale takes off the squared error
        best, most = fitted.where(gain > most, best), gain.where(gain > most, most)
    return best, zeros


def _compensated(
    rows: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor, grid: Grid, compensation: Compensation
) -> torch.Tensor:
    """Round a column at a time, and let the columns that are left make up for its error."""
    order, carry = compensation.order, compensation.carry
    columns, codes = rows.T[order].contiguous(), torch.empty(rows.shape[::-1], dtype=torch.float32, device="cpu")
    steps, lowest = scales.T.contiguous().numpy(), (-zeros).T.contiguous().numpy()
    highest, indices = lowest + grid.top, order.tolist()
    pending, levels = columns.numpy(), codes.numpy()  # NumPy's calls cost less
    for start in range(0, len(columns), _PANEL):
        end = min(start + _PANEL, len(columns))
        for at in range(start, end):
            block, column = indices[at] // grid.block, pending[at]
            column -= (carry[start:at, at] @ columns[start:at]).numpy()
            level = np.minimum(np.maximum(np.rint(column / steps[block]), lowest[block]), highest[block])
            levels[indices[at]] = level - lowest[block]
            column -= level * steps[block]  # now its error
        columns[end:].addmm_(carry[start:end, end:].T, columns[start:end], alpha=-1)
    return codes.T.contiguous()
