"""Lowering one call: by the user's table, by the op library, or by PyTorch's decomposition."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from exporter.capture.capturing import Captured
from exporter.capture.symbols import SYMBOLIC
from exporter.lowering import autocast, custom, effects, geometry
from exporter.lowering.decomposition import decompose, ways_to_decompose
from exporter.lowering.memory import alias_or_copy
from exporter.lowering.memory.addressing import strided_view
from exporter.lowering.memory.aliases import Alias
from exporter.lowering.memory.views import view_of
from exporter.lowering.results import conform
from exporter.lowering.sizes import Sizes
from exporter.torch_internals import is_composite, share_storage
from onnx_ops.core import Unsupported
from onnx_ops.core.arguments import bind, leaves, map_leaves, unbind
from onnx_ops.core.dtypes import from_torch
from onnx_ops.core.recorder import Recorder
from onnx_ops.core.registry import find_lowering, is_complex_call
from onnx_ops.torch_internals import OpOverload, schema_of

aten = torch.ops.aten
_DEEPEST_RECURSION = 3
_NO_LOWERING = "there is no lowering for it, and PyTorch has no decomposition; add one with custom_translation_table"


class Calls:
    """Arguments and results are aliases for tensors, and PyTorch's own symbolic numbers for dynamic ones."""

    def __init__(self, captured: Captured, recorder: Recorder, table: custom.Table) -> None:
        self.captured, self.recorder, self.table = captured, recorder, table
        self.sizes = Sizes(recorder, captured.symbols)
        self.route = "library"  # how the latest call of the program was lowered
        self.source = ""
        self.autocast: dict[str, torch.dtype] = {}  # by device type
        self._decomposing: collections.Counter[OpOverload] = collections.Counter()

    def lower(self, target: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], expected: Any) -> Any:
        """`expected` is the result as PyTorch's fake tensors have it."""
        named = bind(target, args, kwargs)
        if self.autocast and not self._decomposing.total():
            named = autocast.with_casts(target, named, expected, self.autocast, self.captured.fake_mode)
        if handler := effects.handler_for(target, named, self.table):
            return handler(self, target, named, expected)
        if target is aten.sym_storage_offset.default:  # asserted on after a data-dependent slice, and seldom used
            return expected
        if not any(isinstance(leaf, torch.Tensor) or self._is_unknown(leaf) for leaf in leaves(expected)):
            return expected
        return self.compute(target, named, expected)

    def compute(self, target: OpOverload, named: Mapping[str, Any], expected: Any = None) -> Any:
        """Lower a call that writes nothing. Without `expected`, only the values of the results count."""
        operands = map_leaves(self.operand, dict(named))
        try:
            function = self._function_for(target, operands, expected)
            values = function(operands)
            if expected is None:
                return map_leaves(lambda value: Alias.fresh(value, None), values)  # type: ignore[arg-type]
            values = conform(values, expected, self.sizes, self.captured.symbols)
        except Unsupported as refusal:
            if target in self.table:
                raise
            return self._adopt(target, named, self.decompose(target, named, refusal), expected)

        def as_alias(index: int | None, value: Any, fake: Any) -> Any:
            if not isinstance(fake, torch.Tensor):
                return (
                    [as_alias(None, *pair) for pair in zip(value, fake, strict=True)]
                    if isinstance(fake, list)
                    else fake
                )
            if (source := _aliased_argument(target, named, fake)) is None:
                return self._fresh(target, named, value, fake)
            old = source.read()

            def get(parent: Any) -> Any:
                again = function(map_leaves(lambda leaf: parent if leaf is old else leaf, operands))
                return conform(again if index is None else again[index], fake, None, self.captured.symbols)

            return source.viewed(fake, view_of(target, operands, get, source.fake, fake), value)

        if isinstance(expected, (list, tuple)):
            return [as_alias(index, *pair) for index, pair in enumerate(zip(values, expected, strict=True))]
        return as_alias(None, values, expected)

    def decompose(self, target: OpOverload, named: Mapping[str, Any], refusal: Unsupported | None = None) -> Any:
        """Try each of PyTorch's decompositions. `refusal` is why the library did not take the call."""
        failure = None
        self._decomposing[target] += 1
        try:
            for way in ways_to_decompose(target) if self._decomposing[target] <= _DEEPEST_RECURSION else ():
                try:
                    results = decompose(way, *unbind(target, named), self.captured.fake_mode, self.lower)
                except Unsupported as error:
                    failure = failure or error
                    if effects.written_by(target):  # another way would repeat the writes made so far
                        break
                else:
                    self.route = "decomposition"
                    return results
        finally:
            self._decomposing[target] -= 1
        raise (refusal if refusal and str(refusal) != _NO_LOWERING else failure or Unsupported(_NO_LOWERING))

    def operand(self, leaf: Any) -> Any:
        """An argument as a lowering takes it."""
        if isinstance(leaf, Alias):
            return leaf.read()
        return from_torch(leaf) if isinstance(leaf, torch.dtype) else self.sizes.number(leaf)

    def _function_for(self, target: OpOverload, operands: Any, expected: Any) -> Callable[[Any], Any]:
        if target in self.table:
            self.route = "custom"
            return lambda operands: custom.call(self.table[target], target, operands, expected)
        if (lowering := find_lowering(target, complex=is_complex_call(operands))) is None:
            raise Unsupported(_NO_LOWERING)
        return functools.partial(lowering, target)

    def _adopt(self, target: OpOverload, named: Mapping[str, Any], results: Any, expected: Any) -> Any:
        """The results of a decomposition, with the layout and the aliasing of the op itself."""
        if expected is None:
            return results
        if isinstance(expected, (list, tuple)):
            return [self._adopt(target, named, *pair) for pair in zip(results, expected, strict=True)]
        value = conform(self.operand(results), expected, self.sizes, self.captured.symbols)
        if not isinstance(expected, torch.Tensor):
            return expected
        if (source := _aliased_argument(target, named, expected)) is None:
            repeats = geometry.is_expanded(expected)
            is_new = all(results.storage is not leaf.storage for leaf in leaves(named) if isinstance(leaf, Alias))
            return results.viewed(expected) if repeats and is_new else self._fresh(target, named, value, expected)
        if results.storage is source.storage:
            return results.viewed(expected)
        if geometry.same_geometry(source.fake, expected):
            return source.viewed(expected)
        return strided_view(source, expected, self.sizes.number)

    def _fresh(self, target: OpOverload, named: Mapping[str, Any], value: Any, fake: torch.Tensor) -> Alias:
        result = Alias.fresh(value, fake)
        if _may_alias(target) and (source := next(iter(named.values()))).fake.dtype == fake.dtype:
            alias_or_copy.link(source, result, target, named, self.captured.symbols, self.source)
        return result

    def _is_unknown(self, leaf: Any) -> bool:
        return isinstance(leaf, SYMBOLIC) and not self.sizes.is_known(leaf)


def _aliased_argument(target: OpOverload, named: Mapping[str, Any], result: torch.Tensor) -> Alias | None:
    if _always_aliases(target):
        return next(iter(named.values()))
    if target is aten.lift_fresh_copy.default:
        return None
    arguments = (leaf for leaf in leaves(named) if isinstance(leaf, Alias))
    return next((alias for alias in arguments if share_storage(alias.fake, result)), None)


@functools.cache
def _always_aliases(target: OpOverload) -> bool:
    return _says_it_aliases(target) and not is_composite(target) and target.namespace == "aten"


@functools.cache
def _may_alias(target: OpOverload) -> bool:
    return _says_it_aliases(target) and is_composite(target)


def _says_it_aliases(target: OpOverload) -> bool:
    return any(result.alias_info is not None for result in schema_of(target).returns)
