"""The private parts of PyTorch's tracer that a capture patches. Each patch lasts for one `with` block."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
import torch.export._trace
import torch.fx.experimental._config
from torch._C import DispatchKey
from torch._dispatch.python import no_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.onnx._internal.exporter import _flags
from torch.types import py_sym_types
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode,
    is_traceable_wrapper_subclass,
)

from exporter.torch_internals import COMPOSITE, has_kernel, is_composite
from onnx_ops.core.arguments import leaves, map_leaves
from onnx_ops.torch_internals import OpOverload


def size_oblivious(enabled: bool) -> contextlib.AbstractContextManager[Any]:
    """Keeps axes dynamic whose example has size 0 or 1."""
    return torch.fx.experimental._config.patch(backed_size_oblivious=enabled)  # type: ignore[attr-defined]


def guards_located_by(locate: Callable[[], str]) -> contextlib.AbstractContextManager[Any]:
    """Makes the `sloc` of each new guard and replacement whatever this function returns."""
    return mock.patch.object(ShapeEnv, "_get_sloc", lambda *_, **__: locate())


@contextlib.contextmanager
def kernel_replaced(target: OpOverload, kernel: Callable[..., Any]) -> Iterator[None]:
    """Within this block, tracing works out the results of an op with another function."""
    keys = [DispatchKey.Autograd, *([COMPOSITE] if is_composite(target) else [])]
    if target.has_kernel_for_dispatch_key(keys[-1]):
        usual = target.py_kernels.get(keys[-1]) or functools.partial(target._op_dk, keys[-1])
    else:
        usual = functools.partial(with_usual_kernel, target)

    def unless_recorded(*args: Any, **kwargs: Any) -> Any:
        """What a kernel runs under a transform goes into the graph, as does its derivative. Shapes are not enough."""
        is_recorded = isinstance(_get_current_dispatch_mode(), _RecordingBeneath)
        is_differentiated = torch.is_grad_enabled() and torch._C._any_requires_grad(*args, **kwargs)
        return (usual if is_recorded or is_differentiated else kernel)(*args, **kwargs)

    target._dispatch_cache.clear()
    try:
        with mock.patch.dict(target.py_kernels, dict.fromkeys(keys, unless_recorded)):
            yield
    finally:
        target._dispatch_cache.clear()


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Runs ops for real, in the middle of a trace."""
    with _disable_current_modes(), torch._C.DisableTorchFunction(), no_python_dispatcher():
        yield


def intercepting_traced_calls(handle: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
    """Calls `handle(call)` for each op of a trace, in place of recording it."""
    record = proxy_tensor.ProxyTorchDispatchMode.__torch_dispatch__

    def dispatch(mode: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return handle(TracedCall(mode, func, args, kwargs or {}, lambda: record(mode, func, types, args, kwargs)))

    return mock.patch.object(proxy_tensor.ProxyTorchDispatchMode, "__torch_dispatch__", dispatch)


def causal_masks_undetected() -> contextlib.AbstractContextManager[Any]:
    """`nn.Transformer` reads its mask's values, only to pick a kernel. The result is the same without that."""
    return mock.patch(
        "torch.nn.modules.transformer._detect_is_causal_mask", lambda _, hint=None, size=None: hint is True
    )


@dataclasses.dataclass(frozen=True)
class TracedCall:
    mode: Any  # ops that run within `with mode:` are traced too
    target: Any
    args: Any
    kwargs: Any
    record: Callable[[], Any]  # adds the node and computes the fake results, as PyTorch would

    def record_with(self, results: Any) -> Any:
        """Add the node, with results that are known already."""
        tracer = self.mode.tracer

        def traced(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                slot = proxy_tensor.get_proxy_slot(leaf, tracer, None)
                return leaf if slot is None else slot.proxy
            return proxy_tensor.fetch_sym_proxy(tracer)(leaf) if isinstance(leaf, py_sym_types) else leaf

        args, kwargs = map_leaves(traced, [self.args, self.kwargs])
        name = self.target.overloadpacket.__name__.strip("_") or None
        proxy = tracer.create_proxy("call_function", self.target, tuple(args), kwargs, name=name)
        return proxy_tensor.track_tensor_tree(results, proxy, constant=None, tracer=tracer)

    def record_beneath(self) -> Any:
        """For a call under a transform: record the ops on plain tensors that the transform makes of it."""
        with _RecordingBeneath(self):
            return self.target(*self.args, **self.kwargs)

    def is_known(self, tensor: torch.Tensor) -> bool:
        return proxy_tensor.get_proxy_slot(tensor, self.mode.tracer, None) is not None

    def identify(self, tensor: torch.Tensor, known: torch.Tensor) -> None:
        """From here on, the trace takes a tensor for another that it has recorded."""
        tracer = self.mode.tracer
        proxy_tensor.set_proxy_slot(tensor, tracer, proxy_tensor.get_proxy_slot(known, tracer))

    def changes_an_inputs_geometry(self) -> bool:
        if torch.Tag.inplace_view not in self.target.tags or self.target is torch.ops.aten.detach_.default:
            return False
        slot = proxy_tensor.get_proxy_slot(self.args[0], self.mode.tracer, None)
        return slot is None or slot.proxy.node.op in ("placeholder", "get_attr")

    def run_as_eager_does(self) -> Any:
        """Trace the ops inside a composite one, or what a wrapper subclass does with its inner tensors."""
        kinds: tuple[Any, ...] = tuple(
            {type(leaf): None for leaf in leaves([self.args, self.kwargs]) if is_traceable_wrapper_subclass(leaf)}
        )
        with self.mode:
            if has_kernel(self.target, COMPOSITE):
                return self.target._op_dk(COMPOSITE, *self.args, **self.kwargs)
            attempts = (kind.__torch_dispatch__(self.target, kinds, self.args, self.kwargs) for kind in kinds)
            return next((result for result in attempts if result is not NotImplemented), NotImplemented)


def record_call(target: OpOverload, args: Any, kwargs: Any, results: Any) -> Any:
    """Add a node to the running trace, with these fake results."""
    return TracedCall(proxy_tensor.get_proxy_mode(), target, args, kwargs, lambda: results).record_with(results)


def fake_over(fake_mode: FakeTensorMode, memory: Any, sizes: Any, strides: Any, offset: Any, device: Any) -> FakeTensor:
    """A fake tensor over the storage of another, or over a new one of `(length, dtype)`."""
    with no_python_dispatcher(), in_kernel_invocation_manager(fake_mode):
        if isinstance(memory, tuple):
            memory = torch.ops.aten.empty.memory_format([memory[0]], dtype=memory[1], device=torch.device("meta"))
        meta = torch.ops.aten.as_strided.default(memory, sizes, strides, offset)
    return FakeTensor(fake_mode, meta, device)


@contextlib.contextmanager
def without_unread_bookkeeping(is_traced: Callable[[], bool]) -> Iterator[None]:
    """Skips what `torch.export` does for other readers of its graph. A step that a release lacks is passed over."""
    recompile = torch.fx.GraphModule.recompile

    def compile_and_run(module: Any, *args: Any, **kwargs: Any) -> Any:
        recompile(module)
        return module.forward(*args, **kwargs)

    def recompile_when_called(module: Any) -> Any:
        if not is_traced():
            return recompile(module)
        type(module).forward = compile_and_run  # each GraphModule has a class of its own
        return None

    def skip(*_: Any, **__: Any) -> None:
        pass

    exporting = torch.export._trace
    checks = ("_verify_nn_module_stack", "_verify_stack_trace", "_verify_placeholder_names")
    replacements: list[tuple[Any, str, Any]] = [
        (proxy_tensor, "_extract_tensor_metadata", skip),
        (exporting, "apply_runtime_assertion_pass", lambda module, signature: (module, signature)),
        *((exporting, name, skip) for name in ("_replace_unbacked_bindings", "placeholder_naming_pass", *checks)),
        (torch.export.ExportedProgram, "validate", skip),
        (torch.fx.GraphModule, "recompile", recompile_when_called),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, replacement in replacements:
            if hasattr(owner, name):
                stack.enter_context(mock.patch.object(owner, name, replacement))
        yield


def flagged_as_onnx_export() -> contextlib.AbstractContextManager[Any]:
    """Models ask `torch.onnx.is_in_onnx_export()` to choose a path that can be exported."""
    return mock.patch.object(_flags, "_is_onnx_exporting", True)


def with_usual_kernel(target: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """For a replacement kernel that leaves some calls to PyTorch."""
    with torch._C._AutoDispatchBelowAutograd():
        return target(*args, **kwargs)


def is_transformed() -> bool:
    """Whether `vmap`, `grad` or `functionalize` is running."""
    return torch._C._functorch.peek_interpreter_stack() is not None


def transforms_unrecorded() -> contextlib.AbstractContextManager[Any]:
    """Keeps the start and end of `vmap` and its like out of the graph, which `record_beneath` makes needless."""
    usual = proxy_tensor.PreDispatchTorchFunctionMode.__torch_function__

    def torch_function(mode: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if str(getattr(func, "__module__", "")).startswith("torch._functorch") or is_transformed():
            return func(*args, **(kwargs or {}))
        return usual(mode, func, types, args, kwargs)

    return mock.patch.object(proxy_tensor.PreDispatchTorchFunctionMode, "__torch_function__", torch_function)


def functions_replaced(replacements: Mapping[Any, Callable[..., Any]]) -> contextlib.AbstractContextManager[Any]:
    """Traces `replacement(function, ...)` for each of these functions, however the model has imported it."""
    usual = proxy_tensor.PreDispatchTorchFunctionMode.__torch_function__

    def torch_function(mode: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in replacements and not torch.compiler.is_dynamo_compiling():
            return replacements[func](func, *args, **(kwargs or {}))
        return usual(mode, func, types, args, kwargs)

    return mock.patch.object(proxy_tensor.PreDispatchTorchFunctionMode, "__torch_function__", torch_function)


@contextlib.contextmanager
def watching_fixed_numbers(notify: Callable[[], None]) -> Iterator[None]:
    """Calls `notify` whenever a dynamic number is asked for its value."""

    def watched(name: str) -> contextlib.AbstractContextManager[Any]:
        guard = getattr(SymNode, name)

        def notifying(node: SymNode, *args: Any) -> Any:
            if not node.expr.is_number:
                notify()
            return guard(node, *args)

        return mock.patch.object(SymNode, name, notifying)

    with watched("guard_int"), watched("guard_float"):
        yield


def undecidable_guards_answered_by(answer: Callable[[Any], bool | None]) -> contextlib.AbstractContextManager[Any]:
    """Asks `answer(condition)` about a condition on data. If that says None, the trace fails as usual."""
    usual = SymNode.guard_bool

    def guard_bool(node: SymNode, *args: Any) -> bool:
        try:
            return usual(node, *args)
        except GuardOnDataDependentSymNode:
            if (holds := answer(node.expr)) is None:
                raise
            return holds

    return mock.patch.object(SymNode, "guard_bool", guard_bool)


def distributions_unchecked() -> contextlib.AbstractContextManager[Any]:
    """A distribution reads its parameters' values, only to refuse bad ones."""
    return mock.patch.object(torch.distributions.Distribution, "_validate_args", False)


class _RecordingBeneath(TorchDispatchMode):
    def __init__(self, outer: TracedCall) -> None:
        super().__init__()
        self._outer = outer

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = func(*args, **(kwargs or {}))
        if func.namespace == "prim":  # a question about a tensor, such as its device
            return results
        target = torch.ops.aten.lift_fresh_copy.default if func is torch.ops.aten.lift_fresh.default else func
        return dataclasses.replace(self._outer, target=target, args=args, kwargs=kwargs or {}).record_with(results)
