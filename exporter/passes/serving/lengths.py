"""What a serving graph reads from attention_mask: the length of each row, and where its new tokens start."""

from __future__ import annotations

import dataclasses

import onnx_ir as ir

from exporter.graph.editing import Builder
from exporter.graph.matching import dims_of
from exporter.passes.serving.step import DecodingStep

T = ir.DataType


@dataclasses.dataclass(frozen=True)
class Lengths:
    """The cache holds each row's tokens from its first slot on, without padding."""

    tokens: ir.Value  # input_ids with the padding moved to the right
    positions: ir.Value  # of those
    last_slot: ir.Value  # int32 [batch]: where a row's last token goes in the cache
    last_token: ir.Value  # int32 [batch, 1, 1]: where it is among the new tokens
    total: ir.Value  # int32: the width of the mask

    @classmethod
    def of(cls, build: Builder, step: DecodingStep, context_length: int, *, check_values: bool) -> Lengths:
        """`check_values` is for the CPU. On a device, a guard on the mask's values would cost a copy."""
        batch, new, total = (build("Squeeze", build.length(*axis), dims=()) for axis in step.size_axes)
        mask = build.cast(step.mask, T.FLOAT)  # which CUDA reduces in one launch
        last_slot = build.cast(build("Sub", build("ReduceSum", mask, [1], keepdims=0), 1), T.INT32)
        slots = build("Unsqueeze", last_slot, [1])
        last_token = build("Min", slots, build.cast(build("Sub", new, 1, dims=()), T.INT32))

        # One column too many, which counts for nothing: CUDA copies where it slices, or reduces an axis of 1.
        offsets = build("Range", build("Neg", new, dims=()), 1, 1)
        recent = build("Gather", step.mask, offsets, axis=1)
        flags = build("Sign", recent) if check_values else recent  # so that any number gets as far as the guard
        first_offset = build("ReduceMin", build("Mul", flags, offsets), [1])
        columns = build("Range", 0, new, 1)
        order = build("Add", columns, first_offset)  # a negative index wraps around
        tokens = build("GatherElements", step.tokens, order, axis=1, dims=dims_of(step.tokens))
        positions = build("Add", build.cast(build("Sub", slots, last_token), T.INT64), columns)
        positions.shape = tokens.shape

        is_prompt, is_alone = build("Equal", new, total), build("Equal", build("Min", batch, new), 1)
        conditions = {
            "one row or one new token after a cache": build("Or", is_prompt, is_alone),
            f"at most {context_length} tokens": build("LessOrEqual", total, context_length),
        }
        if check_values:
            is_token = build("LessOrEqual", columns, build.cast(build("Max", last_token, 0), T.INT64))
            moved = build("GatherElements", build("Slice", recent, [0], [-1], [1]), order, axis=1)
            fits = build("Equal", moved, build.cast(is_token, moved.dtype))
            all_fit = build("ReduceMin", build.cast(fits, T.INT32), keepdims=0)
            conditions["padding only before or after a prompt"] = build.cast(all_fit, T.BOOL)
        for text, holds in conditions.items():
            total = build("Add", total, build.guard(text, build("Not", holds)), dims=())
        return cls(tokens, positions, last_slot, build("Unsqueeze", last_token, [2]), build.cast(total, T.INT32))
