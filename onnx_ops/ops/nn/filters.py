"""The filters that images are interpolated with, and the recursive one for signals."""

import math
from collections.abc import Callable
from typing import NamedTuple

from onnx_ops.core import Unsupported, Value, constant, loop, narrow, op, permute, unsqueeze


class Filter(NamedTuple):
    radius: int
    weight: Callable[[Value], Value]  # of a sample at a distance within the radius

    def taps(self, places: Value) -> tuple[Value, Value]:
        """The whole places around each fractional one, along a new last axis, and their weights."""
        places = unsqueeze(places, [-1])
        nearby = op.Floor(places) + constant(list(range(1 - self.radius, self.radius + 1)), places.dtype)
        return nearby, self.weight(abs(nearby - places))


def _keys_cubic(a: float) -> Filter:
    def weight(x: Value) -> Value:
        return op.Where(x < 1, ((a + 2) * x - (a + 3)) * x * x + 1, ((a * x - 5 * a) * x + 8 * a) * x - 4 * a)

    return Filter(2, weight)


def _lanczos(x: Value) -> Value:
    angle = x * math.pi
    return op.Where(x > 0, op.Sin(angle) * op.Sin(angle / 3) * 3 / (angle * angle), 1)


LINEAR = Filter(1, lambda x: 1 - x)
CUBIC = _keys_cubic(-0.75)
SMOOTH_CUBIC = _keys_cubic(-0.5)  # what antialiasing uses, after Pillow
LANCZOS = Filter(3, _lanczos)


def recursive_filter(signal: Value, feedback: Value, padded: Value) -> Value:
    """Fills `padded` after its first samples: each is the signal's, less the weighted ones before it.

    The signal is [batch, channel, time]. `feedback` has each channel's weights, the oldest sample's first.
    """
    order = feedback.size(1) - 1
    if not isinstance(order, int):
        raise Unsupported("the number of a filter's coefficients must be static")
    weights, start, samples = narrow(feedback, 1, 0, order), narrow(padded, 2, 0, order), permute(signal, [2, 0, 1])

    def step(time: Value, recent: Value) -> list[Value]:
        sample, terms = unsqueeze(op.Gather(samples, time, axis=0), [2]), recent * weights
        for place in range(order):  # in eager's order, as the recursion magnifies any other rounding
            sample = sample - narrow(terms, 2, place, place + 1)
        return [narrow(op.Concat(recent, sample, axis=2), 2, 1).shaped_like(recent), sample]

    _, filtered = loop(signal.size(2), [start], step)
    sizes = samples.sizes()
    return op.Concat(start, permute(op.Reshape(filtered, sizes, allowzero=1).shaped(sizes), [1, 2, 0]), axis=2)
