"""Finding a softmax over masked scores, and the product that takes its weights.

Nothing is assumed of the mask. Which keys it hides is read from its values at run time.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Container

import onnx_ir as ir

from exporter.graph.editing import Builder
from exporter.graph.matching import dims_of, made_by, number, present_inputs, same
from exporter.passes.skipping.axes import has_known_shape
from exporter.passes.skipping.bounds import Bounds, softmax_before

_MOST_TERMS = 4


@dataclasses.dataclass(frozen=True)
class MaskedSoftmax:
    """`softmax(sum(scores) + mask)`; or with a `fill`, the scores where the mask is `shown` and the fill elsewhere."""

    node: ir.Node
    scores: tuple[ir.Value, ...]
    mask: ir.Value
    fill: float | None = None
    shown: bool = True

    @classmethod
    def read_by(cls, product: ir.Node, late: Container[ir.Value], bounds: Bounds) -> MaskedSoftmax | None:
        """The one whose weights a MatMul averages by. Its mask is none of the `late` values."""
        node = softmax_before(product)
        if node is None or (logits := node.inputs[0]) is None or not has_known_shape(logits):
            return None
        if len(dims := dims_of(logits)) < 3:
            return None
        found = _filled(node, logits) or _biased(node, logits, late, bounds)
        if found is None or found.mask in late or not has_known_shape(found.mask) or logits.dtype != ir.DataType.FLOAT:
            return None
        return found if dims_of(found.mask) and same(dims_of(found.mask)[-1], dims[-1]) else None

    def bias(self, build: Builder) -> ir.Value:
        if self.fill is None:
            return self.mask
        sides = [build.editor.constant(side, ir.DataType.FLOAT) for side in (0, self.fill)]
        return build("Where", self.mask, *(sides if self.shown else sides[::-1]), dims=dims_of(self.mask))


def _filled(softmax: ir.Node, logits: ir.Value) -> MaskedSoftmax | None:
    if (node := made_by(logits, "Where")) is None:
        return None
    mask, *sides = present_inputs(node)
    for shown, (scores, fill) in ((True, sides), (False, sides[::-1])):
        if number(fill) is not None:
            return MaskedSoftmax(softmax, (scores,), mask, number(fill), shown)
    return None


def _biased(softmax: ir.Node, logits: ir.Value, late: Container[ir.Value], bounds: Bounds) -> MaskedSoftmax | None:
    """Of the terms that could be the mask, it is the one that can be largest."""
    terms = [logits]
    for _ in range(_MOST_TERMS - 1):
        if sums := [(term, node) for term in terms if (node := made_by(term, "Add"))]:
            terms.remove(sums[0][0])
            terms += present_inputs(sums[0][1])
    if not (early := [term for term in terms if term not in late]):
        return None
    mask = max(early, key=lambda term: bounds.of(term).peak)
    terms.remove(mask)
    return MaskedSoftmax(softmax, tuple(terms), mask)
