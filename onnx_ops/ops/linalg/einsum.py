"""Einstein summation, and the contractions that are special cases of it."""

import collections
import string
from collections.abc import Hashable, Sequence
from typing import Any

from onnx_ops.core import (
    AS_WELL,
    BOOL,
    INT32,
    Complex,
    Tensor,
    Unsupported,
    Value,
    aten,
    axis_of,
    cast,
    full,
    lowers,
    op,
    permute,
    squeeze,
    unsqueeze,
)
from onnx_ops.core.promotion import common_dtype

Labels = Sequence[Hashable]


def contract(operands: Sequence[Tensor], terms: Sequence[Labels], result: Labels) -> Any:
    """Multiply the operands, whose axes are labelled by `terms`, and sum over every label that `result` lacks."""
    for index, operand in enumerate(operands):
        if isinstance(operand, Complex):  # the sum is linear in each operand
            real, imag = (
                contract([*operands[:index], part, *operands[index + 1 :]], terms, result)
                for part in (operand.real, operand.imag)
            )
            if isinstance(real, Complex):
                return Complex(real.real - imag.imag, real.imag + imag.real)
            return Complex(real, imag)
    reals = [operand for operand in operands if isinstance(operand, Value)]
    return _contract_real(reals, [list(term) for term in terms], list(result))


def _contract_real(operands: list[Value], terms: list[list[Hashable]], result: list[Hashable]) -> Value:
    if operands[0].dtype == BOOL:
        return _contract_real([operand.to(INT32) for operand in operands], terms, result).to(BOOL)
    source = {}  # for each label, an axis that is not broadcast
    for operand, term in zip(operands, terms, strict=True):
        for axis, label in enumerate(term):
            if label not in source or operand.dims[axis] != 1:
                source[label] = operand, axis
    if any(0 in operand.dims for operand in operands):
        return full([source[label][0].size(source[label][1]) for label in result], 0, operands[0].dtype)
    if len(operands) == 1 and len(set(terms[0])) == len(terms[0]) == len(result):
        return permute(operands[0], [terms[0].index(label) for label in result])
    if len(source) > len(string.ascii_letters):
        raise Unsupported("ONNX's Einsum has letters for 52 axes at most")
    dims = {label: operand.dims[axis] for label, (operand, axis) in source.items()}
    letters = dict(zip(source, string.ascii_letters, strict=False))
    for index, (operand, term) in enumerate(zip(operands, terms, strict=True)):  # ONNX's labels do not broadcast
        ones = [axis for axis, label in enumerate(term) if operand.dims[axis] == 1 != dims[label]]
        operands[index], terms[index] = squeeze(operand, ones), [x for axis, x in enumerate(term) if axis not in ones]
    *inputs, output = ("".join(letters[label] for label in term) for term in (*terms, result))
    return op.Einsum(*operands, equation=f"{','.join(inputs)}->{output}").shaped([dims[label] for label in result])


@lowers(aten.einsum, complex=AS_WELL)
def einsum(equation: str, tensors: Sequence[Tensor], *, path: Sequence[int] | None = None) -> Any:
    inputs, arrow, output = "".join(equation.split()).partition("->")
    terms = [_labels(term, tensor.rank) for term, tensor in zip(inputs.split(","), tensors, strict=True)]
    counts = collections.Counter(label for term in terms for label in term)
    if not arrow:
        output = "..." + "".join(sorted(x for x, count in counts.items() if isinstance(x, str) and count == 1))
    elided = sum(isinstance(label, int) for label in counts)
    dtype = common_dtype(tensors)
    return contract([cast(t, dtype) for t in tensors], terms, _labels(output, len(output) - len("...") + elided))


def _labels(term: str, rank: int) -> list[Hashable]:
    """The axes under an ellipsis are numbered from the right, as they broadcast."""
    before, ellipsis, after = term.partition("...")
    return [*before, *range(len(before) + len(after) - rank if ellipsis else 0, 0), *after]


@lowers(aten.tensordot, complex=AS_WELL)
def tensordot(self: Tensor, other: Tensor, dims_self: Sequence[int], dims_other: Sequence[int]) -> Tensor:
    left, right = list(range(self.rank)), list(range(self.rank, self.rank + other.rank))
    for own, its in zip(dims_self, dims_other, strict=True):
        right[its] = left[own]
    return contract([self, other], [left, right], [x for x in left + right if (x in left) != (x in right)])


@lowers(aten.bilinear, complex=AS_WELL)
def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = einsum("...i,oij,...j->...o", [input1, weight, input2])
    return product if bias is None else product + bias


@lowers(aten._trilinear)
def trilinear(*arguments: Any) -> Value:
    operands, expanded, summed = arguments[:3], arguments[3:6], arguments[6]
    spread = [unsqueeze(operand, axes) for operand, axes in zip(operands, expanded, strict=True)]
    axes, gone = range(spread[0].rank), {axis_of(spread[0], dim) for dim in summed}
    return contract(spread, [axes] * 3, [axis for axis in axes if axis not in gone])
