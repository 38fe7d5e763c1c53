"""A cached, causal attention as one GroupQueryAttention that takes lengths and applies the rotary embedding."""

from __future__ import annotations

import onnx_ir as ir

from exporter.graph.editing import Builder, Operand
from exporter.graph.matching import before_widening
from exporter.passes.attention.heads import Heads, split_heads
from exporter.passes.attention.masks import NO_WINDOW, MaskProver
from exporter.passes.attention.matching import Attention
from exporter.passes.fusion.contrib_attention import add_grouped_query_attention
from exporter.passes.serving.lengths import Lengths
from exporter.passes.serving.per_token import tokens_first
from exporter.passes.serving.rotary import Tables, before_rotation
from exporter.passes.serving.step import PAST_TOKENS, DecodingStep, cannot_serve
from exporter.passes.target import Target
from onnx_ops.kernels.registry import dtype_name


class AttentionWriter:
    """Replaces the attentions of one step, which share its rotary tables."""

    def __init__(self, step: DecodingStep, lengths: Lengths, target: Target, context_length: int) -> None:
        self._step, self._lengths, self._target, self._context_length = step, lengths, target, context_length
        self._masks = MaskProver(step.size_of, PAST_TOKENS)
        self._tables: dict[Tables, list[ir.Value]] = {}

    def replace(self, build: Builder, found: Attention) -> None:
        node, attention = build.anchor, found.with_shared_heads()
        window = None if found.mask is None else self._masks.window_of(found.mask, self._step.mask)
        if window is None:
            raise cannot_serve("this attention's mask says more than the causal order, padding and a window", node)
        cached = attention.key, attention.value
        (past_key, key), (past_value, value) = (self._update(joined, attention, node) for joined in cached)
        width, dtype = attention.query.dims[3], past_key.dtype
        if width % 8 or width != value.dims[3] or not attention.scale > 0:
            raise cannot_serve("keys and values must be equally wide, by a multiple of 8, with a positive scale", node)
        if dtype not in self._target.serving_dtypes:
            wanted = " or ".join(map(dtype_name, self._target.serving_dtypes))
            raise cannot_serve(f"on {self._target.name}, ONNX Runtime's attention op takes a model in {wanted}", node)
        query, tables = attention.query, None
        (plain_query, of_query), (plain_key, of_key) = (before_rotation(x, self._step.positions) for x in (query, key))
        if of_query is not None and of_query == of_key:
            query, key, tables = plain_query, plain_key, of_query
        inputs: list[Operand] = [tokens_first(build, heads).merged(build, dtype) for heads in (query, key, value)]
        inputs += [past_key, past_value, self._lengths.last_slot, self._lengths.total]
        settings = {"softcap": found.softcap or None, "local_window_size": None if window == NO_WINDOW else window}
        if tables is not None:
            if tables not in self._tables:
                self._tables[tables] = tables.built(build, self._context_length, dtype)
            inputs += self._tables[tables]
            settings["do_rotary"] = 1
        merged = add_grouped_query_attention(build, attention, inputs, dtype, **settings)
        result = node.outputs[0]
        build.editor.take_over(result, split_heads(build, build.cast(merged, result.dtype), attention.dims))

    def _update(self, joined: Heads, attention: Attention, node: ir.Node) -> tuple[ir.Value, Heads]:
        """The cache and the new tokens that these keys or values are made of."""
        update = attention.cache_update(joined)
        if update is not None and (past := before_widening(update[0])) in self._step.caches:
            return past, update[1]
        raise cannot_serve("this attention's keys and values are not a cache followed by the new tokens", node)
