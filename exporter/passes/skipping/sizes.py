"""Sizes as products of a number and of named axes, and the nodes that compute them."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Sequence

import onnx_ir as ir

from exporter.graph.editing import Builder
from exporter.graph.matching import Dim

_PRODUCT = re.compile(r"\w+(\*\w+)*")
_CLAMPED = re.compile(r"min\((\w+), (\d+)\)")


@dataclasses.dataclass(frozen=True)
class Size:
    number: int = 1
    names: tuple[str, ...] = ()  # sorted; any other formula than a product is one name

    @classmethod
    def of(cls, *dims: Dim) -> Size:
        """The product of these, all of which have a name or a number."""
        return math.prod((_parsed(dim if isinstance(dim, int) else str(dim.value)) for dim in dims), start=ONE)

    @property
    def dim(self) -> Dim:
        factors = [str(self.number)] * (self.number != 1) + list(self.names)
        if len(factors) > 1:
            factors = [factor if _PRODUCT.fullmatch(factor) else f"({factor})" for factor in factors]
        return ir.SymbolicDim("*".join(factors)) if self.names else self.number

    def __mul__(self, other: Size) -> Size:
        return Size(self.number * other.number, tuple(sorted(self.names + other.names)))

    def __floordiv__(self, divisor: Size) -> Size:
        names = collections.Counter(self.names) - collections.Counter(divisor.names)
        return Size(self.number // divisor.number, tuple(names.elements()))

    def divides(self, multiple: Size) -> bool:
        return multiple // self * self == multiple


ONE = Size()


@functools.lru_cache(maxsize=1024)
def _parsed(dim: int | str) -> Size:
    if isinstance(dim, int):
        return Size(dim)
    factors = dim.split("*") if _PRODUCT.fullmatch(dim) else [dim]
    number = math.prod(int(factor) for factor in factors if factor.isdecimal())
    return Size(number, tuple(sorted(factor for factor in factors if not factor.isdecimal())))


class Sizes:
    """The axes whose length the graph can compute anywhere: those of its inputs, and those that a pass defines."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self._makers: dict[str, Callable[[Builder], ir.Value]] = {}
        self._home: Builder | None = None
        self._at_home: dict[tuple[Size, ...], ir.Value] = {}
        self._known_at_home = frozenset[str]()
        for value in graph.inputs:
            for axis, dim in enumerate(value.shape or ()):
                if not isinstance(dim, int) and dim.value is not None:
                    self._makers.setdefault(dim.value, functools.partial(Builder.length, value=value, axis=axis))

    def define(self, name: str, maker: Callable[[Builder], ir.Value]) -> None:
        self._makers[name] = maker

    def share_at(self, home: Builder) -> None:
        """Vectors of the axes that are defined so far are computed there once, and not in each body."""
        self._home, self._known_at_home = home, frozenset(self._makers)

    def new_axis(self, name: str) -> Size:
        """Under a name that no other has, as ONNX Runtime shares memory between values by their axes' names."""
        shapes = (value.shape or () for node in self._graph.all_nodes() for value in node.outputs)
        taken = {*self._makers, *(dim.value for shape in shapes for dim in shape if not isinstance(dim, int))}
        while name in taken:
            name += "_"
        return Size(1, (name,))

    def knows(self, size: Size) -> bool:
        return all(map(self._maker, size.names))

    def _maker(self, name: str) -> Callable[[Builder], ir.Value] | None:
        """Also for the first or last few of an axis that may be shorter than that."""
        if name in self._makers or not (match := _CLAMPED.fullmatch(name)) or match[1] not in self._makers:
            return self._makers.get(name)
        return lambda build: build("Min", self._makers[match[1]](build), int(match[2]), dims=[1])

    def length(self, build: Builder, size: Size) -> int | ir.Value:
        """An int, or a vector of one."""
        assert self.knows(size)
        if not size.names:
            return size.number
        product, *others = (maker(build) for maker in map(self._maker, size.names) if maker)
        for factor in others:
            product = build("Mul", product, factor, dims=[1])
        return product if size.number == 1 else build("Mul", product, size.number, dims=[1])

    def vector(self, build: Builder, sizes: Sequence[Size]) -> ir.Value:
        if self._home is None or not all(self._known_at_home.issuperset(size.names) for size in sizes):
            return build.vector([self.length(build, size) for size in sizes])
        if (key := tuple(sizes)) not in self._at_home:
            self._at_home[key] = self._home.vector([self.length(self._home, size) for size in sizes])
        return self._at_home[key]

    def target(self, build: Builder, sizes: Sequence[Size]) -> tuple[ir.Value, int | None]:
        """For a Reshape: its shape, which is a constant if one axis is dynamic, and its `allowzero`."""
        if sum(bool(size.names) for size in sizes) > 1:
            return self.vector(build, sizes), 1
        return build.vector([-1 if size.names else size.number for size in sizes]), None

    def reshaped(self, build: Builder, value: ir.Value, sizes: Sequence[Size]) -> ir.Value:
        dims = [size.dim for size in sizes]
        if value.shape is not None and list(value.shape) == dims:
            return value
        shape, allowzero = self.target(build, sizes)
        return build("Reshape", value, shape, allowzero=allowzero, dims=dims)
