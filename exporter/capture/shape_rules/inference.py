"""Finding an op's results: in the shape cache, by a rule of our own, or with PyTorch's fake tensors."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from exporter.capture.conditions import Conditions
from exporter.capture.shape_rules import sizes, views
from exporter.capture.shape_rules.generic import Generic
from exporter.capture.symbolic import Environment, expect
from exporter.capture.values import ExampleValues
from exporter.program.expressions import Expr, both, call, either, equal, less, negate, symbols_in, to_float
from exporter.program.statements import variables_in
from exporter.program.symbols import SIZE, decide, simplified
from exporter.program.tensors import Variable
from exporter.torch_internals import written_formals
from onnx_ops.core.arguments import Named, bind, formals_of, leaves, map_leaves, unbind
from onnx_ops.torch_internals import OpOverload, schema_of

aten = torch.ops.aten
_FILL_LIMITS = {torch.float16: 65504.0, torch.int8: 127.0, torch.uint8: 255.0, torch.int16: 32767.0}
Template = Callable[[Sequence[Variable]], object]  # makes a result, given the tensors among the arguments


class Inference:
    """A model's layers all ask the same. What an answer needed was assumed or required the first time."""

    def __init__(self, numbers: Environment, conditions: Conditions, example: ExampleValues) -> None:
        self._numbers, self._conditions, self._generic = numbers, conditions, Generic(numbers, conditions, example)

    def __call__(self, target: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        symbols, tensors = self._numbers.symbols, list[Variable]()
        key = target, _key([*args, *kwargs.values()], tensors), tuple(kwargs), torch.get_default_dtype()
        if (templates := symbols.scope.memo.get(key)) is None:
            first_new = symbols.next_serial
            self._numbers.name_of_next = target.overloadpacket.__name__.strip("_")
            results = self._infer(target, args, kwargs, tensors)
            templates = map_leaves(functools.partial(_template, tensors), results, keep_tuples=True)
            numbers = (n for leaf in leaves(results) for n in (leaf.shape if isinstance(leaf, Variable) else [leaf]))
            depends_on_data = any(symbol.serial >= first_new for symbol in symbols_in(numbers))
            if not depends_on_data and len({tensor.storage for tensor in tensors}) == len(tensors):
                symbols.scope.memo[key] = templates
        return map_leaves(lambda template: template(tensors), templates, keep_tuples=True)

    def _infer(
        self, target: OpOverload, args: Sequence[Any], kwargs: Mapping[str, object], tensors: Sequence[Variable]
    ) -> object:
        if target in (aten.item.default, aten._local_scalar_dense.default) and not args[0].dtype.is_complex:
            expect(equal(args[0].type.numel, 1), "only a tensor with one element can be converted to a number")
            dtype = args[0].dtype
            return self._numbers.new_symbol(bool if dtype == torch.bool else float if dtype.is_floating_point else int)
        is_ordinary = not any(0 in tensor.shape or tensor.type.is_conj or tensor.type.is_neg for tensor in tensors)
        named = bind(target, args, kwargs)
        results: object = NotImplemented
        if isinstance(value := named.get("value", named.get("fill_value")), Expr):
            self._rule_out_overflow(value, named.get("dtype") or (tensors[0].dtype if tensors else None))
        if _broadcasts_in_place(target):
            for other in (tensor for tensor in tensors[1:] if tensor.rank <= args[0].rank):
                views.RULES[aten.expand.default](other, args[0].shape)  # for its checks
        if target in views.RULES:
            self._rule_out_minus_one(target, named)
        if target in views.RULES and (is_ordinary or not all(tensor.type.is_static for tensor in tensors)):
            results = views.RULES[target](*named.values())
        elif target is aten.broadcast_tensors.default and not all(tensor.type.is_static for tensor in tensors):
            shape = sizes.broadcast_shapes(tensor.shape for tensor in tensors)
            results = [views.RULES[aten.expand.default](tensor, shape) for tensor in tensors]
        elif is_ordinary and not may_change_geometry(target):
            results = sizes.results_of(target, named)
        if results is NotImplemented and target is aten.index.Tensor:
            results = self._masked_by_one_element(*named.values())
        if results is NotImplemented and _returns_self(target) and not all(t.type.is_static for t in tensors):
            return args[0]
        if results is NotImplemented and self._fits_out(target, named):
            return named["out"]
        return self._generic(target, args, kwargs) if results is NotImplemented else results

    def _masked_by_one_element(self, source: Variable, indices: Sequence[Variable | None]) -> object:
        """PyTorch's shape function takes a count of at most 1 for 1."""
        (place, mask), *others = [(at, index) for at, index in enumerate(indices) if index is not None]
        if others or mask.dtype not in (torch.bool, torch.uint8) or not mask.rank or mask.type.numel != 1:
            return NotImplemented
        for size in source.shape[place : place + mask.rank]:
            expect(equal(size, 1), "the shape of the mask does not match that of the tensor")
        count = self._numbers.symbols.new("index", int, 3, SIZE)
        return source.new((*source.shape[:place], count, *source.shape[place + mask.rank :]))

    def _rule_out_minus_one(self, target: OpOverload, named: Named) -> None:
        """Eager raises on any other negative size, but infers that one."""
        sizes = named.get("size") or named.get("shape") or named.get("sizes") or ()
        if -1 not in sizes or target.overloadpacket is aten.expand:
            for size in sizes:
                if isinstance(size, Expr) and decide(size >= 0) is None:
                    self._conditions.require(size >= 0)

    def _rule_out_overflow(self, value: Expr, dtype: torch.dtype | None) -> None:
        """Eager raises on a number that it cannot fill a narrow tensor with."""
        if dtype in _FILL_LIMITS:
            magnitude = call("abs", to_float(value))
            self._conditions.require(either(negate(less(_FILL_LIMITS[dtype], magnitude)), equal(magnitude, math.inf)))

    def _fits_out(self, target: OpOverload, named: Named) -> bool:
        """Whether `out=` has the result's sizes, by proof or by a guard. PyTorch's shape function asks for more."""
        out = named.get("out")
        if written_formals(target) != ("out",) or not isinstance(out, Variable) or out.type.is_static:
            return False
        others = {name: argument for name, argument in named.items() if name != "out"}
        overloads = (getattr(target.overloadpacket, name) for name in target.overloadpacket.overloads())
        types = [formal.type for formal in schema_of(target).arguments if formal.name != "out"]
        plain = next((op for op in overloads if [formal.type for formal in schema_of(op).arguments] == types), None)
        if plain is None or [formal.name for formal in formals_of(plain)] != list(others):
            return False
        known = symbols_in(size for tensor in variables_in(named) for size in tensor.shape)
        result = self(plain, *unbind(plain, others))
        if not isinstance(result, Variable) or result.rank != out.rank or not symbols_in(result.shape) <= known:
            return False
        return self._conditions.follow(both(*map(equal, result.shape, out.shape)), True)


@functools.cache
def may_change_geometry(target: OpOverload) -> bool:
    """As `t_` does, and `out=`, which may resize."""
    has_outs = any(formal.is_written and formal.keyword_only for formal in formals_of(target))
    return has_outs or torch.Tag.inplace_view in target.tags


def _returns_self(target: OpOverload) -> bool:
    returns = schema_of(target).returns
    is_in_place = written_formals(target) == ("self",) and len(returns) == 1 and returns[0].alias_info is not None
    return is_in_place and not may_change_geometry(target)


def _broadcasts_in_place(target: OpOverload) -> bool:
    is_pointwise = torch.Tag.pointwise in target.tags or target.overloadpacket in (aten.copy_, aten.masked_fill_)
    return is_pointwise and _returns_self(target)


def _key(nested: Sequence[object], tensors: list[Variable]) -> Hashable:
    parts: list[Hashable] = []
    for item in nested:
        if isinstance(item, Variable):
            tensors.append(item)
            parts.append(item.type)
        elif isinstance(item, list):
            parts.append(_key(item, tensors))
        else:
            parts.append((type(item), item if isinstance(item, Hashable) else id(item)))
    return tuple(parts)


def _template(tensors: Sequence[Variable], result: object) -> Template:
    if not isinstance(result, Variable):
        return lambda _: result
    if result in tensors:
        return operator.itemgetter(tensors.index(result))
    plain = result.type.mapped(simplified)
    source = next((at for at, tensor in enumerate(tensors) if tensor.storage is result.storage), None)
    return (lambda _: Variable(plain)) if source is None else lambda given: Variable(plain, given[source].storage)
