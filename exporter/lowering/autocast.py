"""The casts that autocast makes, which a captured graph leaves out."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from exporter.lowering.memory.aliases import Alias
from exporter.torch_internals import computing_fakes, is_autocast_op
from onnx_ops.core import cast
from onnx_ops.core.arguments import leaves, map_leaves
from onnx_ops.core.dtypes import from_torch
from onnx_ops.torch_internals import OpOverload

# Autocast has no rule for these, but has one for the matrix products that they are made of.
_MADE_OF_PRODUCTS = {"einsum", "tensordot", "inner", "linalg_matmul", "linalg_multi_dot", "chain_matmul"}


def active() -> dict[str, torch.dtype]:
    """The autocast dtype of each device type, for an export that is itself called in an autocast block."""
    return {kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)}


def with_casts(
    target: OpOverload, named: dict[str, Any], expected: Any, dtypes: Mapping[str, torch.dtype], fake_mode: Any
) -> dict[str, Any]:
    """Under each of autocast's policies, the floating-point operands take the dtype of the result."""
    result = next((leaf for leaf in leaves(expected) if isinstance(leaf, torch.Tensor)), None)
    if result is None or result.device.type not in dtypes or not _is_eligible(result):
        return named
    if not is_autocast_op(target, result.device.type) and target.overloadpacket.__name__ not in _MADE_OF_PRODUCTS:
        return named

    def converted(leaf: Any) -> Any:
        if not isinstance(leaf, Alias) or not _is_eligible(leaf.fake) or leaf.fake.dtype == result.dtype:
            return leaf
        with computing_fakes(fake_mode):
            fake = leaf.fake.to(result.dtype)
        return Alias.fresh(cast(leaf.read(), from_torch(result.dtype)), fake)

    return map_leaves(converted, named)


def _is_eligible(fake: torch.Tensor) -> bool:
    return fake.is_floating_point() and fake.dtype != torch.float64
