"""Make an input of another shape from the example, keeping what is likely to make it valid."""

from __future__ import annotations

import operator
import zlib
from collections.abc import Sequence

import torch

Shrinkage = Sequence[tuple[int, int]]  # the old and the new size of every axis that got smaller

_LARGE = 1 << 20  # elements


def resized(name: str, example: torch.Tensor, shape: Sequence[int], shrunk: Shrinkage, cautious: bool) -> torch.Tensor:
    """The example stretched to `shape`, in the example's layout.

    Stretching keeps ids in the vocabulary and padding at its end of a mask. The elements that it repeats are then
    varied, so that a mix-up of rows shows, unless `cautious`.
    """
    if list(shape) == list(example.shape) and (example.is_floating_point() or example.is_complex() or not shrunk):
        return example
    generator = generator_for(name, shape)
    source = _thinned(example.detach(), shape).cpu()
    if source.is_floating_point() and source.numel() > _LARGE and all(map(operator.le, shape, source.shape)):
        return laid_out_like(example, _stretched(source, shape)[0])  # nothing repeats, so nothing need be varied
    source = source if source.is_complex() else source.to(torch.float64 if source.is_floating_point() else torch.int64)
    if not source.numel():
        source = _invented(name, source, shape, generator)
    values, repeated = _stretched(source, shape)
    if not values.numel():
        return example.new_empty(shape)
    if source.is_floating_point() or source.is_complex():
        values = values if cautious else values.where(~repeated, _jittered(values, source, generator))
    elif example.dtype == torch.bool or (source.min() >= 0 and source.max() <= 1 and ("mask" in name or not cautious)):
        values = _as_mask(values, source, add_padding="mask" in name and not cautious)
    else:
        values = _within(values if cautious else _varied_integers(values, source, repeated, generator), source, shrunk)
    return laid_out_like(example, values)


def generator_for(name: str, shape: Sequence[int]) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(ascii((name, *shape)).encode()))


def _thinned(example: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """A large example without the elements that a smaller shape has no room for, which spares converting them."""
    for axis, (old, new) in enumerate(zip(example.shape, shape, strict=True)):
        if example.numel() > _LARGE and 0 < 2 * new <= old:
            example = example[(*[slice(None)] * axis, slice(None, None, old // new))]
    return example


def _invented(name: str, empty: torch.Tensor, shape: Sequence[int], generator: torch.Generator) -> torch.Tensor:
    if empty.is_floating_point() or empty.is_complex():
        return torch.randn(shape, dtype=empty.dtype, generator=generator, device="cpu")
    return empty.new_full(shape, int("mask" in name))


def _stretched(source: torch.Tensor, shape: Sequence[int]) -> tuple[torch.Tensor, torch.Tensor]:
    """Nearest neighbours at the new shape, and which of them repeat an earlier element."""
    repeated = torch.zeros(shape, dtype=torch.bool, device="cpu")
    for axis, (old, new) in enumerate(zip(source.shape, shape, strict=True)):
        if old != new:
            index = torch.linspace(0, old - 1, new, dtype=torch.float64, device="cpu").round().long()
            source = source.index_select(axis, index)
            repeated.movedim(axis, -1)[..., 1:] |= index.diff() == 0
    return source, repeated


def _jittered(values: torch.Tensor, source: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Other numbers within the example's range, without ties. Zeros stay, and so does a mask, which has two values."""
    noise = torch.rand(values.shape, generator=generator, device="cpu")
    scaled = values * (0.5 + noise)
    if source.is_complex():
        return scaled
    finite = source[source.isfinite()]
    if not len(finite) or ((finite == finite.min()) | (finite == finite.max())).all() or _is_sorted(source):
        return values
    inside = (scaled >= finite.min()) & (scaled <= finite.max())
    return scaled.where(inside | ~values.isfinite(), values + (finite.mean() - values) * noise / 2)


def _as_mask(values: torch.Tensor, source: torch.Tensor, add_padding: bool) -> torch.Tensor:
    if values.dim() == 0 or values.shape == source.shape:
        return values
    if source.any(-1).all():
        values[..., -1] |= ~values.bool().any(-1)
    if add_padding and values.dim() == 2 and min(values.shape) > 1 and values.all():
        values[-1, -max(values.shape[1] // 3, 1) :] = 0  # or a file that ignores the mask would pass
    return values


def _varied_integers(
    values: torch.Tensor, source: torch.Tensor, repeated: torch.Tensor, generator: torch.Generator
) -> torch.Tensor:
    if values.shape == source.shape:
        return values
    if source.shape[-1] > 1 and (source.diff() == 1).all():  # positions
        return values[..., :1] + torch.arange(values.shape[-1], device="cpu")
    low, high = int(source.min()), int(source.max())
    if _is_sorted(source) or not 0 <= high - low < 1 << 24:
        return values
    # Values that the example lacks come first, so that distinct indices stay distinct while they can.
    pool = low + torch.randperm(high - low + 1, generator=generator, device="cpu")
    pool = pool[torch.isin(pool, source).int().argsort(stable=True)]
    pool = pool if (source == 0).any() else pool[pool != 0]  # it may be a divisor
    pool = pool if low >= 0 or (source < 0).float().mean() > 0.25 else pool[pool >= 0]  # -100 marks an ignored label
    return values.masked_scatter(repeated, pool[torch.arange(values.numel(), device="cpu") % len(pool)])


def _within(values: torch.Tensor, source: torch.Tensor, shrunk: Shrinkage) -> torch.Tensor:
    """Integers that may be indices into a shrunk axis, or lengths along it, made to fit its new size."""
    for old, new in shrunk:
        if source.max() <= old:
            values = values.clamp(max=new - int(source.max() < old))
            values = values.clamp(min=-new) if source.min() >= -old else values
    return values


def _is_sorted(source: torch.Tensor) -> bool:
    return source.dim() > 0 and source.shape[-1] > 1 and bool((source.diff() >= 0).all())


def laid_out_like(example: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """The values with the example's dtype, device, order of axes in memory, gaps and broadcast axes."""
    values = values.to(example.device, example.dtype)
    if example.is_contiguous():
        return values.contiguous()
    shape, strides, old_extent, extent = values.shape, [0] * values.dim(), 1, 1
    for axis in sorted(range(example.dim()), key=lambda axis: (example.stride(axis), example.shape[axis])):
        if example.stride(axis) == 0:
            values = values.narrow(axis, 0, 1)
        else:
            strides[axis] = extent * -(-example.stride(axis) // old_extent)
            old_extent, extent = example.stride(axis) * example.shape[axis], strides[axis] * shape[axis]
    return values.new_empty_strided(values.shape, strides).copy_(values).expand(shape)
