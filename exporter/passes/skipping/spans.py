"""The nodes that find, at run time, the span of each row that some output depends on.

A span runs from the first such place to the last. The masks still apply within it, so a hole costs time but is right.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence

import onnx_ir as ir

from exporter.graph.editing import Builder
from exporter.graph.matching import dims_of, made_by
from exporter.passes.skipping.axes import sizes_of
from exporter.passes.skipping.bodies import branch
from exporter.passes.skipping.demand import Window
from exporter.passes.skipping.plan import CHECKED_LIMIT, Plan
from exporter.passes.skipping.sizes import ONE, Size
from exporter.passes.skipping.tokens import Mean, Selection

T = ir.DataType
_LEAST_SAVED = 2  # places a row; about what it costs to go row by row


@dataclasses.dataclass(frozen=True)
class Spans:
    is_whole: ir.Value  # whether every place is kept
    kept: ir.Value  # [packed]: the kept places, counted through all rows
    slots: ir.Value  # [rows, length]: where each place is among the packed ones; a skipped one has another's slot
    bounds: ir.Value  # [rows, 4]: the start and the stop of each span, in its row and among the packed places


def values_read(plan: Plan) -> list[ir.Value]:
    selections = [selection.by for selection in plan.selections if isinstance(selection, Selection)]
    return [*(mean.softmax.mask for mean in plan.depths), *selections, *plan.checked]


def find_spans(build: Builder, plan: Plan, packed: Size, unmasked: Sequence[ir.Value]) -> Spans:
    """If any of the `unmasked` conditions holds, some attention sees every key, and there is no need to look."""

    def found(inner: Builder) -> list[ir.Value]:
        return list(vars(_SpanFinder(inner, plan).spans(packed)).values())

    def whole(inner: Builder) -> list[ir.Value]:
        return list(vars(_SpanFinder(inner, plan).whole_rows(packed)).values())

    # ONNX Runtime warns as it loads a body that reads both a Slice and its source.
    if not unmasked or any(made_by(value, "Slice") for value in values_read(plan)):
        return Spans(*found(build))
    return Spans(*branch(build, functools.reduce(functools.partial(build, "Or"), unmasked), whole, found))


class _SpanFinder:
    """Flags are float32 zeros and ones, for which every op has a quick kernel. A count stands for a flag too."""

    def __init__(self, build: Builder, plan: Plan) -> None:
        self._build, self._plan, self._sizes = build, plan, plan.tokens.encoder.sizes
        self._rows, self._length = plan.tokens.rows, plan.tokens.length
        self._faults: list[ir.Value] = []  # if any of these scalars is above 0, nothing is skipped

    def spans(self, packed: Size) -> Spans:
        build, dims = self._build, [self._rows.dim, self._length.dim]
        within = self._needed_spans()
        for value in self._plan.checked:
            squares = build("ReduceSumSquare", value, [-1], keepdims=0)
            self._require(build("LessOrEqual", squares, CHECKED_LIMIT**2))
        skipped = build("ReduceSum", build("Sub", 1, within), keepdims=0)
        rows = build.cast(self._scalar(self._rows), T.FLOAT)
        is_sound = build("Less", build("Sum", build.editor.constant(0, T.FLOAT), *self._faults), 0.5)
        pays = build("Greater", skipped, build("Mul", rows, _LEAST_SAVED))
        is_whole = build("Not", build("And", is_sound, pays), dims=())

        flags = build("Cast", build("Max", within, self._flag(is_whole)), to=T.INT64, dims=dims)
        flat = build("Reshape", flags, [-1])
        kept = build("Squeeze", build("NonZero", flat), [0], dims=[packed.dim])
        counted = self._sizes.reshaped(build, self._running_sum(flat, 0), [self._rows, self._length])
        before = build("Cast", build("Equal", self._running_sum(flags, 1), 0), to=T.INT64)
        starts, counts = (build("ReduceSum", part, [1]) for part in (before, flags))
        ends = self._running_sum(counts, 0)
        sides = starts, build("Add", starts, counts), build("Sub", ends, counts), ends
        bounds = build("Concat", *sides, axis=1, dims=[dims[0], 4])
        return Spans(is_whole, kept, build("Sub", counted, 1, dims=dims), bounds)

    def whole_rows(self, packed: Size) -> Spans:
        """Its bounds are not read, since no attention goes row by row."""
        build, constant = self._build, self._build.editor.constant
        kept = build("Range", 0, self._scalar(self._rows * self._length), 1, dims=[packed.dim])
        slots = self._sizes.reshaped(build, kept, [self._rows, self._length])
        bounds = build("Expand", constant(0, T.INT64), self._sizes.vector(build, [self._rows, Size(4)]))
        return Spans(constant(True, T.BOOL), kept, slots, bounds)

    def _needed_spans(self) -> ir.Value:
        """[rows, length]. The keys that a query within a span sees must be within it too."""
        build = self._build
        shown = [self._shown(mean, depth) for mean, depth in self._distinct_masks().items()]
        by_query = [keys for keys in shown if dims_of(keys)[1] != 1]
        parts = [build("Squeeze", keys, [1]) for keys in shown if keys not in by_query]
        parts += map(self._selected, dict.fromkeys(self._plan.selections))
        needed = build("Sum", self._zeros([self._rows, self._length]), *parts)
        if not by_query:
            return self._filled(needed)
        sight = functools.reduce(functools.partial(build, "Add"), by_query)

        def seen_from(queries: ir.Value) -> ir.Value:
            # MatMul does not broadcast an empty batch.
            return build("ReduceSum", build("Mul", build("Unsqueeze", queries, [2]), sight), [1], keepdims=0)

        within = self._filled(build("Add", needed, seen_from(needed)))
        self._faults.append(build("ReduceSum", build("Mul", seen_from(within), build("Sub", 1, within)), keepdims=0))
        return within

    def _distinct_masks(self) -> dict[Mean, float]:
        """One mean for those that read a mask in the same way, with the greatest of their depths."""
        alike: dict[object, list[Mean]] = {}
        for mean in self._plan.depths:
            softmax = mean.softmax
            key = softmax.mask, softmax.fill, softmax.shown, mean.skips_queries, len(dims_of(softmax.node.outputs[0]))
            alike.setdefault(key, []).append(mean)
        return {means[0]: max(self._plan.depths[mean] for mean in means) for means in alike.values()}

    def _shown(self, mean: Mean, depth: float) -> ir.Value:
        """[rows or 1, queries or 1, keys]: the keys that may have a weight in some head."""
        build, bias = self._build, mean.softmax.bias(self._build)
        own = sizes_of(mean.softmax.mask)
        first, *heads, queries, keys = [ONE] * (len(dims_of(mean.softmax.node.outputs[0])) - len(own)) + own
        below = build("Sub", bias, build("ReduceMax", bias, [-1]))
        self._require(build("LessOrEqual", below, 0))  # NaN where a query's weights are, even a skipped one's
        rows, queries_kept = ONE if first == ONE else self._rows, queries if mean.skips_queries else ONE
        merged = math.prod(heads, start=first // rows * (queries // queries_kept))
        shown = self._sizes.reshaped(
            build, self._flag(build("Greater", below, -depth)), [rows, merged, queries_kept, keys]
        )
        return build("ReduceSum", shown, [1], keepdims=0, dims=[rows.dim, queries_kept.dim, keys.dim])

    def _selected(self, selection: Selection | Window) -> ir.Value:
        build = self._build
        if isinstance(selection, Window):
            places = build("Range", 0, self._scalar(self._length), 1)
            picked = build("Slice", places, [selection.start], [selection.stop], [0])
            return build("ReduceSum", self._flag(build("Equal", build("Unsqueeze", picked, [1]), places)), [0])
        (axis,) = selection.part.places
        leading = [self._rows, self._length] if axis.index else [self._length, self._rows]
        if selection.reads == "listed":
            pairs = build("Reshape", selection.by, [-1, 2])
            ones = build("Expand", build.editor.constant(1, T.FLOAT), build.length(pairs, 0))
            flags = build("ScatterND", self._zeros(leading), pairs, ones)
        else:
            is_set = build.cast(selection.by, T.BOOL)
            flags = self._flag(is_set if selection.reads == "nonzero" else build("Not", is_set))
            flags = self._sizes.reshaped(build, flags, leading)
        return flags if axis.index else build("Transpose", flags, perm=(1, 0))

    def _filled(self, needed: ir.Value) -> ir.Value:
        """From the first needed place of each row to its last. A row with none is kept whole."""
        build = self._build
        before, after = (build("Greater", self._running_sum(needed, 1, reverse=side), 0) for side in (0, 1))
        return self._flag(build("Equal", before, after))

    def _require(self, holds: ir.Value) -> None:
        self._faults.append(self._build("ReduceSum", self._flag(self._build("Not", holds)), keepdims=0))

    def _zeros(self, sizes: Sequence[Size]) -> ir.Value:
        zeros = self._build.editor.value(T.FLOAT)
        self._build.add("ConstantOfShape", [self._sizes.vector(self._build, sizes)], [zeros])
        return zeros

    def _flag(self, condition: ir.Value) -> ir.Value:
        return self._build("Cast", condition, to=T.FLOAT)

    def _scalar(self, size: Size) -> ir.Value:
        return self._build("Squeeze", self._sizes.vector(self._build, [size]), [0], dims=())

    def _running_sum(self, value: ir.Value, axis: int, reverse: int = 0) -> ir.Value:
        return self._build("CumSum", value, self._build.editor.constant(axis, T.INT64), reverse=reverse)
