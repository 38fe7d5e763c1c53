"""Running an op for real at given sizes, where fake tensors cannot be trusted."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence

import torch

from exporter.capture.weights import type_of
from exporter.isolation.silence import warnings_ignored
from exporter.program.device_asserts import check_operands_on_gpu
from exporter.program.statements import variables_in
from exporter.program.symbols import sample
from exporter.program.tensors import TensorType, Variable, dense_strides
from exporter.torch_internals import untraced
from onnx_ops.core.arguments import leaves, map_leaves
from onnx_ops.torch_internals import OpOverload, schema_of

_LARGEST_PROBE = 2**24  # elements
_NOT_REPEATABLE = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


@functools.cache
def _can_be_run(target: OpOverload, *, at_other_sizes: bool) -> bool:
    name = target.overloadpacket.__name__
    if at_other_sizes and (name.startswith(("_", "native_", "cudnn_", "mkldnn_")) or "batch_norm" in name):
        return False  # these trust their callers to have checked the sizes
    if any("pivots" in argument.name for argument in schema_of(target).arguments):
        return False  # on made-up pivots, LAPACK writes out of bounds
    return target.namespace in ("aten", "prims") and torch.Tag.nondeterministic_seeded not in target.tags


def _run_concrete(target: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
    """The leaves of the results, with a type for each tensor. Raises what the op raises."""

    def real(leaf: object) -> object:
        if not isinstance(leaf, Variable):
            return sample(leaf)
        shape, strides = ([max(sample(n), 0) for n in numbers] for numbers in (leaf.shape, leaf.type.strides))
        extent = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
        fill = int(leaf.dtype.is_floating_point)  # a valid index, and a valid divisor
        return torch.full([extent], fill, dtype=leaf.dtype, device=leaf.type.device).as_strided(shape, strides)

    with untraced(), warnings_ignored():
        real_args, real_kwargs = map_leaves(real, [args, dict(kwargs)])
        check_operands_on_gpu(target, real_args, real_kwargs)
        results = leaves(target(*real_args, **real_kwargs))
        return [type_of(result) if isinstance(result, torch.Tensor) else result for result in results]


def correct_strides(target: OpOverload, args: Sequence[object], kwargs: Mapping[str, object], results: object) -> None:
    """Fake tensors lay out a few results unlike eager, such as those of `roll` on a transposed input.

    That decides whether a later `reshape` aliases, and what `as_strided` reads.
    """
    operands = variables_in([args, kwargs])
    if all(operand.type.strides == dense_strides(operand.shape) for operand in operands):
        return
    storages = {operand.storage for operand in operands}
    fresh = [result for result in variables_in(results) if result.storage not in storages]
    is_safe = _can_be_run(target, at_other_sizes=not all(operand.type.is_static for operand in operands))
    is_pure = is_safe and not schema_of(target).is_mutable and _NOT_REPEATABLE.isdisjoint(target.tags)
    if (
        not fresh
        or not is_pure
        or max(math.prod(map(sample, tensor.shape)) for tensor in operands + fresh) > _LARGEST_PROBE
    ):
        return
    try:
        probed = _run_concrete(target, args, kwargs)
    except Exception:  # these elements are not valid for the op, so the fake strides have to do
        return
    for result, real in zip(leaves(results), probed, strict=False):
        if result in fresh and isinstance(real, TensorType) and _is_laid_out_otherwise(result.type, real):
            result.type = result.type._replace(strides=dense_strides(result.shape, real.memory_order()), offset=0)


def _is_laid_out_otherwise(fake: TensorType, real: TensorType) -> bool:
    if tuple(map(sample, fake.shape)) != real.shape or 0 in real.shape or not real.is_dense():
        return False
    return any(
        size != 1 and sample(ours) != theirs
        for size, ours, theirs in zip(real.shape, fake.strides, real.strides, strict=True)
    )
