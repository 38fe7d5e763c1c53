"""A cached, causal attention as one GroupQueryAttention that takes lengths and applies the rotary embedding."""

from __future__ import annotations

import onnx_ir as ir

from exporter.graph.editing import Builder, Operand
from exporter.graph.matching import attribute, before_widening, made_by, operands, same
from exporter.passes.fusion.attention import HEADS_FIRST, Attention, Heads, split_heads
from exporter.passes.serving.lengths import Lengths
from exporter.passes.serving.masks import NO_WINDOW, Masks
from exporter.passes.serving.matching import MaskedAttention
from exporter.passes.serving.per_token import tokens_first
from exporter.passes.serving.rotary import Tables, before_rotation
from exporter.passes.serving.step import DecodingStep, cannot_serve
from exporter.passes.target import Target
from onnx_ops.kernels.registry import dtype_name


class AttentionWriter:
    def __init__(self, step: DecodingStep, lengths: Lengths, target: Target, context_length: int) -> None:
        self._step, self._lengths, self._target, self._context_length = step, lengths, target, context_length
        self._masks = Masks(step)
        self._tables: dict[Tables, list[ir.Value]] = {}

    def replace(self, build: Builder, found: MaskedAttention) -> None:
        node, attention = build.anchor, found.attention.with_shared_heads()
        window = None if found.mask is None else self._masks.window_of(found.mask)
        if window is None:
            raise cannot_serve("this attention's mask says more than the causal order, padding and a window", node)
        cached = attention.key, attention.value
        (past_key, key), (past_value, value) = (self._update(one, attention, node) for one in cached)
        (batch, heads, length, width), groups, dtype = attention.query.dims, key.dims[1], past_key.dtype
        if width % 8 or width != value.dims[3] or not attention.scale > 0:
            raise cannot_serve("keys and values must be equally wide, by a multiple of 8, with a positive scale", node)
        if dtype not in self._target.serving_dtypes:
            wanted = " or ".join(map(dtype_name, self._target.serving_dtypes))
            raise cannot_serve(f"on {self._target.name}, ONNX Runtime's attention op takes a model in {wanted}", node)
        query, tables = attention.query, None
        (plain_query, of_query), (plain_key, of_key) = (before_rotation(x, self._step.positions) for x in (query, key))
        if of_query is not None and of_query == of_key:
            query, key, tables = plain_query, plain_key, of_query
        inputs: list[Operand] = [tokens_first(build, one).merged(build, dtype) for one in (query, key, value)]
        inputs += [past_key, past_value, self._lengths.last_slot, self._lengths.total]
        settings = {"num_heads": heads, "kv_num_heads": groups, "scale": attention.scale}
        if tables is not None:
            if tables not in self._tables:
                self._tables[tables] = tables.built(build, self._context_length, dtype)
            inputs += self._tables[tables]
            settings["do_rotary"] = 1
        if found.softcap:
            settings["softcap"] = found.softcap
        if window != NO_WINDOW:
            settings["local_window_size"] = window

        merged = build.editor.value(dtype, ir.Shape([batch, length, heads * width]))
        presents = [build.editor.value(dtype) for _ in range(2)]
        build.add("com.microsoft::GroupQueryAttention", inputs, [merged, *presents], **settings)
        for joined, present in zip(cached, presents, strict=True):
            build.editor.take_over_output(joined.base, present)
        result = node.outputs[0]
        build.editor.take_over(result, split_heads(build, build.cast(merged, result.dtype), attention.dims))

    def _update(self, joined: Heads, attention: Attention, node: ir.Node) -> tuple[ir.Value, Heads]:
        """The cache and the new tokens that these keys or values are made of."""
        concat = made_by(joined.base, "Concat")
        if concat is not None and len(concat.inputs) == 2 and attribute(concat, "axis") in (2, -2):
            past, new = operands(joined.base, "Concat", 2)
            heads = Heads.of(new) if joined.order == HEADS_FIRST else None
            if before_widening(past) in self._step.caches and heads and same(heads.dims[2], attention.query.dims[2]):
                return before_widening(past), heads
        raise cannot_serve("this attention's keys and values are not a cache followed by the new tokens", node)
