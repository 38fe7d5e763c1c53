"""Calling PyTorch's shape functions, which work on fake tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from exporter.capture.shape_rules import sizes, views
from exporter.capture.shape_rules.fake_kernels import FAKE_KERNELS
from exporter.capture.symbolic import BY_SAMPLE, Environment, answered_by, unwrapped
from exporter.capture.weights import dense, type_of
from exporter.isolation.silence import warnings_ignored
from exporter.program import expressions as ex
from exporter.program.expressions import Expr, Size
from exporter.program.symbols import same, sample
from exporter.program.tensors import TensorType, Variable, dense_strides
from exporter.torch_internals import (
    FakeTensor,
    FakeTensorMode,
    computing_fakes,
    eager_decomposition,
    fake_view,
    meta_memory,
    set_signs,
    share_storage,
    written_formals,
)
from onnx_ops.core.arguments import bind, leaves, map_leaves
from onnx_ops.torch_internals import OpOverload

_MEMORY = 2**48  # elements: enough for any view
aten = torch.ops.aten
_INNER_VIEWS = (aten.slice.Tensor, aten.diagonal.default)
_ALSO_BROADCASTING = {
    *(aten.broadcast_tensors, aten.complex, aten.polar, aten.dist, aten.floor_divide, aten.linalg_cross, aten.rsub),
    *(aten.mse_loss, aten.huber_loss, aten.smooth_l1_loss, aten.binary_cross_entropy_with_logits),
}


class Fakes(FakeTensorMode):
    """With our kernels in place of those that would fix a size, also where a composite op calls them."""

    def __init__(self, numbers: Environment) -> None:
        super().__init__(shape_env=numbers, allow_non_fake_inputs=True, allow_fallback_kernels=True)
        self.cache_enabled = False
        self.numbers = numbers
        self._replaced: set[OpOverload] = set()  # a kernel that calls its own op gets PyTorch's

    def results(
        self, target: OpOverload, args: Sequence[object], kwargs: Mapping[str, object], number: Callable[[Size], object]
    ) -> object:
        """The results as variables and numbers. `number` turns each of the arguments' into one for PyTorch."""
        given: list[tuple[FakeTensor, torch.Tensor, Variable]] = []

        def fake(leaf: Any) -> object:
            if not isinstance(leaf, Variable):
                return number(leaf)
            memory = meta_memory(self, _MEMORY, leaf.dtype)
            given.append((self._over(memory, leaf.type, number), memory, leaf))
            return given[-1][0]

        def variable(result: object) -> object:
            if not isinstance(result, torch.Tensor):
                return unwrapped(result)
            found = type_of(dense(result)).mapped(unwrapped)
            for tensor, _, argument in given:
                if result is tensor and found == argument.type.mapped(lambda size: unwrapped(number(size))):
                    return argument
                if result is tensor and torch.Tag.inplace_view not in target.tags:  # `out=` has resized it
                    return Variable(_plain_strides(found))
            source = next((argument for _, memory, argument in given if share_storage(result, memory)), None)
            return (
                Variable(_plain_strides(found)) if source is None else Variable(_without_floors(found), source.storage)
            )

        with computing_fakes(self), warnings_ignored():
            fake_args, fake_kwargs = map_leaves(fake, [args, dict(kwargs)])
            return map_leaves(variable, target(*fake_args, **fake_kwargs), keep_tuples=True)

    def dispatch(
        self,
        func: OpOverload,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if func in _INNER_VIEWS and isinstance(args[0], FakeTensor) and args[0].layout == torch.strided:
            self_, *others = bind(func, args, kwargs or {}).values()
            view = views.RULES[func](Variable(type_of(self_).mapped(unwrapped)), *map(unwrapped, others))
            return self._over(self_, view.type, self.numbers.wrapped)
        if _broadcasts(func):
            args = self._stretched(args)
        if str(func) not in FAKE_KERNELS or func in self._replaced:
            return self._usual(func, types, args, kwargs or {})
        self._replaced.add(func)
        try:
            with self:
                return FAKE_KERNELS[str(func)](*args, **(kwargs or {}))
        finally:
            self._replaced.remove(func)

    def _stretched(self, args: Sequence[Any]) -> Sequence[Any]:
        """With one size on each axis. PyTorch takes two dynamic sizes for equal, though one of them may be 1."""
        strided = (leaf for leaf in leaves(args) if isinstance(leaf, FakeTensor) and leaf.layout == torch.strided)
        given = {id(tensor): Variable(type_of(tensor).mapped(unwrapped)) for tensor in strided if tensor.ndim}
        if len({variable.shape for variable in given.values()}) < 2 or all(v.type.is_static for v in given.values()):
            return args
        shape = sizes.broadcast_shapes(variable.shape for variable in given.values())

        def stretched(leaf: Any) -> object:
            if id(leaf) not in given:
                return leaf
            own = given[id(leaf)]
            wanted = [1 if size == 1 else whole for size, whole in zip(own.shape, shape[-own.rank :], strict=True)]
            if all(map(same, wanted, own.shape)):
                return leaf
            strides = dense_strides(wanted, own.type.memory_order())
            return self._over(leaf, own.type._replace(shape=tuple(wanted), strides=strides), self.numbers.wrapped)

        return map_leaves(stretched, args)

    def _usual(
        self, func: OpOverload, types: Sequence[type], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        try:
            return super().dispatch(func, types, args, kwargs)
        except (ValueError, TypeError):  # the Python version of a composite op may take other arguments than the op
            if (parts := eager_decomposition(func)) is None:
                raise
        with self:
            return parts(*args, **kwargs)

    def _over(self, memory: torch.Tensor, tensor: TensorType, number: Callable[[Size], object]) -> FakeTensor:
        with answered_by(BY_SAMPLE):
            fake = fake_view(self, memory, *tensor.mapped(number)[:3], device=tensor.device)
        set_signs(fake, tensor.is_conj, tensor.is_neg)
        return fake


@functools.cache
def _broadcasts(target: OpOverload) -> bool:
    is_pointwise = torch.Tag.pointwise in target.tags or target.overloadpacket in _ALSO_BROADCASTING
    return is_pointwise and not written_formals(target)


def _plain_strides(tensor: TensorType) -> TensorType:
    """A dense result's strides as plain products of its sizes, so that it can be seen to be dense."""
    if tensor.is_static or not tensor.mapped(sample).is_dense():
        return _without_floors(tensor)
    return tensor._replace(strides=dense_strides(tensor.shape, tensor.memory_order()))


def _without_floors(tensor: TensorType) -> TensorType:
    """PyTorch multiplies strides by `max(size, 1)`, which matters only where there are no elements."""
    memo: dict[Expr, Size] = {}

    def combine(expression: Expr) -> Size:
        is_floor = expression.op == "max" and expression.args[1] == 1 and expression not in tensor.shape
        return memo[expression.args[0]] if is_floor else ex.rebuilt(expression, memo)

    memo |= {size: size for size in tensor.shape if isinstance(size, Expr)}
    strides = (ex.fold(stride, combine, memo) if isinstance(stride, Expr) else stride for stride in tensor.strides)
    return tensor._replace(strides=tuple(strides))
