"""The fused observer of quantization-aware training, as its parts."""

from __future__ import annotations

import torch
from torch import Tensor

from exporter.capture.overrides.data import known_value
from exporter.capture.overrides.signatures import Overrides
from exporter.torch_internals import untraced

_LEAST_SCALE = 6.1e-5  # a smaller one would be subnormal in float16


def choose_grid(
    least: Tensor, greatest: Tensor, low: int, high: int, is_symmetric: bool = False
) -> tuple[Tensor, Tensor]:
    """The scale and the zero point that PyTorch's quantized kernels choose for a range."""
    least, greatest, steps = least.clamp(max=0), greatest.clamp(min=0), high - low
    scale, is_centred = (greatest - least) / steps, (least < 0) & (greatest > 0)
    if is_symmetric:
        scale = torch.where(is_centred, torch.maximum(-least / (steps // 2 + 1), greatest / (steps // 2)), scale)
    scale = torch.where(scale == 0, 0.1, scale)
    zero_point = low - least / scale
    if is_symmetric:
        zero_point = torch.where(is_centred, (low + high) / 2, zero_point)
    return scale.clamp(min=_LEAST_SCALE), zero_point.round().clamp(low, high).to(torch.int32)


def _observe_and_fake_quantize(
    _: object,
    input: Tensor,
    observer_on: Tensor,
    fake_quant_on: Tensor,
    running_min: Tensor,
    running_max: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    averaging_const: float,
    quant_min: int,
    quant_max: int,
    ch_axis: int,
    per_row_fake_quant: bool = False,
    symmetric_quant: bool = False,
) -> Tensor:
    if not running_min.numel():
        raise RuntimeError("an observer has seen no data yet; run the model once before the export")
    if observer_on.item():
        rows = input.detach().movedim(ch_axis, 0).flatten(1) if per_row_fake_quant else input.detach().flatten()
        for running, now in ((running_min, rows.amin(-1)), (running_max, rows.amax(-1))):
            running.copy_(torch.where(running.isinf(), now, running + averaging_const * (now - running)))
    if not fake_quant_on.item():
        return input.clone()
    least, greatest = known_value(running_min), known_value(running_max)
    if least is None or greatest is None:
        chosen = choose_grid(running_min, running_max, quant_min, quant_max, symmetric_quant)
        scale, zero_point = scale.copy_(chosen[0]), zero_point.copy_(chosen[1])
    else:
        with untraced():
            scale, zero_point = choose_grid(least, greatest, quant_min, quant_max, symmetric_quant)
    if per_row_fake_quant:
        return torch.fake_quantize_per_channel_affine(input, scale, zero_point, ch_axis, quant_min, quant_max)
    return torch.fake_quantize_per_tensor_affine(input, scale, zero_point, quant_min, quant_max)


OBSERVERS: Overrides = dict.fromkeys(
    (torch.fused_moving_avg_obs_fake_quant, torch.ops.aten.fused_moving_avg_obs_fake_quant.default),
    _observe_and_fake_quantize,
)
