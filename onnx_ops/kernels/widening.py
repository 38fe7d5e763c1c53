"""Choosing the dtypes in which a node runs when its own have no kernel."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from onnx_ops.kernels.floats import HALVES
from onnx_ops.kernels.registry import Binding, Operator, Provider

T = ir.DataType

# Every value of the key is a value of these, cheapest first.
_WIDER = {
    T.BOOL: (T.UINT8, T.INT32, T.INT64, T.FLOAT),
    T.UINT8: (T.INT32, T.INT64),
    T.INT8: (T.INT32, T.INT64),
    T.UINT16: (T.INT32, T.INT64),
    T.INT16: (T.INT32, T.INT64),
    T.UINT32: (T.INT64,),
    T.INT32: (T.INT64,),
    **dict.fromkeys([T.FLOAT8E4M3FN, T.FLOAT8E4M3FNUZ, T.FLOAT8E5M2, T.FLOAT8E5M2FNUZ], (T.FLOAT,)),
    T.FLOAT16: (T.FLOAT,),
    T.BFLOAT16: (T.FLOAT,),
    T.FLOAT: (T.DOUBLE,),
}


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


MOVING = _ops(
    "Compress Concat DepthToSpace Expand Flatten Gather GatherElements GatherND Identity Pad Reshape "
    "ReverseSequence Slice SpaceToDepth Split Squeeze Tile Transpose Trilu Unsqueeze Where"
)
# These compute no new numbers, so integers pass through a float that holds them, and results need no rounding.
SELECTING = MOVING | _ops(
    "ArgMax ArgMin Clip ConstantOfShape Equal EyeLike GlobalMaxPool Greater GreaterOrEqual Less LessOrEqual Max "
    "MaxPool MaxUnpool Min NonZero OneHot ReduceMax ReduceMin Relu Shape Size TopK Unique"
)
# These give the same bits in uint64 and in int64.
_SIGNLESS = MOVING | _ops("CumSum Einsum Equal Neg NonZero")
# The CPU kernels of these compare the low halves of int64 as signed, which misorders values from 2**31.
_MISORDERING = _ops("Clip Max Min ReduceMax ReduceMin Sign")
# The integer types of these decide where they saturate.
_QUANTIZED = _ops(
    "ConvInteger DequantizeLinear DynamicQuantizeLinear MatMulInteger QLinearConv QLinearMatMul QuantizeLinear"
)

# Kernels that are registered and then fail when they run, by op and `reduction` attribute.
_FAILING: dict[tuple[str, str, str], frozenset[T]] = {
    **{("cpu", op, ""): frozenset({T.DOUBLE}) for op in ("GRU", "LSTM")},
    **{("cpu", op, ""): frozenset({T.BOOL}) for op in ("ReduceMax", "ReduceMin")},  # on an empty axis
    **{
        (provider, op, reduction): failing
        for op in ("ScatterElements", "ScatterND")
        for reduction in ("add", "mul", "max", "min")
        for provider, failing in (("cpu", HALVES | {T.BOOL}), ("cuda", frozenset({T.BFLOAT16, T.BOOL})))
    },
}
# ONNX Runtime expands a function that has no kernel. These expand to ops that all have float64 kernels.
_EXPAND_IN_DOUBLE = frozenset({"CenterCropPad", "NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss", "Swish"})


@dataclasses.dataclass(frozen=True)
class Form:
    """An operator, with the attribute on which its kernels' dtypes depend."""

    operator: Operator
    reduction: str = ""

    def runs_on(self, providers: Sequence[Provider], binding: Binding) -> bool:
        return self.operator.accepts(binding) and all(self._has_kernel(provider, binding) for provider in providers)

    def _has_kernel(self, provider: Provider, binding: Binding) -> bool:
        operator = self.operator
        if binding.get("T") in _FAILING.get((provider, operator.name, self.reduction), ()):
            return False
        if not operator.kernels(provider) and not operator.kernels("cpu"):
            return self.expands_on(provider, binding)
        return operator.runs_on(provider, binding)

    def expands_on(self, provider: Provider, binding: Binding) -> bool:
        """Whether ONNX Runtime can run the op as the function that defines it."""
        floats = {T.FLOAT, T.FLOAT16} if provider == "cuda" else {T.FLOAT}
        if provider == "cuda" or self.operator.name in _EXPAND_IN_DOUBLE:
            floats.add(T.DOUBLE)
        usable = all(dtype in floats or not dtype.is_floating_point() for dtype in binding.values())
        return self.operator.is_function and usable

    def choose(self, binding: Binding, providers: Sequence[Provider], *, exact: bool = True) -> Binding | None:
        """The cheapest dtypes that run on all of these providers."""
        options = [list(enumerate(self._stand_ins(dtype, exact))) for dtype in binding.values()]
        for choice in sorted(itertools.product(*options), key=lambda choice: sum(cost for cost, _ in choice)):
            candidate = dict(zip(binding, (dtype for _, dtype in choice), strict=True))
            if self.runs_on(providers, candidate):
                return candidate
        return None

    def _stand_ins(self, dtype: T, exact: bool) -> Iterator[T]:
        name = self.operator.name
        yield dtype
        if name in _QUANTIZED and not dtype.is_floating_point():
            return
        if dtype != T.UINT32 or name not in _MISORDERING:
            # Sums of booleans would wrap at 256.
            yield from (wider for wider in _WIDER.get(dtype, ()) if wider != T.UINT8 or name in SELECTING)
        if dtype == T.UINT64 and name in _SIGNLESS:
            yield T.INT64
        if dtype.is_integer() and name in SELECTING and dtype.bitwidth <= 32:
            yield T.FLOAT if dtype.bitwidth <= 16 else T.DOUBLE
        if not exact and (dtype.is_integer() or dtype == T.DOUBLE):
            yield from (T.DOUBLE, T.FLOAT)
