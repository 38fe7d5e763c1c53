"""Giving traced results the strides that eager gives them.

Fake tensors lay out a few results differently, such as those of `roll` and `batch_norm` on a transposed input. That
decides whether a later `reshape` aliases and what `as_strided` reads. So an op with an input that is not contiguous is
also run once on real tensors, and its traced result is restrided if the two disagree.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from exporter.capture.symbols import SYMBOLIC
from exporter.capture.torch_hooks import untraced
from exporter.torch_internals import example_size, share_storage
from onnx_ops.core.arguments import leaves, map_leaves
from onnx_ops.torch_internals import OpOverload, schema_of

_LARGEST_PROBE = 2**24  # elements
_NOT_REPEATABLE = {torch.Tag.nondeterministic_seeded, torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


class _Layout(NamedTuple):
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: torch.Tensor) -> _Layout:
        return cls(_numbers(tensor.shape), _numbers(tensor.stride()), tensor.dtype, tensor.device)

    def order(self) -> list[int]:
        """The axes longer than 1, from the innermost in memory."""
        return sorted((axis for axis, size in enumerate(self.sizes) if size > 1), key=self.strides.__getitem__)

    def is_row_major(self) -> bool:
        return list(self.strides) == _dense_strides(self.sizes, range(len(self.sizes))[::-1])

    def tensor(self) -> torch.Tensor:
        extent = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(self.sizes, self.strides, strict=True))
        fill = int(self.dtype.is_floating_point)  # a valid index, and a valid divisor
        return torch.full([extent], fill, dtype=self.dtype, device=self.device).as_strided(self.sizes, self.strides)


class StrideCorrection:
    def __init__(self) -> None:
        self._probed: dict[str, list[_Layout | None]] = {}

    def __call__(self, target: Any, args: Any, kwargs: Any, results: Any) -> Any:
        if not _can_be_probed(target):
            return results
        tensors = [leaf for leaf in leaves([args, kwargs]) if isinstance(leaf, torch.Tensor)]
        try:
            layouts = {id(tensor): _Layout.of(tensor) for tensor in tensors}
            if all(layout.is_row_major() for layout in layouts.values()):
                return results
            arguments = map_leaves(lambda leaf: _Described(layouts.get(id(leaf)) or _concrete(leaf)), [args, kwargs])
            fakes = [_Layout.of(leaf) if isinstance(leaf, torch.Tensor) else None for leaf in leaves(results)]
        except (_DependsOnData, RuntimeError):  # or it has no strides
            return results
        if any(
            torch.Size(layout.sizes).numel() > _LARGEST_PROBE for layout in (*layouts.values(), *filter(None, fakes))
        ):
            return results
        key = f"{target}{arguments}"
        if key not in self._probed:
            self._probed[key] = _probe(target, arguments)
        if len(self._probed[key]) != len(fakes):
            return results
        corrected = (
            _restrided(leaf, real) if fake and real and _disagree(fake, real) and not _aliases(leaf, tensors) else leaf
            for leaf, fake, real in zip(leaves(results), fakes, self._probed[key], strict=True)
        )
        nested = map_leaves(lambda _: next(corrected), results)
        return type(results)(nested) if isinstance(results, (list, tuple)) else nested


class _DependsOnData(Exception):
    pass


class _Described:
    """An argument of a probe; not a tuple, so that it stays one leaf."""

    def __init__(self, content: Any) -> None:
        self.content = content

    def __repr__(self) -> str:
        return repr(self.content)

    def real(self) -> Any:
        return self.content.tensor() if isinstance(self.content, _Layout) else self.content


@functools.cache
def _can_be_probed(target: Any) -> bool:
    if not isinstance(target, OpOverload) or target.namespace not in ("aten", "prims"):
        return False
    if any("pivots" in argument.name for argument in schema_of(target).arguments):
        return False  # on made-up pivots, LAPACK writes out of bounds
    returns = schema_of(target).returns
    is_fresh = all(result.alias_info is None for result in returns) and not schema_of(target).is_mutable
    return (
        is_fresh and any("Tensor" in str(result.type) for result in returns) and _NOT_REPEATABLE.isdisjoint(target.tags)
    )


def _concrete(leaf: Any) -> Any:
    if isinstance(leaf, SYMBOLIC) and (leaf := example_size(leaf)) is None:
        raise _DependsOnData
    return leaf


def _numbers(sizes: Sequence[Any]) -> tuple[int, ...]:
    return tuple(map(_concrete, sizes))


def _probe(target: OpOverload, arguments: Any) -> list[_Layout | None]:
    with untraced():
        try:
            args, kwargs = map_leaves(_Described.real, arguments)
            results = list(leaves(target(*args, **kwargs)))
        except Exception:  # these elements are not valid for the op, so the fake strides have to do
            return []
        return [_Layout.of(result) if isinstance(result, torch.Tensor) else None for result in results]


def _disagree(fake: _Layout, real: _Layout) -> bool:
    dense = _dense_strides(real.sizes, real.order())
    is_dense = all(real.strides[axis] == dense[axis] for axis in real.order())
    differ = fake.sizes == real.sizes and any(fake.strides[axis] != real.strides[axis] for axis in real.order())
    return is_dense and differ and 0 not in real.sizes


def _aliases(result: torch.Tensor, inputs: Sequence[torch.Tensor]) -> bool:
    return any(share_storage(result, tensor) for tensor in inputs)


def _restrided(fake: torch.Tensor, real: _Layout) -> torch.Tensor:
    innermost_first = sorted(range(fake.ndim), key=lambda axis: (real.strides[axis], real.sizes[axis] > 1, -axis))
    return torch.ops.prims.copy_strided.default(fake, _dense_strides(fake.shape, innermost_first))


def _dense_strides(sizes: Sequence[Any], innermost_first: Sequence[int]) -> list[Any]:
    strides, step = [1] * len(sizes), 1
    for axis in innermost_first:
        strides[axis], step = step, step * sizes[axis]
    return strides
