"""The private names of PyTorch that the exporter uses, but for `capture/symbolic.py` and `isolation/patches.py`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any, TypeVar
from unittest import mock

import torch
import torch._decomp
from torch import _VF as native_functions
from torch import _check as check
from torch._C import DispatchKey
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass

from onnx_ops.core.arguments import bind, formals_of, leaves
from onnx_ops.torch_internals import OpOverload

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "HigherOrderOperator",
    "TorchDispatchMode",
    "check",
    "is_traceable_wrapper_subclass",
    "native_functions",
    "pytree",
]

Kind = TypeVar("Kind", bound=torch.Tensor)

# What differs between the supported versions of PyTorch.
FIXES_SIZES_OF_DIFFERENTIATED_PRODUCTS = torch.__version__ < "2.14"
LINEAR_CROSS_ENTROPY: Callable[..., torch.Tensor] | None = getattr(torch.nn.functional, "linear_cross_entropy", None)
READS_TORCHSCRIPT = hasattr(torch.jit, "load")

COMPOSITE = DispatchKey.CompositeImplicitAutograd
NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl
UPSAMPLERS = {
    name: function
    for name, function in vars(torch._C._nn).items()
    if "upsample" in name and hasattr(getattr(torch.ops.aten, name), "vec")
}
SPARSE_FUNCTIONS = {
    "indices": torch.Tensor._indices,
    "values": torch.Tensor._values,
    "count": torch.Tensor._nnz,
    "sum": torch._sparse_sum,
    "compress": torch._convert_indices_from_coo_to_csr,
    "expand": torch._convert_indices_from_csr_to_coo,
}
IS_ALL_TRUE = (torch._is_all_true, torch.Tensor._is_all_true)
_NOT_TENSORS = (type(None), bool, int, float)
_LAZY_SIGNS = torch._C.DispatchKeySet(DispatchKey.Conjugate) | torch._C.DispatchKeySet(DispatchKey.Negative)
_AUTOCAST = torch._C.DispatchKeySet(DispatchKey.AutocastCPU) | torch._C.DispatchKeySet(DispatchKey.AutocastCUDA)

below_autograd = torch._C._AutoDispatchBelowADInplaceOrView  # a dispatch mode then sees composite ops whole
is_autocasting = torch._C._is_any_autocast_enabled
without_torch_function = torch._C.DisableTorchFunction
redispatching = torch.overrides.enable_reentrant_dispatch  # undoes what entering a dispatch mode's handler excludes


def share_storage(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch._C._is_alias_of(first, second)  # type: ignore[attr-defined]


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def entries_of_coo(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and the values of a sparse tensor as they are stored, coalesced or not."""
    return tensor._indices(), tensor._values()


def recursive_filter_op() -> Any:
    """The loop in torchaudio's `lfilter`, once that is imported."""
    return getattr(torch.ops.torchaudio, "_lfilter_core_loop", None)


def tensor_tables(module: torch.nn.Module) -> tuple[Mapping[str, torch.Tensor | None], ...]:
    """Its own parameters and its own buffers, with the entries that are None."""
    return module._parameters, module._buffers


def uncompiled(model: Callable[..., object]) -> Callable[..., Any]:
    """As it was before `torch.compile`."""
    return getattr(model, "_orig_mod", model)


def module_call_code() -> CodeType:
    """The code whose frames have the running module as `self`."""
    return torch.nn.Module._call_impl.__code__


@functools.cache
def written_formals(target: OpOverload) -> tuple[str, ...]:
    return tuple(formal.name for formal in formals_of(target) if formal.is_written)


def written_by(target: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> list[Any]:
    """The arguments that a call updates in place, with the running statistics that a norm's schema leaves out."""
    names = written_formals(target)
    if not names and not _has_statistics(target):
        return []
    named = bind(target, args, kwargs)
    if _has_statistics(target) and (named.get("training") or named.get("use_input_stats")):
        names = tuple(dict.fromkeys((*names, "running_mean", "running_var")))
    return [leaf for name in names for leaf in leaves(named[name]) if not isinstance(leaf, _NOT_TENSORS)]


@functools.cache
def _has_statistics(target: OpOverload) -> bool:
    name = target.overloadpacket.__name__
    return "backward" not in name and "functional" not in name and "running_mean" in str(target._schema)


def is_composite(target: OpOverload) -> bool:
    """Whether eager itself runs this op as a sequence of others."""
    return COMPOSITE in target.py_kernels or has_kernel(target, COMPOSITE)


def is_autocast_op(target: OpOverload, device_type: str) -> bool:
    return has_kernel(target, DispatchKey.AutocastCPU if device_type == "cpu" else DispatchKey.AutocastCUDA)


def has_kernel(target: OpOverload, key: DispatchKey) -> bool:
    name = target.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def eager_decomposition(target: OpOverload) -> Callable[..., Any] | None:
    def decomposition(*args: object, **kwargs: object) -> object:
        with without_torch_function():  # a function mode would start the op over
            return target._op_dk(COMPOSITE, *args, **kwargs)

    return decomposition if has_kernel(target, COMPOSITE) else None


def python_kernel(target: OpOverload) -> Callable[..., Any] | None:
    """The body of an op from `torch.library`. A kernel in C++ would read memory that a traced tensor lacks."""
    keys = (DispatchKey.CPU, DispatchKey.CompositeExplicitAutograd)
    key = next((key for key in keys if has_kernel(target, key)), None)
    if key is None or f"{target.name().replace('::', '/')}/{key.name}" not in torch.library._impls:
        return None
    return functools.partial(torch.library.get_kernel(target, "CPU").call_boxed, torch._C.DispatchKeySet(key))


def decompositions_of(target: OpOverload) -> list[Callable[..., Any]]:
    """The ways in which PyTorch can express an op by others, the most faithful first."""
    ways = target.py_kernels.get(COMPOSITE), eager_decomposition(target), torch._decomp.decomposition_table.get(target)
    return list(dict.fromkeys(filter(None, ways)))


def is_differentiating() -> bool:
    """Whether `torch.func.grad` or its like is running."""
    stack = torch._C._functorch.get_interpreter_stack() or ()
    return any(level.key().name in ("Grad", "Jvp") for level in stack)


def is_in_forward_mode() -> bool:
    """Whether `jvp` is the innermost transform."""
    level = torch._C._functorch.peek_interpreter_stack()
    return level is not None and level.key().name == "Jvp"


def running_backward() -> str:
    """The name of the node that autograd is running, if any."""
    node = torch._C._current_autograd_node()
    return "" if node is None else node.name().rpartition(":")[2]


def has_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def compiling_and_exporting(flag: object) -> contextlib.AbstractContextManager[object]:
    compiler: Any = torch.compiler
    if hasattr(compiler, "_session_flags"):  # newer releases keep these for each thread themselves
        return compiler._session_flags(compiler._IS_COMPILING, compiler._IS_EXPORTING)
    return mock.patch.multiple(compiler, _is_compiling_flag=flag, _is_exporting_flag=flag)


def is_transformed() -> bool:
    """Whether `vmap`, `grad` or `functionalize` is running."""
    return torch._C._functorch.peek_interpreter_stack() is not None


def beneath_transforms(tensor: torch.Tensor) -> torch.Tensor:
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def lazy_signs_kept() -> contextlib.AbstractContextManager[object]:
    """Ops get lazily conjugated or negated tensors as they are."""
    return torch._C._ExcludeDispatchKeyGuard(_LAZY_SIGNS)


def without_autocast() -> contextlib.AbstractContextManager[object]:
    return torch._C._ExcludeDispatchKeyGuard(_AUTOCAST)


@contextlib.contextmanager
def lazy_signs_honoured() -> Iterator[None]:
    """Within a dispatch mode, an op that conjugates or negates lazily inside, as `pinv` does, would ignore that."""
    guard = torch._C._SetExcludeDispatchKeyGuard
    with guard(DispatchKey.Conjugate, False), guard(DispatchKey.Negative, False):
        yield


@contextlib.contextmanager
def _without_modes() -> Iterator[None]:
    modes = [torch._C._pop_torch_dispatch_stack(None) for _ in range(torch._C._len_torch_dispatch_stack())]
    try:
        yield
    finally:
        for mode in reversed(modes):
            torch._C._push_on_torch_dispatch_stack(mode)


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Runs ops for real, in the middle of a trace."""
    with (
        _without_modes(),
        without_torch_function(),
        no_python_dispatcher(),
        torch._C._DisableFuncTorch(),
        below_autograd(),
        without_autocast(),
        lazy_signs_honoured(),
    ):
        yield


@contextlib.contextmanager
def computing_fakes(mode: FakeTensorMode) -> Iterator[None]:
    with untraced(), mode, enable_python_dispatcher():
        yield


def meta_memory(mode: FakeTensorMode, length: int, dtype: torch.dtype) -> torch.Tensor:
    with no_python_dispatcher(), in_kernel_invocation_manager(mode):
        return torch.ops.aten.empty.memory_format([length], dtype=dtype, device=torch.device("meta"))


def fake_view(mode: FakeTensorMode, memory: torch.Tensor, *geometry: object, device: torch.device) -> FakeTensor:
    """A fake tensor with these sizes, strides and offset, over the storage of a meta or fake one."""
    with no_python_dispatcher(), in_kernel_invocation_manager(mode):
        meta = torch.ops.aten.as_strided.default(memory, *geometry)
    return FakeTensor(mode, meta, device)


def new_wrapper(kind: type[Kind], *geometry: object, dtype: torch.dtype, device: torch.device) -> Kind:
    """A tensor with these sizes, strides and offset, and no elements."""
    make: Any = torch.Tensor._make_wrapper_subclass
    return make(kind, *geometry, dtype=dtype, device=device, storage_size=0)


def set_signs(tensor: torch.Tensor, is_conj: bool, is_neg: bool) -> None:
    torch._C._set_conj(tensor, is_conj)
    torch._C._set_neg(tensor, is_neg)


def become(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Make one tensor object into another, for all who hold it."""
    tensor.__class__, tensor.__dict__ = other.__class__, {}
    torch._C._swap_tensor_impl(tensor, other)
