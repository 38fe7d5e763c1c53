"""Which of an op's checks of its sizes a file has to make with a guard."""

from __future__ import annotations

import torch

from exporter.program import expressions as ex
from exporter.program.expressions import Expr
from exporter.program.symbols import implies
from onnx_ops.torch_internals import OpOverload, schema_of

_RAISING = {"matmul", "mm", "bmm", "addmm", "baddbmm", "linear", "conv1d", "conv2d", "conv3d", "topk"}
_RAISING |= {"scaled_dot_product_attention"}
# Where two sizes are taken for equal, these may be left out of the graph.
_RAISING_ON_ONE_SIZE = {"view", "reshape", "unflatten", "expand", "expand_as"}
_ANSWERING_WHEN_EMPTY = {"max", "min", "amax", "amin", "aminmax"}


def needs_guard(target: OpOverload, condition: Expr) -> bool:
    """Not if the op's node raises too, nor just to turn away an empty input."""
    name = target.overloadpacket.__name__
    is_pointwise = torch.Tag.pointwise in target.tags and not schema_of(target).is_mutable
    if is_pointwise or name in _RAISING or (name in _RAISING_ON_ONE_SIZE and len(condition.symbols) == 1):
        return False
    if name == "select" and not condition.symbols <= condition.table.example_axes.keys():
        return False  # it raises too, unless its result goes unused
    not_empty = ex.both(*(axis >= 1 for axis in condition.symbols if axis in condition.table.example_axes))
    return name in _ANSWERING_WHEN_EMPTY or not implies(not_empty, condition)
