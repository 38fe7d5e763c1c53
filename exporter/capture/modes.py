"""The two modes through which a tracer sees a thread's calls."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from exporter import torch_internals as internals
from exporter.capture.assertions import catching_frame
from exporter.capture.control_flow.sequences import DynamicSequence, TensorList
from exporter.capture.fallible import can_fail_on_values, checked_call
from exporter.capture.overrides.arrays import as_operands
from exporter.capture.overrides.cuda_kernels import CUDA_KERNELS
from exporter.capture.seeded import Seeded
from exporter.capture.symbolic import answered_by
from exporter.capture.traced import Traced
from exporter.capture.tracer import Tracer, active
from exporter.capture.weights import check_unchanged, may_be_an_array
from exporter.isolation.running_code import may_call_back, unwatched, watching
from exporter.program.statements import Op, variables_in
from onnx_ops.core.arguments import leaves
from onnx_ops.torch_internals import OpOverload, schema_of

aten = torch.ops.aten
_CASTS = (aten.to, torch.ops.aten._to_copy)
_PLAIN = {torch.Tensor, torch.nn.Parameter, Traced}
_DIFFERENTIATING = {torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad}


@contextlib.contextmanager
def tracing(tracer: Tracer) -> Iterator[None]:
    token, ops = active.set(tracer), _OpMode(tracer)
    try:
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(tracer.plan.differentiates),
            torch.autograd.set_multithreading_enabled(False),
            contextlib.nullcontext() if tracer.plan.differentiates else internals.below_autograd(),
            internals.lazy_signs_kept(),
            answered_by(tracer.conditions),
            contextlib.nullcontext() if tracer.is_decomposing else watching(ops.seeded),
            ops,
            _FunctionMode(tracer, ops),
        ):
            yield
    finally:
        active.reset(token)


class _OpMode(internals.TorchDispatchMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self.tracer = tracer
        self.seeded = Seeded(tracer)
        self._is_checking = False
        self.is_autocasting = False  # which cannot be seen from in here

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: Collection[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func.namespace == "profiler":
            return func(*args, **kwargs)
        if func in CUDA_KERNELS:
            with self, internals.redispatching():
                return CUDA_KERNELS[func](*args, **kwargs)
        has_subclass = not _PLAIN.issuperset(types) and any(hasattr(kind, "__tensor_flatten__") for kind in types)
        is_seen_in_parts = has_subclass or (self.is_autocasting and _hides_casts(func, _device_type(args)))
        if is_seen_in_parts and (parts := internals.eager_decomposition(func)):
            with self, internals.redispatching():
                return parts(*args, **kwargs)
        if has_subclass:
            return NotImplemented  # what it does with its inner tensors comes back here
        if (
            can_fail_on_values(func)
            and not (self._is_checking or self.tracer.is_decomposing)
            and catching_frame(of_op=True)
        ):
            return self._checked(func, args, kwargs)
        with internals.without_torch_function():
            is_random = torch.Tag.nondeterministic_seeded in func.tags and not self.tracer.is_decomposing
            if is_random and (drawn := self.seeded.draw(func, args, kwargs)) is not NotImplemented:
                return drawn
            if func is aten.lift_fresh.default:
                if isinstance(args[0], Traced):
                    return args[0]
                return self._lifted(args[0])
            if func.overloadpacket in _CASTS and isinstance(args[0], (int, float)):  # `vmap` casts a number so
                args = [torch.tensor(args[0], dtype=torch.float64 if isinstance(args[0], float) else None), *args[1:]]
            return self.tracer.call(func, args, kwargs)

    def _lifted(self, fresh: torch.Tensor) -> object:
        """One from `from_numpy` stays the array's memory in eager."""
        lifted = self.tracer.call(aten.lift_fresh_copy.default, [as_lifted := fresh.clone()], {})

        def check(op: Op) -> None:
            if any(operand.storage is storage for operand in variables_in([op.args, op.kwargs])):
                check_unchanged(fresh, as_lifted)

        if may_be_an_array(fresh):
            storage = lifted.variable.storage
            self.tracer.op_checks.append(check)
        return lifted

    def _checked(self, func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, object]) -> object:
        self._is_checking = True
        try:
            with self, internals.redispatching():
                return checked_call(func, args, kwargs, lambda: func(*args, **kwargs))
        finally:
            self._is_checking = False


def _device_type(args: object) -> str:
    return next((leaf.device.type for leaf in leaves(args) if isinstance(leaf, torch.Tensor)), "cpu")


@functools.cache
def _hides_casts(target: OpOverload, device_type: str) -> bool:
    """Whether autocast may act on the ops inside this one."""
    is_view = any(result.alias_info for result in schema_of(target).returns)
    return not (is_view or internals.is_autocast_op(target, device_type) or torch.Tag.pointwise in target.tags)


class _FunctionMode(TorchFunctionMode):
    def __init__(self, tracer: Tracer, ops: _OpMode) -> None:
        self.tracer, self.ops = tracer, ops

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Collection[type],
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        tracer, kwargs = self.tracer, kwargs or {}
        self.ops.is_autocasting = internals.is_autocasting()
        if isinstance(func, internals.HigherOrderOperator) and func.name() in tracer.overrides:
            with self:
                return tracer.overrides[func.name()](*args, **kwargs)
        if func in CUDA_KERNELS:
            with self:
                return CUDA_KERNELS[func](*args, **kwargs)
        if func in _DIFFERENTIATING and kwargs.get("create_graph") and not tracer.plan.differentiates_twice:
            tracer.plan.differentiates = tracer.plan.differentiates_twice = True
            tracer.retrace()
        if not tracer.plan.differentiates:
            if func in (torch.Tensor.register_hook, torch.Tensor.retain_grad) or not _is_plain_call(func, args, kwargs):
                tracer.plan.differentiates = True
                tracer.retrace()
        elif _is_plain_call(func, args, kwargs):
            with internals.below_autograd():
                result = self._call(func, args, kwargs)
            if not (torch.is_grad_enabled() and _is_new_view(tracer, result, [*args, *kwargs.values()])):
                return result  # a view is taken again, as a write to it may give its base a gradient
        return self._call(func, args, kwargs)

    def _call(self, func: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        return self._run(func, args, kwargs) if may_call_back(func) else unwatched(self._run, func, args, kwargs)

    def _run(self, func: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        override = self.tracer.overrides.get(func)
        if override is not None:
            return override(func, *args, **kwargs)
        if self.tracer.has_arrays:  # PyTorch does not look for them among sizes
            with self:
                args, kwargs = as_operands((args, kwargs))
        if DynamicSequence in map(type, args) or TensorList in map(type, args):
            args = [list(arg) if isinstance(arg, DynamicSequence) else arg for arg in args]
        return func(*args, **kwargs)


def _is_plain_call(func: object, args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
    """Whether autograd has nothing to record of it."""
    if func in _DIFFERENTIATING or (internals.is_transformed() and internals.is_differentiating()):
        return False
    return not (torch.is_grad_enabled() and _may_need_gradient([args, list(kwargs.values())]))


def _is_new_view(tracer: Tracer, result: Any, args: Sequence[object]) -> bool:
    view = result[0] if type(result) in (list, tuple) and result else result
    if not isinstance(view, Traced) or not (view.is_floating_point() or view.is_complex()):
        return False
    bases = [arg for arg in args if isinstance(arg, Traced) or (type(arg) is torch.Tensor and arg in tracer.weights)]
    is_new = not any(base is view for base in bases)
    return is_new and any(tracer.variable(base).storage is view.variable.storage for base in bases)


def _may_need_gradient(value: object) -> bool:
    """`leaves` would iterate over a dynamic sequence, and so fix its length."""
    if isinstance(value, (list, tuple)):
        return isinstance(value, DynamicSequence) or any(map(_may_need_gradient, value))
    return isinstance(value, torch.Tensor) and internals.beneath_transforms(value).requires_grad
