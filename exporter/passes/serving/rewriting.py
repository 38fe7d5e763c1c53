"""The serving pass, which runs on the lowered graph, before the optimizer."""

from __future__ import annotations

import dataclasses

import onnx_ir as ir

from exporter.graph.cleanup import remove_dead_nodes
from exporter.graph.editing import Builder, Editor
from exporter.graph.guards import is_guard
from exporter.graph.matching import attribute, dims_of
from exporter.graph.rewriting import apply_rules
from exporter.interface.metadata import Interface
from exporter.passes.attention.matching import attention_ending_at
from exporter.passes.serving.attention import AttentionWriter
from exporter.passes.serving.lengths import Lengths
from exporter.passes.serving.norms import weight_after_narrowing
from exporter.passes.serving.per_token import keep_last_token
from exporter.passes.serving.projections import joined_gate, joined_projections, packed_projections
from exporter.passes.serving.step import DecodingStep, cannot_serve
from exporter.passes.simplify.rules import SIMPLIFICATIONS
from exporter.passes.target import Target

CONTEXT_LENGTH_KEY = "onnx_ops.context_length"  # in the metadata of serving files, and of no others

_DEFAULT_CONTEXT_LENGTH = 32768
_TOTAL = "total_sequence_length"


def context_length_of(model: object) -> int:
    """The most tokens that a model's configuration provides for."""
    configs = (getattr(module, "config", None) for module in getattr(model, "modules", tuple)())
    lengths = (getattr(config, "max_position_embeddings", None) for config in configs)
    return next((length for length in lengths if isinstance(length, int) and length > 0), _DEFAULT_CONTEXT_LENGTH)


def rewrite_for_serving(model: ir.Model, target: Target, context_length: int) -> None:
    graph, editor = model.graph, Editor(model)
    _simplify(model)
    apply_rules(model, [weight_after_narrowing])
    step = DecodingStep.of(graph)
    _read_cache_sizes_elsewhere(editor, step)
    traced = list(graph)
    token_readers = [use for use in step.tokens.uses() if use.node.op_type != "Shape"]
    lengths = Lengths.of(Builder(editor, traced[0]), step, context_length, check_values=target.provider == "cpu")
    writer = AttentionWriter(step, lengths, target, context_length)
    for node in traced:
        if (attention := attention_ending_at(node, spelled_out=True)) is not None:
            writer.replace(Builder(editor, node), attention)
    for node, index in token_readers:
        node.replace_input_with(index, lengths.tokens)
    if step.positions is not None:
        step.positions.replace_all_uses_with(lengths.positions)
    keep_last_token(editor, step.logits, lengths.last_token)
    remove_dead_nodes(graph)
    _check_only_attention_reads(step, set(traced) - _only_for_guards(graph))
    _simplify(model)
    apply_rules(model, [joined_projections, packed_projections, *([joined_gate] if target.provider == "cpu" else [])])
    _restate_interface(model, step)
    model.metadata_props[CONTEXT_LENGTH_KEY] = str(context_length)


def _simplify(model: ir.Model) -> None:
    remove_dead_nodes(model.graph)
    apply_rules(model, SIMPLIFICATIONS)


def _read_cache_sizes_elsewhere(editor: Editor, step: DecodingStep) -> None:
    """The cache may have room to spare, so the number of past tokens is the mask's width less the new tokens."""
    for node in [node for cache in step.caches for node, _ in cache.uses() if node.op_type == "Shape"]:
        build, axes = Builder(editor, node), range(4)[attribute(node, "start", 0) : attribute(node, "end")]
        batch, new, total = (build.length(*axis) for axis in step.size_axes)
        sizes = {0: batch, 2: build("Sub", total, new, dims=[1])}
        if len(axes) == 1 and axes[0] in sizes:
            editor.take_over(node.outputs[0], sizes[axes[0]])
    remove_dead_nodes(editor.model.graph)


def _only_for_guards(graph: ir.Graph) -> set[ir.Node]:
    nodes = set[ir.Node]()
    for node in reversed(graph):
        readers = [reader for value in node.outputs for reader, _ in value.uses()]
        if is_guard(node) or (readers and nodes.issuperset(readers)):
            nodes.add(node)
    return nodes


def _check_only_attention_reads(step: DecodingStep, traced: set[ir.Node]) -> None:
    """The cache may now be longer than its tokens, and its slots are no longer the mask's columns."""
    for value in (step.mask, *step.caches):
        readers = [reader for reader, _ in value.uses()]
        if strays := [reader for reader in readers if reader in traced]:
            raise cannot_serve(f"it reads {value.name} outside a plain attention", strays[0])
        if value is not step.mask and len(readers) != 1:
            raise cannot_serve(f"{value.name} is not the cache of exactly one attention")


def _restate_interface(model: ir.Model, step: DecodingStep) -> None:
    if step.positions is not None:
        model.graph.inputs.remove(step.positions)
    step.mask.shape = ir.Shape([dims_of(step.mask)[0], _TOTAL])
    for output in model.graph.outputs:
        if (node := output.producer()) is not None and node.op_type == "GroupQueryAttention":
            batch, heads, _, width = dims_of(output)
            output.shape = ir.Shape([batch, heads, _TOTAL, width])
    interface = Interface.of(model)
    inputs = tuple(port for port in interface.inputs if port.name != "position_ids")
    arguments = {"tuple": [{"tuple": []}, {"dict": [[port.name, {"port": port.name}] for port in inputs]}]}
    dataclasses.replace(interface, inputs=inputs, arguments=arguments, assumptions=()).store_in(model)
