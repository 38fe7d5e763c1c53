"""Lowering one call: by the user's table, by the op library, or by PyTorch's decomposition."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from exporter.capture.capturing import Captured
from exporter.capture.decomposing import trace_decomposition
from exporter.lowering import custom, geometry
from exporter.lowering.decomposition import ways_to_decompose
from exporter.lowering.memory import alias_or_copy
from exporter.lowering.memory.addressing import strided_view
from exporter.lowering.memory.aliases import Alias
from exporter.lowering.memory.heap import Heap
from exporter.lowering.memory.views import view_of
from exporter.lowering.results import conform
from exporter.lowering.sizes import Sizes
from exporter.lowering.tensors import constant_of
from exporter.program.expressions import Expr, Number
from exporter.program.statements import Guard, Op
from exporter.program.tensors import Variable
from exporter.torch_internals import decompositions_of, is_composite, python_kernel, written_formals
from onnx_ops.core import Tensor, Unsupported
from onnx_ops.core.arguments import Named, bind, leaves, map_leaves, unbind
from onnx_ops.core.dtypes import from_torch
from onnx_ops.core.recorder import Recorder
from onnx_ops.core.registry import find_lowering, is_complex_call
from onnx_ops.torch_internals import OpOverload, schema_of

_DEEPEST_RECURSION = 3
_NO_LOWERING = "there is no lowering for it, and PyTorch has no decomposition; add one with custom_translation_table"

Results: TypeAlias = "Alias | Number | Sequence[Results] | None"
Handler: TypeAlias = Callable[["LoweringContext", OpOverload, Named, Any], Results]
FindHandler: TypeAlias = Callable[[OpOverload, Named, custom.Table], Handler | None]


class LoweringContext:
    """Arguments and results are aliases for tensors, and expressions for dynamic numbers."""

    guard: Callable[[Expr], None]

    def __init__(self, captured: Captured, recorder: Recorder, table: custom.Table, handler_for: FindHandler) -> None:
        self.captured, self.recorder, self.table = captured, recorder, table
        self._handler_for = handler_for  # finds the calls that do more than compute a result
        self.symbols = captured.program.symbols
        self.sizes = Sizes(recorder, self.symbols)
        self.route = "library"  # how the latest call of the program was lowered
        self.source = ""
        self._decomposing: collections.Counter[OpOverload] = collections.Counter()
        self._heaps: dict[int, Heap] = {}

    def heap_of(self, variable: Variable) -> Heap | None:
        if (group := self.captured.aliasing.heaps.get(variable.storage)) is None:
            return None
        if group not in self._heaps:
            self._heaps[group] = Heap(variable.dtype)
        return self._heaps[group]

    def lower(self, target: OpOverload, args: Sequence[object], kwargs: Named, expected: object) -> Results:
        """`expected` are the results as the program has them."""
        named = bind(target, args, kwargs)
        is_open = "dtype" in named and named["dtype"] is None and target not in self.table
        if is_open and isinstance(expected, Variable) and not any(isinstance(leaf, Alias) for leaf in leaves(named)):
            named["dtype"] = expected.dtype  # the default dtype may have been another when it was traced
        if handler := self._handler_for(target, named, self.table):
            return handler(self, target, named, expected)
        return self.compute(target, named, expected)

    def compute(self, target: OpOverload, named: Named, expected: object = None) -> Any:
        """Lower a call that writes nothing. Without `expected`, only the values of the results count."""
        operands = map_leaves(self.operand, dict(named))
        try:
            function = self._function_for(target, operands, expected)
            values = function(operands)
            if expected is None:
                return map_leaves(lambda value: Alias.fresh(value, None), values)  # type: ignore[arg-type]
            values = conform(values, expected, self.sizes, self.symbols)
        except Unsupported as refusal:
            if target in self.table:
                raise
            return self._adopt(target, named, self.decompose(target, named, refusal), expected)

        def as_alias(index: int | None, value: Any, result: object) -> object:
            if not isinstance(result, Variable):
                return (
                    [as_alias(None, *pair) for pair in zip(value, result, strict=True)]
                    if isinstance(result, list)
                    else result
                )
            if (source := _aliased_argument(target, named, result)) is None:
                return self._fresh(target, named, value, result)
            old = source.read()

            def get(parent: Tensor) -> Tensor:
                again = function(map_leaves(lambda leaf: parent if leaf is old else leaf, operands))
                return conform(again if index is None else again[index], result, None, self.symbols)

            return source.viewed(result, view_of(target, operands, get, source.type, result.type), value)

        if isinstance(expected, (list, tuple)):
            return [as_alias(index, *pair) for index, pair in enumerate(zip(values, expected, strict=True))]
        return as_alias(None, values, expected)

    def decompose(self, target: OpOverload, named: Named, refusal: Unsupported | None = None) -> Results:
        """Try each of PyTorch's decompositions. `refusal` is why the library did not take the call."""
        failure = None
        self._decomposing[target] += 1
        try:
            for way in ways_to_decompose(target) if self._decomposing[target] <= _DEEPEST_RECURSION else ():
                try:
                    results = self._lower_parts(way, *unbind(target, named))
                except Unsupported as error:
                    failure = failure or error
                    if written_formals(target):  # another way would repeat the writes made so far
                        break
                else:
                    self.route = "decomposition"
                    return results
        finally:
            self._decomposing[target] -= 1
        if failure and not decompositions_of(target) and python_kernel(target):
            failure = Unsupported(f"{_NO_LOWERING}. Its own body cannot be exported either: {failure}")
        raise (refusal if refusal and str(refusal) != _NO_LOWERING else failure or Unsupported(_NO_LOWERING))

    def _lower_parts(self, way: Callable[..., object], args: Sequence[object], kwargs: Named) -> Results:
        aliases: dict[Variable, Alias] = {}

        def variable(leaf: object) -> object:
            if not isinstance(leaf, Alias):
                return leaf
            aliases[own := Variable(leaf.type, leaf.variable.storage)] = leaf
            return own

        def resolved(leaf: object) -> object:
            if isinstance(leaf, Variable) and leaf not in aliases:
                aliases[leaf] = Alias.fresh(constant_of(traced.constants[leaf].tensor), leaf)
            return aliases[leaf] if isinstance(leaf, Variable) else leaf

        try:
            traced = trace_decomposition(self.captured, way, *map_leaves(variable, [args, dict(kwargs)]))
        except Exception as error:
            cause = str(error).strip().partition("\n")[0][:200]
            raise Unsupported(f"PyTorch's decomposition of it fails ({type(error).__name__}: {cause})") from error
        if traced.results is NotImplemented:
            raise Unsupported("PyTorch's decomposition of it does not take these arguments")
        with self.symbols.within(traced.block.scope):
            for part in traced.block.statements:
                if isinstance(part, Guard):
                    self.guard(part.condition)
                    continue
                if not (isinstance(part, Op) and isinstance(part.target, OpOverload)):
                    raise Unsupported("PyTorch's decomposition of it has a dynamic number of steps")
                try:
                    inner_args, inner_kwargs = map_leaves(resolved, [part.args, part.kwargs])
                    results = self.lower(part.target, inner_args, inner_kwargs, part.results)
                except Unsupported as error:
                    raise Unsupported(f"it decomposes to {part.target}: {error}") from error
                pairs = zip(leaves(part.results), leaves(results), strict=False)
                aliases |= {
                    result: alias for result, alias in pairs if isinstance(result, Variable) and result not in aliases
                }
            return map_leaves(resolved, traced.results)

    def operand(self, leaf: object) -> Any:
        """An argument as a lowering takes it."""
        if isinstance(leaf, Alias):
            return leaf.read()
        return from_torch(leaf) if isinstance(leaf, torch.dtype) else self.sizes.number(leaf)

    def _function_for(self, target: OpOverload, operands: Named, expected: object) -> Callable[[Named], Any]:
        if target in self.table:
            self.route = "custom"
            return lambda operands: custom.call(self.table[target], target, operands, expected)
        if (lowering := find_lowering(target, complex=is_complex_call(operands))) is None:
            raise Unsupported(_NO_LOWERING)
        return functools.partial(lowering, target)

    def _adopt(self, target: OpOverload, named: Named, results: Any, expected: object) -> object:
        """The results of a decomposition, with the layout and the aliasing of the op itself."""
        if expected is None:
            return results
        if isinstance(expected, (list, tuple)):
            return [self._adopt(target, named, *pair) for pair in zip(results, expected, strict=True)]
        value = conform(self.operand(results), expected, self.sizes, self.symbols)
        if not isinstance(expected, Variable):
            return expected
        if (source := _aliased_argument(target, named, expected)) is None:
            repeats = geometry.is_expanded(expected.type)
            is_new = all(results.storage is not leaf.storage for leaf in leaves(named) if isinstance(leaf, Alias))
            return results.viewed(expected) if repeats and is_new else self._fresh(target, named, value, expected)
        if results.storage is source.storage:
            return results.viewed(expected)
        if geometry.same_geometry(source.type, expected.type):
            return source.viewed(expected)
        return strided_view(source, expected, self.sizes.number)

    def _fresh(self, target: OpOverload, named: Named, value: Tensor, variable: Variable) -> Alias:
        result = Alias.fresh(value, variable)
        if _may_alias(target) and (source := next(iter(named.values()))).type.dtype == variable.dtype:
            alias_or_copy.link(source, result, target, named, self.symbols, self.source)
        return result


def _aliased_argument(target: OpOverload, named: Named, result: Variable) -> Alias | None:
    if _always_aliases(target):
        return next(iter(named.values()))
    arguments = (leaf for leaf in leaves(named) if isinstance(leaf, Alias))
    return next((alias for alias in arguments if alias.variable.storage is result.storage), None)


@functools.cache
def _always_aliases(target: OpOverload) -> bool:
    return _says_it_aliases(target) and not is_composite(target) and target.namespace == "aten"


@functools.cache
def _may_alias(target: OpOverload) -> bool:
    return _says_it_aliases(target) and is_composite(target)


def _says_it_aliases(target: OpOverload) -> bool:
    return any(result.alias_info is not None for result in schema_of(target).returns)
