"""The tensors that a model gets while it is traced."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import torch

from exporter.capture.signals import Refusal
from exporter.program.statements import Block, Op
from exporter.program.tensors import Storage, Variable
from exporter.torch_internals import NO_TORCH_FUNCTION
from onnx_ops.torch_internals import OpOverload


class _Tracer(Protocol):
    op_checks: list[Callable[[Op], None]]

    def override(self, function: Callable[..., object], *args: object) -> Any: ...
    def may_have_other_names(self, variable: Variable) -> bool: ...
    def variable(self, tensor: torch.Tensor) -> Variable: ...


class Traced(torch.Tensor):
    """It has a variable's dtype, device, sizes and strides, but no elements."""

    tracer: _Tracer
    variable: Variable
    block: Block  # where the variable is defined

    __torch_function__ = NO_TORCH_FUNCTION  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: Iterable[type], args: object = (), kwargs: object = None
    ) -> bool:
        if "compatible_shallow_copy" in func.name():  # asked by an assignment to `.data`
            return True
        if any(kind is not cls for kind in types):
            return NotImplemented
        raise RuntimeError(f"{func} runs outside the trace, such as in another thread, on a tensor of the trace")

    def described(self) -> str:
        sizes = ", ".join(size.node.str() if isinstance(size, torch.SymInt) else str(size) for size in self.shape)
        return f"tensor(..., size=({sizes}), dtype={self.dtype})"

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return self.tracer.override(torch.Tensor.__repr__, self)

    def __format__(self, format_spec: str) -> str:
        return repr(self)

    def __copy__(self) -> torch.Tensor:
        return self.detach()

    def __deepcopy__(self, memo: dict[object, list[Storage]]) -> torch.Tensor:
        """In eager the copies of two views of one memory share theirs."""
        key = Traced if self.tracer.may_have_other_names(self.variable) else self.variable.storage
        twin, together = self.detach().clone(), memo.setdefault(key, [])
        together.append(self.tracer.variable(twin).storage)

        def check(op: Op) -> None:
            if any(written.storage in together for written in op.written):
                raise Refusal("a deep copy of tensors that share memory is written to.", "Clone them one by one.")

        self.tracer.op_checks.extend([check] * (len(together) == 2))
        return twin

    # Inside PyTorch's own Python functions the function mode is off, so these do not rely on it.
    def __bool__(self) -> bool:
        return bool(self.item())

    def __getitem__(self, index: object) -> torch.Tensor:
        return self.tracer.override(torch.Tensor.__getitem__, self, index)

    def __setitem__(self, index: object, value: object) -> None:
        self.tracer.override(torch.Tensor.__setitem__, self, index, value)

    def tolist(self) -> Any:
        return self.tracer.override(torch.Tensor.tolist, self)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of a 0-d tensor")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[torch.Tensor]:
        return (self[index] for index in range(len(self)))

    def __int__(self) -> int:
        return int(self.item())

    __index__ = __int__

    def __float__(self) -> float:
        return float(self.item())
