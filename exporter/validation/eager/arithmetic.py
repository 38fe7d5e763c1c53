"""Other ways to do a model's arithmetic. How far they move its results is how far rounding can.

Operands are converted one op at a time, so the model is never copied.
"""

from __future__ import annotations

import random
import re
import weakref
from collections.abc import Callable
from typing import Any

import torch

from exporter.torch_internals import written_by
from exporter.validation.eager.kernel_errors import add_kernel_errors
from exporter.validation.eager.ops import call_with, name_of, storages_of, tensors_in
from onnx_ops.torch_internals import OpOverload

_WIDE = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.complex64: torch.complex128,
}
_BITS = {
    torch.float16: torch.int16,
    torch.bfloat16: torch.int16,
    torch.float32: torch.int32,
    torch.float64: torch.int64,
}
_DROPPED_BITS = {torch.float16: 1, torch.bfloat16: 1, torch.float32: 4, torch.float64: 20}
_BITS_BEYOND_FLOAT32 = 29
_LOOK_UP = torch.ops.aten.embedding.default  # its few rows are converted, and not its table
_MATRIX_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
_PRODUCTS = (*_MATRIX_PRODUCTS, torch.ops.aten.convolution.default)
_LARGE = 1 << 16  # elements
_BLOCK = 1 << 18  # elements of a weight that are converted at a time

# Runtimes approximate these to an absolute error, which near a zero of the function is a large relative one.
_APPROXIMATED = re.compile(
    r"(a?(sin|cos|tan)h?|elu|celu|gelu|glu|silu|erfc?|erfinv|expm1|log1p|logit|(di|l)gamma|mish|sigmoid|sinc|softplus"
    r"|special_\w+|log_sigmoid_forward|mkldnn_rnn_layer|_log_softmax)_?"
)
# Their inner sums cancel, so a small gradient has the rounding of a large one.
_SUMS_INSIDE = re.compile(r"(mkldnn_rnn_layer|_scaled_dot_product_.*|_ctc_loss)_backward")
# These round nothing themselves, so on the user's own numbers they have one right answer.
_EXACT = re.compile(
    r"(eq|ne|lt|le|gt|ge|floor|ceil|round|trunc|frac|sign|fmod|remainder|floor_divide|_to_copy|sort|topk|mode|kthvalue"
    r"|(nan)?median|(arg|cum)?(max|min)|searchsorted|bucketize|isin|_?unique.*|.*max_pool.*)_?"
)
# Factorisations that hold whatever sign a column of one result has, and with it the row of another.
_UP_TO_SIGN: dict[str, tuple[int, ...]] = {
    "_linalg_svd": (0, 2),
    "linalg_qr": (0, 1),
    "_linalg_eigh": (1,),
    "linalg_eig": (1,),
}


def in_float64(op: OpOverload, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    """Run an op in float64, whatever precision its operands have or it asks for."""
    if _looks_at_memory(op):
        return op(*args, **kwargs)
    if op is _LOOK_UP:
        rows = op(*args, **kwargs)
        return rows.to(_WIDE.get(rows.dtype, rows.dtype))
    if op in _MATRIX_PRODUCTS and not kwargs and (product := _blockwise(*tensors_in(args))) is not None:
        return product
    written = written_by(op, args, kwargs)
    narrow = next((tensor.dtype for tensor in written if tensor.dtype in _WIDE), None)

    def convert(operand: object) -> object:
        if isinstance(operand, torch.dtype):
            return operand if narrow else _WIDE.get(operand, operand)
        if not isinstance(operand, torch.Tensor) or any(operand is tensor for tensor in written):
            return operand
        if narrow:  # a write into a buffer or an input, which keeps its dtype
            return operand.to(narrow) if operand.dtype == _WIDE[narrow] else operand
        return operand.to(_WIDE.get(operand.dtype, operand.dtype))

    result = call_with(convert, _stably(op), args, kwargs)
    if torch.Tag.pointwise in op.tags and not written and getattr(result, "dtype", None) in _WIDE:
        # Its operands are integers, as in `log` of a count, and it chose the default dtype itself.
        return call_with(
            lambda operand: operand.double() if isinstance(operand, torch.Tensor) else operand, op, args, kwargs
        )
    return result


class Perturbed:
    """Runs ops as another correct implementation might: the rounding of last bits, ties and signs chosen at random.

    The rounding depends on the value alone and spares short numbers, so equal values stay equal and 2.5 stays 2.5.
    """

    def __init__(self, seed: int, float64_is_narrowed: bool = False, spares_large: bool = False) -> None:
        """`spares_large` is for a training step, most of whose work is the optimizer's, and adds little rounding."""
        self._spares_large = spares_large
        self._generator = torch.Generator().manual_seed(seed)
        self._multiplier = random.Random(seed).getrandbits(63) | 1
        self._computed: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._dropped = dict(_DROPPED_BITS)
        if float64_is_narrowed:
            self._dropped[torch.float64] = _BITS_BEYOND_FLOAT32 + _DROPPED_BITS[torch.float32]

    def __call__(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, object]) -> object:
        if _looks_at_memory(op) or op is _LOOK_UP:
            return op(*args, **kwargs)
        written = written_by(op, args, kwargs)

        def convert(operand: object) -> object:
            if not isinstance(operand, torch.Tensor) or any(operand is tensor for tensor in written):
                return operand
            if self._spares_large and operand.numel() > _LARGE and op not in _PRODUCTS:
                return operand
            # Rounding the other operand of a product does as much as rounding its weights, for far less work.
            is_weight = op in _PRODUCTS and operand.numel() > _LARGE and operand is not args[name_of(op) == "addmm"]
            is_spared = is_weight or _EXACT.fullmatch(name_of(op))
            return operand if is_spared and self._computed.isdisjoint(storages_of(operand)) else self._rounded(operand)

        kernel: Callable[..., Any] = self._shuffled_topk if op is torch.ops.aten.topk.default else _stably(op)
        result = call_with(convert, kernel, args, kwargs)
        if op.namespace == "quantized" and getattr(result, "is_quantized", False):
            return self._requantized(result)
        if (step := _fake_step(op, args)) is not None and not self._computed.isdisjoint(storages_of(args[0])):
            self._stepped(next(tensors_in(result)), step)  # the runtime fuses it with the op before it
        self._computed.update(storages_of(result))
        if _APPROXIMATED.fullmatch(name_of(op)):
            self._nudge(next(tensors_in(result)))
        elif _SUMS_INSIDE.fullmatch(name_of(op)):
            for gradient in filter(torch.numel, tensors_in(result)):
                self._nudge(gradient, gradient.nan_to_num(0, 0, 0).abs().amax())
        elif _APPROXIMATED.fullmatch(name_of(op).removesuffix("_backward")) and result.shape == args[0].shape:
            self._nudge(result, args[0])
        elif name_of(op) in _UP_TO_SIGN:
            self._flip_signs(*(result[place] for place in _UP_TO_SIGN[name_of(op)]))
        else:
            add_kernel_errors(name_of(op), args, result, self._signs)
        return result

    def _rounded(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.layout != torch.strided:
            return tensor
        if tensor.is_complex():
            parts = self._rounded(torch.view_as_real(tensor.resolve_conj()))
            return torch.empty_like(tensor).copy_(torch.complex(parts[..., 0], parts[..., 1]))
        if tensor.dtype not in _BITS:
            return tensor
        bits, dropped = tensor.resolve_neg().view(_BITS[tensor.dtype]), self._dropped[tensor.dtype]
        width = torch.iinfo(bits.dtype).bits
        mask = (1 << dropped) - 1
        threshold = ((bits >> dropped) * (self._multiplier >> (64 - width) | 1) >> (width - dropped)) & mask
        rounded = ((bits + threshold) & ~mask).view(tensor.dtype)
        return torch.where(rounded.isfinite() & tensor.isfinite(), rounded, tensor)

    def _requantized(self, result: torch.Tensor) -> torch.Tensor:
        step, zero_point = result.q_scale(), result.q_zero_point()
        return torch.quantize_per_tensor(self._stepped(result.dequantize(), step), step, zero_point, result.dtype)

    def _stepped(self, real: torch.Tensor, step: float) -> torch.Tensor:
        """Integer kernels round the bias and the scales each in their own way, which moves some codes by a step."""
        is_moved = (self._signs(real) + self._signs(real) > 0) & (real != 0)
        return real.add_(is_moved * self._signs(real) * step)

    def _nudge(self, result: torch.Tensor, factor: torch.Tensor | int = 1) -> None:
        if result.dtype not in _BITS:
            return
        as_float32 = result.dtype != torch.float64 or self._dropped[torch.float64] > _BITS_BEYOND_FLOAT32
        step = torch.finfo(torch.float32 if as_float32 else torch.float64).eps
        result.add_(self._signs(result) * factor, alpha=2 * step)

    def _signs(self, like: torch.Tensor) -> torch.Tensor:
        signs = torch.empty(like.shape, dtype=torch.int8, device="cpu").random_(2, generator=self._generator)
        return signs.mul_(2).sub_(1).to(like)

    def _flip_signs(self, columns: torch.Tensor, rows: torch.Tensor | None = None) -> None:
        if columns.dim() < 2:  # not asked for
            return
        count = max(columns.shape[-1], 0 if rows is None else rows.shape[-2])
        signs = (torch.randint(2, (count,), generator=self._generator, device="cpu") * 2 - 1).to(columns)
        signs = signs * 1j if columns.is_complex() else signs
        columns.mul_(signs[: columns.shape[-1]])
        if rows is not None:
            rows.mul_(signs[: rows.shape[-2], None].conj())

    def _shuffled_topk(
        self, tensor: torch.Tensor, k: int, dim: int = -1, *options: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if tensor.dim() == 0 or not tensor.is_floating_point():  # no rounding makes or breaks a tie of integers
            return torch.topk(tensor, k, dim, *options)
        order = torch.randperm(tensor.shape[dim], generator=self._generator, device="cpu").to(tensor.device)
        values, indices = torch.topk(tensor.index_select(dim, order), k, dim, *options)
        return values, order[indices]


def _blockwise(*operands: torch.Tensor) -> torch.Tensor | None:
    """A linear layer in float64, with no whole copy of its weight. None unless that is large."""
    *biases, rows, weight = operands
    is_plain = all(operand.layout == torch.strided and operand.is_floating_point() for operand in operands)
    if not is_plain or weight.numel() <= _BLOCK:
        return None
    rows = rows.double()
    product = torch.cat([rows.mm(block.double()) for block in weight.split(max(1, _BLOCK // len(weight)), 1)], 1)
    return product.add_(biases[0]) if biases else product


def _fake_step(op: OpOverload, args: tuple[Any, ...]) -> float | None:
    """The scale, if the op fake-quantizes a whole tensor."""
    if "fake_quantize_per_tensor_affine" in name_of(op) and "backward" not in name_of(op):
        return float(args[1])
    is_fused = name_of(op) == "_fused_moving_avg_obs_fq_helper"
    return float(args[5]) if is_fused and args[2] and args[5].numel() == 1 else None


def _stably(op: OpOverload) -> Callable[..., Any]:
    """Unless asked, eager's sort keeps no order among equal values. A file's does."""
    if op is torch.ops.aten.sort.default:
        return lambda tensor, dim=-1, descending=False: torch.sort(tensor, dim=dim, descending=descending, stable=True)
    return (lambda *args, **kwargs: op(*args, **kwargs | {"stable": True})) if op is torch.ops.aten.sort.stable else op


def _looks_at_memory(op: OpOverload) -> bool:
    """Whether a converted copy of an operand would change the op's meaning."""
    name = name_of(op)
    hidden_view = name.startswith(("as_strided", "unsafe_", "_unsafe_view", "view_copy", "set_"))
    return op.is_view or hidden_view or torch.Tag.inplace_view in op.tags
