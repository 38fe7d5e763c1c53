"""The private names of PyTorch that the exporter reads. Those that it patches are in `capture/torch_hooks.py`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._decomp
from torch import _VF as native_functions
from torch import _check as check
from torch import _sym_log2 as sym_log2  # type: ignore[attr-defined]
from torch._C import DispatchKey
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv, statically_known_true
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._sympy.printers import PythonPrinter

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
    "sym_log2",
]

COMPOSITE = DispatchKey.CompositeImplicitAutograd


def share_storage(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch._C._is_alias_of(first, second)  # type: ignore[attr-defined]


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


def is_composite(target: OpOverload) -> bool:
    """Whether eager itself runs this op as a sequence of others."""
    return COMPOSITE in target.py_kernels or has_kernel(target, COMPOSITE)


def is_autocast_op(target: OpOverload, device_type: str) -> bool:
    return has_kernel(target, DispatchKey.AutocastCPU if device_type == "cpu" else DispatchKey.AutocastCUDA)


def has_kernel(target: OpOverload, key: DispatchKey) -> bool:
    name = target.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def decompositions_of(target: OpOverload) -> list[Callable[..., Any]]:
    """The ways in which PyTorch can express an op by others, the most faithful first."""
    native = functools.partial(target._op_dk, COMPOSITE) if has_kernel(target, COMPOSITE) else None
    ways = target.py_kernels.get(COMPOSITE), native, torch._decomp.decomposition_table.get(target)
    return list(dict.fromkeys(filter(None, ways)))


@contextlib.contextmanager
def lazy_signs_honoured() -> Iterator[None]:
    """Within a dispatch mode, an op that conjugates or negates lazily inside, as `pinv` does, would ignore that."""
    guard = torch._C._SetExcludeDispatchKeyGuard
    with guard(DispatchKey.Conjugate, False), guard(DispatchKey.Negative, False):
        yield


@contextlib.contextmanager
def computing_fakes(fake_mode: FakeTensorMode) -> Iterator[None]:
    """Runs ops on fake tensors, below autograd, so that a dispatch mode sees composite ops whole."""
    with fake_mode, enable_python_dispatcher(), torch.no_grad(), torch._C._AutoDispatchBelowAutograd():
        yield
