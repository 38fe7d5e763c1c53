"""The fusions that need no op beyond ONNX's own, in order."""

from exporter.passes.fusion.attention import leaner_attention
from exporter.passes.fusion.layers import constant_reshape, divided_by_rms, rotation_with_signed_sine, tanh_gelu
from exporter.passes.fusion.positions import columns_of_every_row, shifted_range

STANDARD_FUSIONS = [
    leaner_attention,
    shifted_range,
    rotation_with_signed_sine,
    columns_of_every_row,
    tanh_gelu,
    divided_by_rms,
    constant_reshape,
]
