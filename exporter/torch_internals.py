"""Every private name of PyTorch that the exporter uses, so that a new release breaks one file."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch._decomp
import torch.export._trace
import torch.fx.experimental._config
from torch import _VF as native_functions
from torch import _check as check
from torch._C import DispatchKey
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv, statically_known_true
from torch.types import py_sym_types
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, is_traceable_wrapper_subclass
from torch.utils._sympy.printers import PythonPrinter

from onnx_ops.core.arguments import leaves, map_leaves
from onnx_ops.torch_internals import OpOverload

__all__ = [
    "FakeTensor",
    "HigherOrderOperator",
    "PythonPrinter",
    "TorchDispatchMode",
    "check",
    "is_traceable_wrapper_subclass",
    "native_functions",
    "pytree",
    "statically_known_true",
]

_COMPOSITE = DispatchKey.CompositeImplicitAutograd


def share_storage(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch._C._is_alias_of(first, second)


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def fake_mode_of(graph: torch.fx.Graph) -> FakeTensorMode:
    fakes = (leaf for node in graph.nodes for leaf in pytree.tree_leaves(node.meta.get("val")))
    mode = next((fake.fake_mode for fake in fakes if isinstance(fake, FakeTensor)), None)
    return mode or FakeTensorMode(shape_env=ShapeEnv())


def original_expression(size: Any) -> Any:
    """A size's symbol, before the trace found it equal to something else."""
    return size.node._expr


def example_size(size: Any) -> int | None:
    """A size at the example inputs; None if it depends on their elements."""
    return size if isinstance(size, int) else size.node.hint


def example_sizes(shape_env: ShapeEnv) -> dict[Any, Any]:
    return shape_env.backed_var_to_val if hasattr(shape_env, "backed_var_to_val") else shape_env.var_to_val


def size_oblivious(enabled: bool) -> contextlib.AbstractContextManager[Any]:
    """Keeps axes dynamic whose example has size 0 or 1."""
    return torch.fx.experimental._config.patch(backed_size_oblivious=enabled)  # type: ignore[attr-defined]


def guards_located_by(locate: Callable[[], str]) -> contextlib.AbstractContextManager[Any]:
    """Makes the `sloc` of each new guard and replacement whatever this function returns."""
    return mock.patch.object(ShapeEnv, "_get_sloc", lambda *_, **__: locate())


def is_composite(target: OpOverload) -> bool:
    """Whether eager itself runs this op as a sequence of others."""
    return _COMPOSITE in target.py_kernels or _has_kernel(target, _COMPOSITE)


def is_autocast_op(target: OpOverload, device_type: str) -> bool:
    return _has_kernel(target, DispatchKey.AutocastCPU if device_type == "cpu" else DispatchKey.AutocastCUDA)


def _has_kernel(target: OpOverload, key: DispatchKey) -> bool:
    name = target.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def decompositions_of(target: OpOverload) -> list[Callable[..., Any]]:
    """The ways in which PyTorch can express an op by others, the most faithful first."""
    native = functools.partial(target._op_dk, _COMPOSITE) if _has_kernel(target, _COMPOSITE) else None
    ways = target.py_kernels.get(_COMPOSITE), native, torch._decomp.decomposition_table.get(target)
    return list(dict.fromkeys(filter(None, ways)))


@contextlib.contextmanager
def computing_fakes(fake_mode: FakeTensorMode) -> Iterator[None]:
    """Runs ops on fake tensors, below autograd, so that a dispatch mode sees composite ops whole."""
    with fake_mode, enable_python_dispatcher(), torch.no_grad(), torch._C._AutoDispatchBelowAutograd():
        yield


@contextlib.contextmanager
def kernel_replaced(target: OpOverload, kernel: Callable[..., Any]) -> Iterator[None]:
    """Within this block, tracing works out the results of an op with another function."""
    keys = [DispatchKey.Autograd, *([_COMPOSITE] if is_composite(target) else [])]
    target._dispatch_cache.clear()
    try:
        with mock.patch.dict(target.py_kernels, dict.fromkeys(keys, kernel)):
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
    record = ProxyTorchDispatchMode.__torch_dispatch__

    def dispatch(mode: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return handle(TracedCall(mode, func, args, kwargs or {}, lambda: record(mode, func, types, args, kwargs)))

    return mock.patch.object(ProxyTorchDispatchMode, "__torch_dispatch__", dispatch)


def causal_masks_undetected() -> contextlib.AbstractContextManager[Any]:
    """`nn.Transformer` reads its mask's values, only to pick a kernel. The result is the same without that."""
    return mock.patch("torch.nn.modules.transformer._detect_is_causal_mask", lambda _, hint=None, size=None: hint is True)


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

    def run_as_eager_does(self) -> Any:
        """For a call on a wrapper subclass: trace what the subclass does with its inner tensors."""
        kinds = tuple({type(leaf): None for leaf in leaves([self.args, self.kwargs]) if is_traceable_wrapper_subclass(leaf)})
        with self.mode:
            if _has_kernel(self.target, _COMPOSITE):
                return self.target._op_dk(_COMPOSITE, *self.args, **self.kwargs)
            attempts = (kind.__torch_dispatch__(self.target, kinds, self.args, self.kwargs) for kind in kinds)
            return next((result for result in attempts if result is not NotImplemented), NotImplemented)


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
