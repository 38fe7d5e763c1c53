"""Everything that a lowering is written with. Op families import from here."""

import torch
from onnxscript import opset23 as op

from onnx_ops.core.building import (
    END,
    arange,
    axis_of,
    cast,
    constant,
    emit,
    expand,
    flatten,
    full,
    full_like,
    move_axis,
    narrow,
    opset_version,
    permute,
    positions,
    reshape,
    same_size,
    squeeze,
    static,
    unsqueeze,
)
from onnx_ops.core.complex import Complex, SameKind, Tensor, partwise, to_parts
from onnx_ops.core.control import branch, loop
from onnx_ops.core.dtypes import BFLOAT16, BOOL, DOUBLE, FLOAT, FLOAT16, INT8, INT16, INT32, INT64, UINT8, DType
from onnx_ops.core.promotion import Promotion
from onnx_ops.core.registry import ComplexRule, lowers
from onnx_ops.core.values import Scalar, Size, Value, largest, smallest, volume
from onnx_ops.errors import Unsupported

aten, prims = torch.ops.aten, torch.ops.prims
COMMON, INT_TO_FLOAT = Promotion.COMMON, Promotion.INT_TO_FLOAT
PARTWISE, AS_WELL, ONLY = ComplexRule.PARTWISE, ComplexRule.AS_WELL, ComplexRule.ONLY
