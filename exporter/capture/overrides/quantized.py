"""The quantized tensors and ops of `torch.ao.quantization`, as float ops between quantize and dequantize."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from exporter.capture.overrides.observers import choose_grid
from exporter.capture.overrides.signatures import Overrides, ToTensor
from exporter.capture.overrides.torch_internals import quantized_decomposed
from exporter.capture.traced import Traced
from exporter.capture.tracer import current_tracer
from exporter.torch_internals import untraced
from onnx_ops.core.arguments import formals_of, leaves, map_leaves

_CODES = {torch.quint8: torch.uint8, torch.qint8: torch.int8, torch.qint32: torch.int32}


class QuantizationParameters(NamedTuple):
    scale: float
    zero_point: float
    dtype: torch.dtype

    @property
    def arguments(self) -> tuple[object, ...]:
        return self.scale, self.zero_point, *_codes_of(self.dtype)


def _codes_of(dtype: torch.dtype) -> tuple[int, int, torch.dtype]:
    """The least, the greatest, and their own dtype."""
    return torch.iinfo(_CODES[dtype]).min, torch.iinfo(_CODES[dtype]).max, _CODES[dtype]


class Quantized(Traced):
    """Its variable holds the real numbers that its codes stand for."""

    grid: QuantizationParameters
    codes: Tensor
    numbers: Tensor

    @classmethod
    def of(cls, real: Tensor, grid: QuantizationParameters) -> Quantized:
        tracer = current_tracer()
        tensor = tracer.wrapped(tracer.variable(real))
        tensor.__class__ = cls
        return tensor.become(real, grid)

    def become(self, real: Tensor, grid: QuantizationParameters) -> Quantized:
        ops = quantized_decomposed()
        self.grid, self.codes = grid, ops.quantize_per_tensor(real, *grid.arguments)
        self.numbers = ops.dequantize_per_tensor(self.codes, *grid.arguments)
        self.variable = self.tracer.variable(self.numbers)
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:  # type: ignore[override]
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__.partition(".")[0]
        first = next(leaf for leaf in leaves([args, kwargs or {}]) if isinstance(leaf, Quantized))
        if name in _ABOUT:
            return _ABOUT[name](first)
        args, kwargs = map_leaves(_real, [args, kwargs or {}])
        is_in_place = (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace")
        results = function(*args, **kwargs)
        if not any(isinstance(leaf, Tensor) and leaf.is_floating_point() for leaf in leaves(results)):
            return results
        grid = _grid_after(name.strip("_"), first.grid)
        if is_in_place:
            return first.become(results, grid)
        if isinstance(results, Tensor):
            return cls.of(results, grid)
        return type(results)([cls.of(part, grid) if part.is_floating_point() else part for part in results])


_ABOUT: dict[str, Callable[[Quantized], object]] = {
    "dequantize": lambda tensor: tensor.numbers.clone(),
    "int_repr": lambda tensor: tensor.codes.clone(),
    "q_scale": lambda tensor: tensor.grid.scale,
    "q_zero_point": lambda tensor: tensor.grid.zero_point,
    "qscheme": lambda _: torch.per_tensor_affine,
    "dtype": lambda tensor: tensor.grid.dtype,
    "is_quantized": lambda _: True,
}
_KEEPING_THE_GRID = frozenset(
    """
    T adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d avg_pool1d avg_pool2d avg_pool3d cat channel_shuffle
    chunk clamp clone constant_pad_nd contiguous cpu detach dropout expand flatten flip getitem hardtanh index
    index_select interpolate max max_pool1d max_pool2d max_pool3d mean min narrow pad permute pixel_shuffle
    pixel_unshuffle relu relu6 repeat reshape select slice split split_with_sizes squeeze t to transpose unbind
    unflatten unsqueeze upsample_bilinear2d upsample_nearest1d upsample_nearest2d upsample_nearest3d view
    """.split()  # noqa: SIM905
)


def _grid_after(name: str, grid: QuantizationParameters) -> QuantizationParameters:
    lowest = _codes_of(grid.dtype)[0]
    if name in ("sigmoid", "hardsigmoid"):
        return QuantizationParameters(1 / 256, lowest, grid.dtype)
    if name == "tanh":
        return QuantizationParameters(1 / 128, lowest + 128, grid.dtype)
    if name not in _KEEPING_THE_GRID:
        raise RuntimeError(f"{name} of a quantized tensor cannot be exported; dequantize before it")
    return grid


def _real(leaf: object) -> object:
    return leaf.numbers if isinstance(leaf, Quantized) else leaf


def _number(given: float | Tensor) -> float:
    return given.item() if isinstance(given, Tensor) else given


def _quantize(_: object, input: Tensor, scale: float | Tensor, zero_point: int | Tensor, dtype: Any) -> Quantized:
    kinds = {13: torch.quint8, 12: torch.qint8, 14: torch.qint32}  # TorchScript passes a dtype as its number
    return Quantized.of(input, QuantizationParameters(_number(scale), _number(zero_point), kinds.get(dtype, dtype)))


def _unpacked(
    unpack: Callable[..., tuple[Tensor, Tensor | None]], packed: torch.ScriptObject
) -> tuple[Tensor, Tensor | None]:
    with untraced():
        weight, bias = unpack(packed)
        bias = None if bias is None else bias.detach()
        if not weight.is_quantized:
            return weight, bias
        codes = weight.int_repr().contiguous()
        grid: list[object]
        if weight.qscheme() == torch.per_tensor_affine:
            dequantize, grid = "dequantize_per_tensor", [weight.q_scale(), weight.q_zero_point()]
        else:
            dequantize = "dequantize_per_channel"
            grid = [weight.q_per_channel_scales(), weight.q_per_channel_zero_points(), weight.q_per_channel_axis()]
    return getattr(quantized_decomposed(), dequantize)(codes, *grid, *_codes_of(weight.dtype)), bias


def _linear(input: Tensor, packed: torch.ScriptObject) -> Tensor:
    return F.linear(input, *_unpacked(torch.ops.quantized.linear_unpack, packed))


def dynamic_linear(input: Tensor, packed: torch.ScriptObject, reduce_range: bool = False) -> Tensor:
    ops, limits = quantized_decomposed(), (0, 255, torch.uint8)
    scale, zero_point = choose_grid(input.min(), input.max(), 0, 127 if reduce_range else 255)
    codes = ops.quantize_per_tensor.tensor(input, scale, zero_point, *limits)
    return _linear(ops.dequantize_per_tensor.tensor(codes, scale, zero_point, *limits), packed)


def half_linear(input: Tensor, packed: torch.ScriptObject) -> Tensor:
    return F.linear(input, *_unpacked(torch.ops.quantized.linear_unpack_fp16, packed))


def _convolution(name: str, input: Tensor, packed: Any) -> Tensor:
    weight, bias = _unpacked(getattr(torch.ops.quantized, f"{name}_unpack"), packed)
    options = ["stride", "padding", "dilation", *(["output_padding"] if "transpose" in name else [])]
    geometry = {option: getattr(packed, option)()[2 - weight.ndim :] for option in options}  # 1-d is packed as 2-d
    return getattr(F, name)(input, weight, bias, groups=packed.groups(), **geometry)


def _batch_norm(input: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float) -> Tensor:
    return F.batch_norm(input, mean, variance, weight, bias, eps=eps)


def _embedding(packed: torch.ScriptObject, indices: Tensor, *_: object, **__: object) -> Tensor:
    with untraced():
        table = torch.ops.quantized.embedding_bag_unpack(packed)
        codes, scales, zeros = table.int_repr(), table.q_per_channel_scales(), table.q_per_channel_zero_points()
    return (F.embedding(indices, codes) - zeros[indices][..., None].float()) * scales[indices][..., None].float()


_CONVOLUTIONS = [f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)]
# The arguments of each op, but for the scale and the zero point of its result, are those of its float function.
_STATIC: dict[str, ToTensor] = {
    **{name: functools.partial(_convolution, name) for name in _CONVOLUTIONS},
    **dict.fromkeys(("batch_norm", "batch_norm1d", "batch_norm2d", "batch_norm3d"), _batch_norm),
    **{name: getattr(torch, name) for name in ("add", "mul", "cat", "matmul", "softmax", "sigmoid")},
    **{name: getattr(F, name) for name in ("hardswish", "layer_norm", "group_norm", "celu")},
    "linear": _linear,
    "elu": lambda input, alpha=1, *_: F.elu(input, alpha),
    "leaky_relu": lambda input, slope, _inplace: F.leaky_relu(input, slope),
    "instance_norm": lambda input, weight, bias, eps: F.instance_norm(input, weight=weight, bias=bias, eps=eps),
}
_FLOAT_RESULTS: dict[str, ToTensor] = {
    "linear_dynamic": dynamic_linear,
    "linear_dynamic_fp16": half_linear,
    "linear_relu_dynamic": lambda *args, **kwargs: dynamic_linear(*args, **kwargs).relu(),
    "linear_relu_dynamic_fp16": lambda *args: half_linear(*args).relu(),
    "embedding_byte": _embedding,
}


def _static(compute: ToTensor, has_relu: bool, names: Sequence[str], _: object, *args: Any, **kwargs: Any) -> Quantized:
    named = dict(zip(names, args, strict=False)) | kwargs
    scale, zero_point = (named.pop(next(name for name in names if word in name.lower())) for word in ("scale", "zero"))
    operands = [named[name] for name in names if name in named]
    first = next(leaf for leaf in leaves(operands) if isinstance(leaf, Tensor))
    result = compute(*map_leaves(_real, operands))
    dtype = first.grid.dtype if isinstance(first, Quantized) else torch.quint8
    grid = QuantizationParameters(_number(scale), _number(zero_point), dtype)
    return Quantized.of(result.relu() if has_relu else result, grid)


def _overrides() -> Overrides:
    table: Overrides = {}
    for name, compute in _STATIC.items():
        for suffix in ("", "_relu"):
            if (packet := getattr(torch.ops.quantized, name + suffix, None)) is not None:
                target = getattr(packet, "new", packet.default)
                names = [formal.name for formal in formals_of(target)]
                table |= dict.fromkeys((packet, target), functools.partial(_static, compute, bool(suffix), names))
    for name, compute in _FLOAT_RESULTS.items():
        packet = getattr(torch.ops.quantized, name)
        table |= dict.fromkeys((packet, packet.default), lambda _, *args, run=compute, **kwargs: run(*args, **kwargs))
    return table


_QUANTIZE, _RELU6 = torch.ops.aten.quantize_per_tensor, torch.ops.quantized.relu6
QUANTIZED: Overrides = {
    **_overrides(),
    **dict.fromkeys((_RELU6, _RELU6.default), lambda _, input, inplace=False: F.relu6(input, inplace)),
    **dict.fromkeys((torch.quantize_per_tensor, _QUANTIZE.default, _QUANTIZE.tensor_qparams), _quantize),
}
