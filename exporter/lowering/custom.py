"""The user's `custom_translation_table`, whose functions are called as `torch.onnx.export` calls them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch

from exporter.capture.overrides.symbolics import SYMBOLIC_CALL, lower_symbolic
from exporter.errors import InvalidInputError
from exporter.lowering.tensors import as_real
from exporter.program.tensors import Variable
from onnx_ops.core import Complex, Unsupported, Value
from onnx_ops.core.arguments import Named, formals_of, leaves, map_leaves
from onnx_ops.core.dtypes import PART_OF, from_torch
from onnx_ops.torch_internals import OpOverload, OpOverloadPacket

Table = Mapping[object, Sequence[Callable[..., object]]]


def read_table(table: Mapping[Any, object] | None) -> Table:
    if not isinstance(table or {}, Mapping):
        raise InvalidInputError("custom_translation_table must be a dict from ops to functions")
    found: dict[object, Sequence[Callable[..., object]]] = {SYMBOLIC_CALL: [lower_symbolic]}
    for target, entry in (table or {}).items():
        functions = list(entry) if isinstance(entry, (list, tuple)) else [entry]
        if not callable(target) or not functions or not all(map(callable, functions)):
            raise InvalidInputError(
                f"custom_translation_table must map ops such as torch.ops.aten.add.Tensor to functions, "
                f"not {target!r} to {entry!r}"
            )
        is_packet = isinstance(target, OpOverloadPacket)
        found |= dict.fromkeys(
            [getattr(target, name) for name in target.overloads()] if is_packet else [target], functions
        )
    return found


def call(functions: Sequence[Callable[..., object]], target: OpOverload, operands: Named, expected: object) -> object:
    """The results of the first function that takes the call. Trailing defaults are left to the function."""
    formals = formals_of(target)
    given = [formal for formal in formals if not _is_default(operands[formal.name], formal.default)]
    count = max((formals.index(formal) + 1 for formal in given if not formal.keyword_only), default=0)
    plain = map_leaves(_as_torch_onnx_passes, dict(operands))
    args = [plain[formal.name] for formal in formals[:count]]
    kwargs = {formal.name: plain[formal.name] for formal in given if formal.keyword_only}
    for function in functions:
        try:
            results = _call_with_enough(
                function, args, [plain[f.name] for f in formals[count:] if not f.keyword_only], kwargs
            )
            return _typed(results, expected)
        except Exception as error:
            failure = error
    raise Unsupported(
        f"its function in custom_translation_table failed: {type(failure).__name__}: {failure}"
    ) from failure


def _call_with_enough(
    function: Callable[..., object], args: list[object], defaults: list[object], kwargs: Named
) -> object:
    code = getattr(getattr(function, "function", function), "__code__", None)
    optional = len(getattr(getattr(function, "function", function), "__defaults__", None) or ())
    missing = max(code.co_argcount - optional - len(args), 0) if code else 0
    return function(*args, *defaults[:missing], **kwargs)


def _is_default(operand: object, default: object) -> bool:
    return not any(isinstance(leaf, (Value, Complex)) for leaf in leaves(operand)) and operand == default


def _as_torch_onnx_passes(leaf: object) -> object:
    if isinstance(leaf, Complex):
        return as_real(leaf)
    return str(leaf) if isinstance(leaf, (torch.device, torch.memory_format, torch.layout)) else leaf


def _typed(results: Any, expected: object) -> object:
    if isinstance(expected, (list, tuple)):
        values = results if isinstance(results, (list, tuple)) else [results]
        return [_typed(*pair) for pair in zip(values, expected, strict=True)]
    if isinstance(expected, Variable):
        dtype = from_torch(expected.dtype)
        results.type = results.type or ir.TensorType(PART_OF.get(dtype, dtype))
        return Complex.from_pairs(results) if expected.dtype.is_complex else results
    return results
