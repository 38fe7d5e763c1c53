"""Which function lowers which op, and the conventions under which it is called."""

from __future__ import annotations

import dataclasses
import enum
import functools
import importlib
import math
import pkgutil
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, TypeVar

import torch

from onnx_ops.core.arguments import Named, formals_of, leaves, map_leaves, unbind
from onnx_ops.core.building import cast
from onnx_ops.core.complex import Complex
from onnx_ops.core.dtypes import FLOAT, FLOAT16, HALVES, PART_OF, DType
from onnx_ops.core.promotion import Promotion
from onnx_ops.core.values import Value
from onnx_ops.torch_internals import OpOverload, OpOverloadPacket

Function = TypeVar("Function", bound=Callable[..., object])


class ComplexRule(enum.Enum):
    PARTWISE = enum.auto()  # the function is linear or only moves elements, so it runs on each part in turn
    AS_WELL = enum.auto()  # the function takes real and complex tensors alike
    ONLY = enum.auto()  # the function is for complex calls, and another one takes the real ones


@dataclasses.dataclass(frozen=True)
class Lowering:
    function: Callable[..., Any]
    promote: Promotion | None
    operands: Sequence[str] | None
    widen: bool
    complex: ComplexRule | None

    def __call__(self, target: OpOverload, named: Named) -> Any:
        """Lower one call. `named` holds values for tensors and dynamic numbers, and ONNX types for dtypes."""
        narrow = None
        if self.promote is not None:
            named, narrow = self._promoted(target, named, self.promote)
        elif self.widen:
            narrow = next((leaf.dtype for leaf in leaves(named) if _has_dtype_in(leaf, HALVES)), None)
            named = map_leaves(lambda leaf: leaf.to(FLOAT) if _has_dtype_in(leaf, HALVES) else leaf, named)
        if self.complex is ComplexRule.PARTWISE and is_complex_call(named):
            return _join(*(self._run(target, _part(named, part)) for part in ("real", "imag")))
        result = self._run(target, named)
        if narrow is None or named.get("dtype") is not None:
            return result
        return map_leaves(lambda leaf: leaf.to(narrow) if _has_dtype_in(leaf, {FLOAT}) else leaf, result)

    def _run(self, target: OpOverload, named: Named) -> Any:
        args, kwargs = unbind(target, named)
        return self.function(*args, **kwargs)

    def _promoted(self, target: OpOverload, named: Named, promotion: Promotion) -> tuple[Named, DType | None]:
        """The arguments with their operands in one dtype, and the half type to round back to, if any."""
        names = self.operands or [formal.name for formal in formals_of(target) if formal.is_operand]
        operands = {name: named[name] for name in names if named.get(name) is not None}
        dtype = promotion.dtype_for(leaves(operands))
        widen = (self.widen and dtype in HALVES) or (dtype == FLOAT16 and any(map(_beyond_half, leaves(operands))))
        promoted = map_leaves(lambda operand: cast(operand, FLOAT if widen else dtype), operands)
        return {**named, **promoted}, dtype if widen else None


_LOWERINGS: dict[tuple[str, bool], Lowering] = {}


def lowers(
    *targets: OpOverload | OpOverloadPacket | str,
    promote: Promotion | None = None,
    operands: Sequence[str] | None = None,
    widen: bool = False,
    complex: ComplexRule | None = None,
) -> Callable[[Function], Function]:
    """Register a function as the meaning of these ops. Their in-place and `out=` forms follow from it.

    Args:
        targets: Overloads, or packets for all their overloads, or their names where the op may be absent.
        promote: Casts the operands to one dtype first, numbers included.
        operands: Their names; by default the positional tensors and scalars that have no default value.
        widen: Computes float16 and bfloat16 in float32, and rounds once at the end, as eager does.
        complex: How complex calls are served. Without it they go to PyTorch's decomposition.
    """

    def register(function: Function) -> Function:
        kinds = {None: [False], ComplexRule.ONLY: [True]}.get(complex, [False, True])
        for key in ((str(target), kind) for target in targets for kind in kinds):
            if key in _LOWERINGS:
                raise ValueError(f"{key[0]} already has a lowering")
            _LOWERINGS[key] = Lowering(function, promote, operands, widen, complex)
        return function

    return register


@functools.cache
def registered() -> Mapping[tuple[str, bool], Lowering]:
    """Every lowering, by the name of its op and whether it takes complex calls."""
    families = importlib.import_module("onnx_ops.ops")
    for family in pkgutil.walk_packages(families.__path__, "onnx_ops.ops."):
        importlib.import_module(family.name)
    return _LOWERINGS


def find_lowering(target: OpOverload, *, complex: bool = False) -> Lowering | None:
    name = str(target)
    return registered().get((name, complex)) or registered().get((name.rpartition(".")[0], complex))


def is_complex_call(named: Named) -> bool:
    return any(
        isinstance(leaf, (Complex, complex)) or (isinstance(leaf, DType) and leaf in PART_OF) for leaf in leaves(named)
    )


def _has_dtype_in(leaf: object, dtypes: Container[DType]) -> bool:
    return isinstance(leaf, Value) and leaf.dtype in dtypes


def _beyond_half(operand: object) -> bool:
    """Whether a number would overflow float16 or lose its precision there; eager keeps it in float32."""
    limits = torch.finfo(torch.float16)
    size = abs(operand) if isinstance(operand, (int, float)) else 0
    return 0 < size < math.inf and not limits.tiny <= size <= limits.max


def _part(named: Named, part: str) -> Named:
    def pick(leaf: object) -> object:
        if isinstance(leaf, (Complex, complex)):
            return getattr(leaf, part)
        return PART_OF.get(leaf, leaf) if isinstance(leaf, DType) else leaf

    return map_leaves(pick, named)


def _join(real: Any, imag: Any) -> Any:
    if isinstance(real, (list, tuple)):
        return [_join(*parts) for parts in zip(real, imag, strict=True)]
    return Complex(real, imag)
