"""The functions that make sparse tensors, and those that take them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from exporter.capture.overrides.data import needs_tracing, tensor_from
from exporter.capture.overrides.signatures import Function, Overrides
from exporter.capture.sparse.entries import Entries, rows_from, starts_of
from exporter.capture.sparse.stand_in import Sparse, unsupported
from exporter.torch_internals import SPARSE_FUNCTIONS, check

Rule = Callable[..., Any]  # it gets stand-ins, and gives NotImplemented for arguments that it does not take

_KEEPING_ZERO = ("abs", "relu", "sqrt", "sin", "tanh", "log1p", "expm1", "sign", "square")
_CASTS = ("to", "float", "double", "half", "bfloat16", "long", "int", "bool", "cpu", "cuda")


def _dense_from(data: Any, dtype: torch.dtype | None, device: Any) -> Tensor:
    if isinstance(data, Tensor):
        return data.to(device=device, dtype=dtype)
    return tensor_from(data, dtype, device) if needs_tracing(data) else torch.tensor(data, dtype=dtype, device=device)


def _extent(indices: Tensor) -> Any:
    return indices.max().item() + 1


def _coo(
    _: Function,
    indices: Any,
    values: Any,
    size: Sequence[int] | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: object = None,
    is_coalesced: bool | None = None,
    **__: object,
) -> Sparse:
    indices, values = _dense_from(indices, torch.int64, device), _dense_from(values, dtype, device)
    check(indices.shape[1] == values.shape[0])
    if size is None:
        size = [*(_extent(row) for row in indices.unbind()), *values.shape[1:]]
    return Sparse.of(Entries(indices, values, tuple(size), bool(is_coalesced)))


def _csr(
    _: Function,
    crow_indices: Any,
    col_indices: Any,
    values: Any,
    size: Sequence[int] | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: object = None,
    **__: object,
) -> Sparse:
    starts, columns = _dense_from(crow_indices, None, device), _dense_from(col_indices, None, device)
    values = _dense_from(values, dtype, device)
    if starts.ndim != 1:
        raise TypeError("a CSR tensor with a batch is not supported")
    check(columns.shape[0] == values.shape[0])
    check(size is None or starts.shape[0] == size[0] + 1)
    size = [starts.shape[0] - 1, _extent(columns), *values.shape[1:]] if size is None else size
    return Sparse.of(Entries.from_compressed(starts, columns, values, size), torch.sparse_csr)


def _compressed(_: Function, rows: Tensor, size: int, *, out_int32: bool = False) -> Tensor:
    return starts_of(rows, size).to(torch.int32 if out_int32 else torch.int64)


def _expanded(
    _: Function, starts: Tensor, columns: Tensor, *, out_int32: bool = False, transpose: bool = False
) -> Tensor:
    pair = [rows_from(starts, columns.shape[0]), columns.long()]
    return torch.stack(pair[::-1] if transpose else pair).to(torch.int32 if out_int32 else torch.int64)


def _to_sparse(
    function: Function, self: Tensor, sparse_dim: int | None = None, *, layout: torch.layout = torch.sparse_coo
) -> Sparse:
    if layout not in (torch.sparse_coo, torch.sparse_csr) or (layout == torch.sparse_csr and self.ndim != 2):
        raise unsupported(function)
    if self.layout == torch.strided:
        return Sparse.of(Entries.from_dense(self, sparse_dim or self.ndim), layout)
    sparse = Sparse.standing_for(self)
    return Sparse.of(sparse.entries, layout, is_tidy=sparse.is_tidy)


def _product(left: Tensor, right: Tensor, reduce: str = "sum") -> Any:
    if isinstance(left, Sparse) == isinstance(right, Sparse) or reduce not in ("sum", "mean"):
        return NotImplemented
    check(left.shape[-1] == right.shape[0])
    if isinstance(right, Sparse):
        return right.entries.transposed(0, 1).product(left.t()).t().contiguous()
    assert isinstance(left, Sparse)
    if reduce == "sum":
        return left.entries.product(right)
    counts = left.stored().row_starts().diff().clamp(min=1)
    return left.entries.product(right) / counts.unsqueeze(1)


def _addmm(base: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    if isinstance(base, Sparse) or (product := _product(left, right)) is NotImplemented:
        return NotImplemented
    return torch.add(base * beta, product, alpha=alpha) if beta else product * alpha


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    rows = input if isinstance(input, Sparse) else input.reshape(-1, input.shape[-1])
    if (product := _product(rows, _transposed(weight) if isinstance(weight, Sparse) else weight.t())) is NotImplemented:
        return product
    product = product.view(*input.shape[:-1], weight.shape[0])
    return product if bias is None else product + bias


def _transposed(self: Sparse, dim0: int = 0, dim1: int = -1) -> Sparse:
    """That of a CSR tensor is CSC in eager. This one says so, and then takes part only in products."""
    flipped = {torch.sparse_csr: torch.sparse_csc, torch.sparse_csc: torch.sparse_csr}
    return Sparse.of(self.entries.transposed(dim0, dim1), flipped.get(self.layout, self.layout))


def _scaled(operator: Callable[[Tensor, Any], Tensor], self: Any, other: Any) -> Any:
    if isinstance(other, Sparse):
        is_product = operator is torch.mul and not isinstance(self, Sparse)
        return _scaled(operator, other, self) if is_product else NotImplemented
    is_spread = isinstance(other, Tensor) and other.ndim > 0
    factor = self.entries.picked_from(other) if is_spread else other
    return self.like(self.entries.mapped(lambda values: operator(values, factor)))


def _sum_of(sign: int, self: Tensor, other: Tensor, *, alpha: float = 1) -> Any:
    if not isinstance(other, Sparse):
        return NotImplemented
    added = other.entries.mapped(lambda values: values * (sign * alpha))
    if not isinstance(self, Sparse):
        return self + added.dense()
    for ours, theirs in zip(self.shape, other.shape, strict=True):
        check(ours == theirs)
    return Sparse.of(self.entries.joined(added), self.layout, is_tidy=self.is_tidy and other.is_tidy)


def _sum(self: Sparse, dim: int | Sequence[int] | None = None) -> Any:
    if self.layout != torch.sparse_coo and dim is not None:
        return NotImplemented
    summed = self.entries.summed(range(self.ndim) if dim is None else [dim] if isinstance(dim, int) else dim)
    return Sparse.of(summed, is_tidy=True) if isinstance(summed, Entries) else summed


def _power(self: Sparse, exponent: object) -> Any:
    if not (isinstance(exponent, (int, float)) and exponent > 0):
        return NotImplemented
    return self.like(self.entries.merged().mapped(lambda values: values**exponent))


def _on_values(name: str, *, merges: bool) -> Rule:
    def rule(self: Any, *args: object, **kwargs: object) -> Any:
        if not isinstance(self, Sparse) or any(isinstance(other, Sparse) for other in args):
            return NotImplemented
        entries = self.entries.merged() if merges else self.stored() if name in _CASTS else self.entries
        return self.like(entries.mapped(lambda values: getattr(values, name)(*args, **kwargs)))

    return rule


def _part(layouts: Sequence[torch.layout], take: Callable[[Entries], object]) -> Rule:
    return lambda self: take(self.stored()) if self.layout in layouts else NotImplemented


def _named(rule: Rule, *names: str) -> dict[object, Rule]:
    """For the methods and the functions with these names."""
    return {getattr(owner, name): rule for owner in (Tensor, torch) for name in names if hasattr(owner, name)}


_COO, _CSR = [torch.sparse_coo], [torch.sparse_csr]
_RULES: dict[object, Rule] = {
    **_named(_product, "mm", "matmul", "__matmul__", "mv", "spmm"),
    **_named(lambda self, other: _product(other, self), "__rmatmul__"),
    **_named(_addmm, "addmm"),
    **_named(_transposed, "t", "transpose"),
    **_named(functools.partial(_scaled, torch.mul), "mul", "__mul__", "__rmul__"),
    **_named(functools.partial(_scaled, torch.div), "div", "__truediv__"),
    **_named(functools.partial(_sum_of, 1), "add", "__add__"),
    **_named(functools.partial(_sum_of, -1), "sub", "__sub__"),
    **_named(_sum, "sum"),
    **_named(_power, "pow", "__pow__"),
    **{key: _on_values(name, merges=True) for name in _KEEPING_ZERO for key in _named(_sum, name)},
    **{key: _on_values(name, merges=False) for name in ("neg", "clone", "detach") for key in _named(_sum, name)},
    **{getattr(Tensor, name): _on_values(name, merges=False) for name in _CASTS},
    **dict.fromkeys((Tensor.T.__get__, Tensor.mT.__get__), _transposed),  # type: ignore[attr-defined]
    **dict.fromkeys((Tensor.indices, SPARSE_FUNCTIONS["indices"]), _part(_COO, lambda stored: stored.indices)),
    **dict.fromkeys((Tensor.values, SPARSE_FUNCTIONS["values"]), _part(_COO + _CSR, lambda stored: stored.values)),
    SPARSE_FUNCTIONS["count"]: _part(_COO + _CSR, lambda stored: stored.values.shape[0]),
    SPARSE_FUNCTIONS["sum"]: _sum,
    Tensor.crow_indices: _part(_CSR, Entries.row_starts),
    Tensor.col_indices: _part(_CSR, lambda stored: stored.indices.select(0, 1)),
    Tensor.to_dense: lambda self, **_: self.entries.dense(),
    Tensor.coalesce: lambda self: Sparse.of(self.entries, is_tidy=True),
    Tensor.is_coalesced: lambda self: self.is_tidy,
    Tensor.sparse_dim: lambda self: self.entries.sparse_axes,
    Tensor.dense_dim: lambda self: self.ndim - self.entries.sparse_axes,
    F.linear: _linear,
    torch.sparse.mm: _product,
    torch.sparse.addmm: _addmm,
    torch.sparse.softmax: lambda self, dim: Sparse.of(self.entries.softmax(dim)),
}
_MAKING: Overrides = {
    torch.sparse_coo_tensor: _coo,
    torch.sparse_csr_tensor: _csr,
    Tensor.to_sparse: _to_sparse,
    SPARSE_FUNCTIONS["compress"]: _compressed,
    SPARSE_FUNCTIONS["expand"]: _expanded,
    Tensor.to_sparse_csr: functools.partial(_to_sparse, layout=torch.sparse_csr),
}


def _is_sparse(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout not in (torch.strided, torch.jagged)


def _either(rule: Rule, on_dense: Function | None, function: Function, /, *args: Any, **kwargs: Any) -> object:
    if not (any(map(_is_sparse, args)) or any(map(_is_sparse, kwargs.values()))):
        return on_dense(function, *args, **kwargs) if on_dense else function(*args, **kwargs)
    operands = [Sparse.standing_for(arg) if _is_sparse(arg) else arg for arg in args]
    if any(map(_is_sparse, kwargs.values())) or (result := rule(*operands, **kwargs)) is NotImplemented:
        raise unsupported(function)
    return result


def with_sparse(others: Overrides) -> Overrides:
    """The other overrides still get every call on dense tensors."""
    taking = {key: functools.partial(_either, rule, others.get(key)) for key, rule in _RULES.items()}
    return others | taking | _MAKING
