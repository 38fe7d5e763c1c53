"""Rewriting an encoder by its plan.

The tokens of all rows are packed into one row, so that each product with a weight is still one large product.
An attention takes one row's tokens at a time in a Loop, or the whole batch at once if nothing is skipped.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import onnx_ir as ir

from exporter.graph.cleanup import remove_dead_nodes
from exporter.graph.editing import Builder, Editor
from exporter.graph.matching import dims_of
from exporter.passes.skipping.axes import Axis, sizes_of
from exporter.passes.skipping.bodies import branch, new_body
from exporter.passes.skipping.copying import Bound, Lengths, Plumbing, copy_node, cut, read_sizes_from_inputs, resized
from exporter.passes.skipping.demand import Window, inputs_within, results_of
from exporter.passes.skipping.idle import Idle, Neutral, all_hold, idle_nodes
from exporter.passes.skipping.plan import Plan, token_width
from exporter.passes.skipping.sizes import ONE, Size
from exporter.passes.skipping.spans import find_spans, values_read
from exporter.passes.skipping.tokens import Tokens

T = ir.DataType
Read = tuple[ir.Value, Tokens]


def pack_tokens(model: ir.Model, plan: Plan) -> None:
    _Packer(Editor(model), plan).run()
    remove_dead_nodes(model.graph)


class _Packer:
    def __init__(self, editor: Editor, plan: Plan) -> None:
        self._editor, self._plan, self._tokens = editor, plan, plan.tokens
        self._sizes, self._demands = plan.tokens.encoder.sizes, plan.tokens.demands
        self._rows, self._length = plan.tokens.rows, plan.tokens.length
        self._members, self._packed = set(plan.tokens.nodes), dict[Read, ir.Value]()
        self._count, self._span = self._sizes.new_axis("packed_tokens"), self._sizes.new_axis("row_tokens")
        first = plan.tokens.nodes[0]
        read_sizes_from_inputs(editor, self._sizes, results_of(plan.tokens.nodes))
        self._idle = {node: idle_nodes(block, plan.tokens) for node, block in plan.blocks.items() if node is block[-1]}
        wanted = dict.fromkeys(map(self._conditions, filter(self._idle.get, plan.tokens.nodes)))
        _compute_before(first, [*values_read(plan), *(neutral.value for group in wanted for neutral in group)])
        build = Plumbing(editor, first)
        self._is_unmasked = {group: all_hold(build, group) for group in wanted}
        self._spans = find_spans(build, plan, self._count, [*self._is_unmasked.values()])
        count = build.length(self._spans.kept, 0)
        self._sizes.define(self._count.names[0], lambda _: count)
        self._sizes.share_at(build)

    def run(self) -> None:
        for node in self._tokens.nodes:
            build, block = Plumbing(self._editor, node), self._plan.blocks.get(node)
            if block is None:
                self._copy(build, [node], functools.partial(self._pack, build), self._count, self._packed)
            elif node is block[-1]:
                self._by_rows(build, block)
        for sink, selection in self._tokens.selections.items():
            for read in self._demands.read_by(sink):
                if self._is_packed(read):
                    self._unpack_for(
                        Plumbing(self._editor, sink), read, selection if isinstance(selection, Window) else None
                    )

    def _conditions(self, last: ir.Node) -> tuple[Neutral, ...]:
        """On which a block can do without its idle nodes."""
        return tuple(dict.fromkeys(idle.condition for idle in self._idle[last].values()))

    def _lengths(self, part: Tokens, length: Size) -> Lengths:
        return {axis: ONE if axis is part.rows else length for axis in part.axes}

    def _copy(
        self,
        build: Builder,
        nodes: Sequence[ir.Node],
        enter: Callable[[Read], ir.Value],
        length: Size | None,
        copies: dict[Read, ir.Value],
        left_out: Mapping[ir.Node, Idle] | None = None,
    ) -> dict[Read, ir.Value]:
        """As one row of this length, or else as they are. `copies` gains their results, and what has entered."""
        for node in nodes:
            copies |= {read: enter(read) for read in self._demands.read_by(node) if read not in copies}
            reads = zip(node.inputs, self._demands.partial[node], strict=True)
            inputs = [value if value is None or part is None else copies[value, part] for value, part in reads]
            part = self._tokens.part_of(node)
            if left_out and node in left_out:
                results = [copies[left_out[node].operand, part]]
            else:
                results = copy_node(build, self._sizes, node, inputs, self._lengths(part, length) if length else {})
            copies |= {(value, part): result for value, result in zip(node.outputs, results, strict=True)}
        return copies

    def _pack(self, build: Builder, read: Read) -> ir.Value:
        (value, part), kept = read, self._spans.kept
        packed, (places,) = resized(value, self._lengths(part, self._count)), part.places
        if part.rows is None and sizes_of(value)[places.index] == places.size:
            index = build("Mod", kept, self._sizes.vector(build, [self._length]), dims=dims_of(kept))
            return build("Gather", value, index, axis=places.index, dims=[size.dim for size in packed])
        vectors = self._in_row_order(build, value, read)
        return self._sizes.reshaped(build, build("Gather", vectors, kept, axis=0), packed)

    def _in_row_order(self, build: Builder, value: ir.Value, read: Read) -> ir.Value:
        """[rows * length, width], from a value that has every place."""
        width = _width(read)
        if not _has_rows_first(read):
            apart = self._sizes.reshaped(build, value, [self._length, self._rows, width])
            value = build("Transpose", apart, perm=(1, 0, 2))
        return self._sizes.reshaped(build, value, [self._rows * self._length, width])

    def _in_own_order(self, build: Builder, vectors: ir.Value, read: Read, length: Size) -> ir.Value:
        """The reverse, for rows of this length."""
        if not _has_rows_first(read):
            apart = self._sizes.reshaped(build, vectors, [self._rows, length, _width(read)])
            vectors = build("Transpose", apart, perm=(1, 0, 2))
        return self._sizes.reshaped(build, vectors, resized(read[0], dict.fromkeys(read[1].places, length)))

    def _unpack_for(self, build: Builder, read: Read, window: Window | None) -> None:
        """A skipped place gets another token's vector, which its reader ignores."""
        sink, slots, length = build.anchor, self._spans.slots, self._length
        vectors = self._sizes.reshaped(build, self._packed[read], [self._count, _width(read)])
        if window is not None and sink.op_type == "Slice":
            length = sizes_of(sink.outputs[0])[window.axis.index]
        if length == self._length or not self._sizes.knows(length) or window is None:
            whole = self._in_own_order(build, build("Gather", vectors, slots, axis=0), read, self._length)
            self._editor.rewire(sink, sink.inputs.index(read[0]), whole)
        else:
            picked = build("Gather", vectors, build("Slice", slots, [window.start], [window.stop], [1]), axis=0)
            self._editor.take_over(sink.outputs[0], self._in_own_order(build, picked, read, length))

    def _by_rows(self, build: Builder, block: Sequence[ir.Node]) -> None:
        made = [(value, self._tokens.part_of(node)) for node in block for value in node.outputs]
        leaving = [(v, part) for v, part in made if v.is_graph_output() or any(r not in block for r in v.consumers())]

        def at_once(inner: Builder, left_out: Mapping[ir.Node, Idle] | None = None) -> list[ir.Value]:
            copies = self._copy(inner, block, functools.partial(self._as_batch, inner), None, {}, left_out)
            return [self._as_packed(inner, copies[read], read) for read in leaving]

        def masked(inner: Builder) -> list[ir.Value]:
            return branch(inner, self._spans.is_whole, at_once, lambda rows: self._loop(rows, block, leaving))

        if idle := self._idle[block[-1]]:
            is_unmasked = self._is_unmasked[self._conditions(block[-1])]
            results = branch(build, is_unmasked, functools.partial(at_once, left_out=idle), masked)
        else:
            results = masked(build)
        for (value, part), result in zip(leaving, results, strict=True):
            if part.places:
                self._packed[value, part] = result
            else:
                self._editor.take_over(value, result)

    def _is_packed(self, read: Read) -> bool:
        return read in self._packed and read[0].producer() in self._members

    def _as_batch(self, build: Builder, read: Read) -> ir.Value:
        return self._in_own_order(build, self._packed[read], read, self._length) if self._is_packed(read) else read[0]

    def _as_packed(self, build: Builder, value: ir.Value, read: Read) -> ir.Value:
        if not read[1].places:
            return value
        packed = resized(read[0], self._lengths(read[1], self._count))
        return self._sizes.reshaped(build, self._in_row_order(build, value, read), packed)

    def _loop(self, build: Builder, block: Sequence[ir.Node], leaving: Sequence[Read]) -> list[ir.Value]:
        editor, sizes = self._editor, self._sizes

        def sequences() -> list[ir.Value]:
            return [_sequence(editor, value.dtype) for value, _ in leaving]

        row, going, earlier = editor.value(T.INT64, ir.Shape([])), editor.value(T.BOOL, ir.Shape([])), sequences()
        with new_body(build, "row", [row, going, *earlier]) as (inner, body):
            start, stop, first, end = sides = [editor.value(T.INT64, ir.Shape([1])) for _ in range(4)]
            inner.add("Split", [inner("Gather", self._spans.bounds, row, dims=[4])], sides, num_outputs=4)
            count, this = inner("Sub", stop, start, dims=[1]), inner("Unsqueeze", row, [0], dims=[1])
            sizes.define(self._span.names[0], lambda _: count)

            def enter(read: Read) -> ir.Value:
                value, part = read
                lengths = self._lengths(part, self._span)
                if self._is_packed(read):
                    (axis,) = (
                        Axis(places.index, self._count, _inner_when_packed(places, part)) for places in part.places
                    )
                    return cut(inner, sizes, self._packed[read], {axis: (first, end)}, {axis: self._span})
                bounds: dict[Axis, tuple[Bound, Bound]] = dict.fromkeys(part.places, (start, stop))
                if part.rows is not None:
                    bounds[part.rows] = this, inner("Add", this, 1, dims=[1])
                return cut(inner, sizes, value, bounds, lengths)

            copies = self._copy(inner, block, enter, self._span, {})
            body.outputs.extend([inner("Identity", going, dims=()), *sequences()])
            for read, before, after in zip(leaving, earlier, body.outputs[1:], strict=True):
                inner.add("SequenceInsert", [before, copies[read]], [after])
        empty, pieces, results = sequences(), sequences(), []
        for sequence in empty:
            build.add("SequenceEmpty", [], [sequence], dtype=sequence.dtype)
        trips = build("Squeeze", sizes.vector(build, [self._rows]), [0], dims=())
        build.add("Loop", [trips, editor.constant(True, T.BOOL), *empty], pieces, body=ir.AttrGraph("body", body))
        for (value, part), sequence in zip(leaving, pieces, strict=True):
            joined = resized(value, self._lengths(part, self._count)) if part.places else sizes_of(value)
            results.append(editor.value(value.dtype, ir.Shape([size.dim for size in joined])))
            build.add("ConcatFromSequence", [sequence], results[-1:], axis=next((a.index for a in part.places), 0))
        return results


def _inner_when_packed(places: Axis, part: Tokens) -> Size:
    """The rows, of which one is left, may have been among the inner factors."""
    rows = part.rows
    is_inner = rows is not None and rows.index == places.index and (rows.inner * rows.size).divides(places.inner)
    return places.inner // rows.size if rows is not None and is_inner else places.inner


def _width(read: Read) -> Size:
    width = token_width(*read)
    assert width is not None
    return width


def _has_rows_first(read: Read) -> bool:
    value, part = read
    return all(places.stride(value) == _width(read) for places in part.places)


def _sequence(editor: Editor, dtype: ir.DataType | None) -> ir.Value:
    assert dtype is not None
    value = editor.value(None)
    value.type = ir.SequenceType(ir.TensorType(dtype))
    return value


def _compute_before(first: ir.Node, values: Sequence[ir.Value]) -> None:
    """Move up the nodes that these values come from, as a pooling's mask is computed last."""
    graph, wanted, moved = first.graph, set(values), []
    assert graph is not None
    for node in reversed(graph):
        if node is first:
            break
        if not wanted.isdisjoint(node.outputs):
            wanted.update(inputs_within(node))
            moved.append(node)
    graph.remove(moved)
    graph.insert_before(first, moved[::-1])
