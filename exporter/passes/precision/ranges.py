"""Intervals that hold a tensor's finite elements, with one for each index of the last axis where that is known."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[np.float64]


@dataclasses.dataclass(frozen=True, eq=False)
class Ball:
    """Each row is `gain * z + offset`, where z has a length of at most 1. A norm's result is such."""

    gain: Array
    offset: Array


@dataclasses.dataclass(frozen=True, eq=False)
class Range:
    low: Array  # a number, or a vector along the last axis
    high: Array
    follows_input: bool = False  # it grows in proportion to an input, whose size is assumed
    is_assumed: bool = False  # it stands on a measurement, and not on a proof
    may_be_infinite: bool = False  # in float32 too, as a mask is
    ball: Ball | None = None
    is_distribution: bool = False  # no row adds up to more than 1, and nothing is negative

    @classmethod
    def of(cls, low: npt.ArrayLike, high: npt.ArrayLike, *sources: Range) -> Range:
        """It has each of the three marks that one of the `sources` has."""
        low, high = np.broadcast_arrays(np.asarray(low, np.float64), np.asarray(high, np.float64))
        return cls(
            np.where(np.isnan(low), -np.inf, low),
            np.where(np.isnan(high), np.inf, high),
            any(source.follows_input for source in sources),
            any(source.is_assumed for source in sources),
            any(source.may_be_infinite for source in sources),
        )

    @classmethod
    def within(cls, peak: npt.ArrayLike, *sources: Range) -> Range:
        return cls.of(np.negative(peak), peak, *sources)

    @classmethod
    def holding(cls, array: np.ndarray) -> Range:
        if not array.size:
            return ZERO
        is_by_column = array.ndim > 0 and array.shape[-1] > 1
        axes = tuple(range(array.ndim - 1)) if is_by_column else None
        low, high = array.min(axes), array.max(axes)
        if np.isfinite(low).all() and np.isfinite(high).all():
            return cls.of(low, high)
        return dataclasses.replace(cls.holding(array[np.isfinite(array)][:, None]), may_be_infinite=True)

    @classmethod
    def of_ball(cls, ball: Ball) -> Range:
        return dataclasses.replace(cls.of(ball.offset - abs(ball.gain), ball.offset + abs(ball.gain)), ball=ball)

    @property
    def peaks(self) -> Array:
        return np.maximum(-self.low, self.high)

    @functools.cached_property
    def peak(self) -> float:
        return float(self.peaks.max(initial=0))

    @property
    def is_bounded(self) -> bool:
        return self.peak < math.inf

    def overall(self) -> Range:
        """What is left to say once the last axis is another."""
        return Range.of(self.low.min(), self.high.max(), self)

    def mapped(self, rising: Callable[[Array], Array]) -> Range:
        floor = rising(np.array(-np.inf))
        return Range.of(
            floor if self.may_be_infinite and floor > -np.inf else rising(self.low), rising(self.high), self
        )

    def __neg__(self) -> Range:
        return Range.of(-self.high, -self.low, self)

    def __abs__(self) -> Range:
        return Range.of(np.maximum(np.maximum(self.low, -self.high), 0), self.peaks, self)

    def __add__(self, other: Range) -> Range:
        return Range.of(self.low + other.low, self.high + other.high, self, other)

    def __mul__(self, other: Range) -> Range:
        if self.follows_input and other.follows_input:  # a square outgrows any room that is left for the input
            return UNBOUNDED
        corners = np.array([a * b for a in (self.low, self.high) for b in (other.low, other.high)])
        corners = np.where(np.isnan(corners), 0, corners)  # zero times a number that is finite, but not bounded
        return Range.of(corners.min(0), corners.max(0), self, other)

    def reciprocal(self) -> Range:
        has_zero = (self.low <= 0) & (self.high >= 0)
        if has_zero.any():
            return Range.of(0 if (self.low >= 0).all() else -np.inf, np.inf)
        return Range.of(0, 1 / self.low) if (self.low > 0).all() else Range.within(1 / abs(self).low)


UNBOUNDED, ZERO = Range.within(np.inf), Range.within(0)


def union(ranges: Iterable[Range]) -> Range:
    first, *others = ranges
    low = functools.reduce(np.minimum, (other.low for other in others), first.low)
    return Range.of(low, functools.reduce(np.maximum, (other.high for other in others), first.high), first, *others)
