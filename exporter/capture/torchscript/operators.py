"""TorchScript's operators. Those on numbers and containers are Python's own, which pass dynamic sizes through."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from exporter.capture.control_flow import helpers
from exporter.capture.control_flow.builtins import callee
from exporter.capture.control_flow.lookups import subscripted
from exporter.capture.control_flow.sequences import DynamicSequence
from exporter.capture.overrides.data import tensor_from
from exporter.capture.overrides.signatures import Function
from exporter.capture.overrides.torch_internals import parse_schema
from exporter.capture.symbolic import SYMBOLIC
from onnx_ops.torch_internals import is_dispatched

_SPLITTING = ("unbind", "split", "chunk", "tensor_split")
_PYTHON_TYPES = {
    "TensorType": torch.Tensor,
    "IntType": int,
    "FloatType": float,
    "BoolType": bool,
    "StringType": str,
    "NoneType": type(None),
    "ListType": list,
    "TupleType": tuple,
    "DictType": dict,
}
_DTYPE_CODES = {
    dtype: torch.ops.prim.dtype(torch.empty(0, dtype=dtype, device="meta"))
    for dtype in (
        *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
        *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
    )
}
_DTYPES = {code: dtype for dtype, code in _DTYPE_CODES.items()}


def is_instance(value: Any, kinds: Sequence[Any]) -> bool:
    def fits(kind: Any) -> bool:
        if not callee(isinstance)(value, _PYTHON_TYPES[kind.kind()]):
            return False
        return kind.kind() != "ListType" or not value or is_instance(value[0], [kind.getElementType()])

    return any(map(fits, kinds))


def call_operator(node: torch.Node, args: list[object]) -> object:
    namespace, _, name = node.kind().partition("::")
    if name in _READING and namespace in ("aten", "prim"):
        return _READING[name](*args)
    if node.schema() == "(no schema)":
        if name not in _PYTHON:
            raise RuntimeError(f"TorchScript's {node.kind()} cannot be traced")
        return _PYTHON[name](*args)
    schema = parse_schema(node.schema())
    target = getattr(getattr(getattr(torch.ops, namespace), name), schema.overload_name or "default")
    if not is_dispatched(target) and name in _PYTHON:
        return callee(_PYTHON[name])(*args)
    count = len(args) - sum(formal.kwarg_only for formal in schema.arguments)
    keywords = {formal.name: arg for formal, arg in zip(schema.arguments[count:], args[count:], strict=False)}
    if name in _SPLITTING or any(isinstance(arg, DynamicSequence) for arg in args):  # these have overrides
        result = getattr(torch, name)(*args[:count], **keywords)
        return list(result) if isinstance(result, tuple) else result
    return target(*args[:count], **keywords)


def _tensor(
    data: object, dtype: int | None = None, device: torch.device | None = None, _requires_grad: bool = False
) -> torch.Tensor:
    if isinstance(data, torch.Tensor):
        return data.to(device, _DTYPES.get(dtype))
    return torch.tensor(data, dtype=_DTYPES.get(dtype), device=device)


def _number_to_tensor(number: float) -> torch.Tensor:
    return tensor_from(number, torch.float64 if isinstance(number, (float, torch.SymFloat)) else None, None)


def _to(tensor: torch.Tensor, *options: Any) -> torch.Tensor:
    """The overloads that only TorchScript has take an optional device and dtype, and two flags."""
    *wanted, _, copy = options
    device = next((option for option in wanted if isinstance(option, torch.device)), None)
    return tensor.to(device, next((_DTYPES[option] for option in wanted if type(option) is int), None), copy=copy)


def _append(items: list[object], member: object) -> list[object]:
    items.append(member)
    return items


def _set_item(container: Any, key: object, member: object) -> object:
    container[key] = member
    return container


def _method(name: str, container: object, *args: object) -> object:
    return getattr(container, name)(*args)


def _listed(name: str, container: object) -> list[object]:
    return list(getattr(container, name)())


def _range_length(start: int, stop: int, step: int) -> int:
    return callee(len)(callee(range)(start, stop, step))


def _format(text: str, *args: object) -> str:
    """A message must not fix the sizes that it tells."""
    return text.format(*(repr(arg) if isinstance(arg, SYMBOLIC) else arg for arg in args))


_READING: dict[str, Any] = {
    "size": lambda tensor, axis=None: list(tensor.shape) if axis is None else tensor.shape[axis],
    "shape": lambda tensor: list(tensor.shape),
    "stride": lambda tensor, axis=None: list(tensor.stride()) if axis is None else tensor.stride(axis),
    "numel": torch.Tensor.numel,
    "dtype": lambda tensor: _DTYPE_CODES[tensor.dtype],
    "data": torch.Tensor.detach,
    "NumToTensor": _number_to_tensor,
    **dict.fromkeys(("item", "ScalarImplicit"), lambda tensor: tensor.item()),
    **dict.fromkeys(("unchecked_cast", "unchecked_unwrap_optional", "_unwrap_optional"), lambda value: value),
    "tolist": lambda tensor, *_: tensor.tolist(),
}
_PYTHON: dict[str, Function] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "floordiv", "lt", "le", "gt", "ge")},
    **{name: getattr(math, name) for name in ("sqrt", "exp", "log", "log10", "floor", "ceil", "sin", "cos", "tanh")},
    **{plain.__name__: plain for plain in (len, min, max, abs, sum, any, all, list)},
    **dict.fromkeys(("Int", "IntImplicit"), int),
    **dict.fromkeys(("Float", "FloatImplicit"), float),
    **dict.fromkeys(("tensor", "as_tensor"), _tensor),
    **dict.fromkeys(("__getitem__", "TupleIndex"), lambda items, key: subscripted(items)[key]),
    "Bool": bool,
    "div": operator.truediv,
    "remainder": operator.mod,
    "pow": math.pow,
    "eq": helpers.eq,
    "ne": helpers.ne,
    "__not__": helpers.negate,
    "__and__": operator.and_,
    "__or__": operator.or_,
    "__is__": operator.is_,
    "__isnot__": operator.is_not,
    "__contains__": lambda container, member: helpers.is_in(member, container),
    "__range_length": _range_length,
    "__derive_index": lambda index, start, step: start + index * step,
    "add_": operator.iadd,
    "append": _append,
    "_set_item": _set_item,
    "slice": lambda items, *bounds: items[slice(*bounds)],
    "format": _format,
    "to": _to,
    "index": lambda items, key: torch.ops.aten.index.Tensor(items, key) if torch.is_tensor(items) else items.index(key),
    **{name: functools.partial(_listed, name) for name in ("keys", "values", "items")},
    **{
        name: functools.partial(_method, name)
        for name in ("copy", "extend", "insert", "pop", "reverse", "clear", "update", "get", "setdefault")
    },
    "Delete": operator.delitem,
}
