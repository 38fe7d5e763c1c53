"""Which other sizes of the dynamic axes are worth a trial, and the input shapes that they stand for."""

from __future__ import annotations

import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from exporter.interface.caches import PAST
from exporter.interface.metadata import Assumption, Axis, Interface
from exporter.runtime.conditions import broken, evaluate, names_in
from exporter.runtime.signature import Signature
from exporter.validation.eager.mutation_tracker import Work

Sizes = dict[str, int]
Step = Callable[[int, int], int]  # an axis's new size, from its size in the example and its place
Shapes = Mapping[str, Sequence[int]]

_CHEAP = 1 << 23  # elements that a run reads, weights included, up to which extra trials cost next to nothing
_HEAVY = 1 << 25  # elements that a run computes, beyond which a larger one is not worth its time
LARGE_INPUT = 1 << 22  # elements
_AFFORDABLE = 1 << 26  # elements in the largest result of a trial that aims at a condition
_SHORT = 1025  # up to this size, a cost that grows with its square, as attention's does, is still small
_MOST_GROWTH = 4
_MOST_AXES_ALONE = 6
_MOST_BROKEN_ASSUMPTIONS = 8
_MOST_RELATED_AXES = 12
_NEIGHBOURS = 32


@dataclasses.dataclass(frozen=True)
class Budget:
    """What the example cost, which decides how many other sizes are tried, and how large."""

    work: Work
    input_elements: int

    @property
    def is_tight(self) -> bool:
        return self.work.read > _CHEAP or self.is_heavy

    @property
    def is_heavy(self) -> bool:
        return self.work.computed > _HEAVY or self.input_elements > LARGE_INPUT


@dataclasses.dataclass(frozen=True)
class Relation:
    """An axis that in the example equals one of another input, or the sum of two, though the file does not say so."""

    axis: str
    terms: tuple[str, ...]

    def holds(self, sizes: Mapping[str, int]) -> bool:
        return sizes[self.axis] == sum(sizes[term] for term in self.terms)

    def __str__(self) -> str:
        return f"{self.axis} == {' + '.join(self.terms)}"


class DynamicAxes:
    """The independent axes of a file's inputs. An input's dimension is a number or a formula over them."""

    def __init__(
        self, interface: Interface, signature: Signature, shapes: Shapes, settled: Sequence[Assumption] = ()
    ) -> None:
        """No sizes are proposed that break a `settled` condition."""
        self._interface, self._signature, self._settled = interface, signature, settled
        self.example: Sizes = {}
        self._declared = {axis.name: axis for axis in interface.axes}
        self._assumptions = interface.assumptions
        self._dims: dict[str, list[int | str]] = {name: list(shape) for name, shape in shapes.items()}
        labelled = [
            (label, name, index)
            for name, shape in shapes.items()
            for index, label in enumerate((signature.slots[name].shape or ())[: len(shape)])
            if isinstance(label, str)
        ]
        for label, name, index in sorted(labelled, key=lambda dim: (len(names_in(dim[0])), not dim[0].isidentifier())):
            self._dims[name][index] = self._bind(label, shapes[name][index], f"{name}[{index}]")
        self._relations = self._relations_in_example()

    def sizes_of(self, shapes: Shapes) -> Sizes:
        return DynamicAxes(self._interface, self._signature, shapes).example

    def broken_relations(self, sizes: Mapping[str, int]) -> list[str]:
        known = sizes.keys() >= self.example.keys()
        return [str(relation) for relation in self._relations if known and not relation.holds(sizes)]

    def shapes_at(self, sizes: Sizes) -> Shapes | None:
        """The shape of each input, or None if these sizes are outside what was declared, or meant."""
        if broken(self._settled, sizes) or self._is_broadcast_by_accident(sizes):
            return None
        shapes: dict[str, list[int]] = {name: [] for name in self._dims}
        for name, dims in self._dims.items():
            for dim in dims:
                size = dim if isinstance(dim, int) else evaluate(dim, sizes)
                if size is None or size != int(size) or not self._allows(str(dim), size):
                    return None
                shapes[name].append(int(size))
        return shapes if all(self._allows(name, size) for name, size in sizes.items()) else None

    def goals(self, budget: Budget) -> list[list[Sizes]]:
        """One trial is wanted from each list: its first sizes that eager accepts. Cheap trials come first."""
        names = list(self.example)
        goals = [self._smallest(names), self._small(names) if budget.is_heavy else self._larger(names)]
        if cached := self._cache_lengths():  # generation starts from an empty cache
            goals.append([self._moved(cached, lambda *_: 0, least=0)])
        apart = [self._smallest([name]) for name in names] if 1 < len(names) <= _MOST_AXES_ALONE else []
        if not budget.is_tight:
            doubled = self._moved(names, lambda size, place: 2 * size + 2 * place + 2)
            goals += [*apart, [doubled]] if budget.work.read * self._growth(doubled) <= 4 * _CHEAP else apart
        goals = [[*map(self._related, goal), *goal] for goal in goals]
        if self._relations and not budget.is_tight:  # they may be a coincidence
            goals.append(self._larger(names))
        breaking = [
            [sizes for sizes in self._breaking(assumption) if self._is_affordable(sizes, budget)]
            for assumption in self._assumptions
        ]
        return goals + list({str(goal): goal for goal in breaking if goal}.values())[:_MOST_BROKEN_ASSUMPTIONS]

    def breakable(self) -> list[Assumption]:
        """The assumptions that the declared ranges do not guarantee."""
        return [assumption for assumption in self._assumptions if self._breaking(assumption)]

    def alone(self, name: str, budget: Budget) -> list[Sizes]:
        """Other sizes of one axis, and then of all that equal it: a file need not say that they belong together."""
        equal = [other for other, size in self.example.items() if size == self.example[name]]
        found = self._larger([name]) + self._larger(equal) + self._smallest([name])
        return [sizes for sizes in found if self._may_grow_to(sizes, budget)]

    def near(self, thresholds: Iterable[float], budget: Budget) -> list[Sizes]:
        """Sizes that may turn a branch on a size the other way: one axis at a time, and all at once."""
        names = list(self.example)
        aims = [int(number) + step for number in map(abs, thresholds) for step in (1, 0, -1) if number >= 1]
        steps = list(map(_step_to, aims))
        steps += [lambda size, _: size + 1, lambda *_: 2, lambda size, _: 4 * size, lambda size, _: 32 * size]
        groups = [*([name] for name in names if len(names) > 1), names]
        found = (self._related(self._moved(group, step)) for step in steps for group in groups)
        most = max(_MOST_GROWTH, _HEAVY / max(budget.work.computed, 1))  # for the many runs of a search
        within = (sizes for sizes in found if sizes != self.example and self._growth(sizes) <= most)
        return [sizes for sizes in within if self._is_affordable(sizes, budget)]

    def _relations_in_example(self) -> list[Relation]:
        names = list(self.example)[:_MOST_RELATED_AXES]
        inputs = {name: {at for at, dims in self._dims.items() if name in dims} for name in names}
        found: dict[str, Relation] = {}
        for count, (place, name) in itertools.product((2, 1), enumerate(names)):
            others = [
                other for other in (names if count == 2 else names[:place]) if inputs[other].isdisjoint(inputs[name])
            ]
            for terms in itertools.combinations(others, count):
                if name not in terms and Relation(name, terms).holds(self.example):
                    found.setdefault(name, Relation(name, terms))
        return sorted(found.values(), key=lambda relation: self.example[relation.axis])

    def _related(self, sizes: Sizes) -> Sizes:
        sizes = dict(sizes)
        for relation in self._relations:
            sizes[relation.axis] = sum(sizes[term] for term in relation.terms)
        return sizes

    def _is_broadcast_by_accident(self, sizes: Sizes) -> bool:
        """Eager accepts a mask of length 1 beside ids of any length, though no user of the model means that."""
        axes = (
            name
            for relation in self._relations
            if not relation.holds(sizes)
            for name in (relation.axis, *relation.terms)
        )
        return any(sizes[name] == 1 != self.example[name] for name in axes)

    def _bind(self, label: str, size: int, place: str) -> str:
        """The formula for a dimension of the example, after learning the size of an axis from it if need be."""
        unknown = [name for name in names_in(label) if name not in self.example]
        if len(unknown) == 1 and unknown != [label] and (unknown[0] in self._declared or not self._declared):
            tries = (self.example | {unknown[0]: root} for root in range(2 * size + _NEIGHBOURS))
            self.example = next((sizes for sizes in tries if evaluate(label, sizes) == size), self.example)
        if evaluate(label, self.example) == size:
            return label
        name = place if label == "?" or label in self.example else label  # other exporters reuse names
        self.example[name] = size
        return name

    def _cache_lengths(self) -> list[str]:
        cached = {dim for name, dims in self._dims.items() if name.startswith(PAST) for dim in dims}
        others = {dim for name, dims in self._dims.items() if not name.startswith(PAST) for dim in dims}
        return [name for name in self.example if name in cached - others]

    def _larger(self, names: list[str]) -> list[Sizes]:
        """Odd steps that differ by axis, and failing that, steps that keep equal axes equal and multiples multiples."""
        steps: list[Step] = [
            lambda size, place: size + 1 + 2 * (place % 4),
            lambda size, _: size + 1,
            lambda size, _: 2 * size,
            lambda size, _: size - 1,
        ]
        return [self._moved(names, step) for step in steps]

    def _small(self, names: list[str]) -> list[Sizes]:
        """In place of larger sizes, for a heavy example."""
        steps: list[Step] = [
            lambda size, place: min(3 + 2 * place, size + 1),
            lambda size, place: max(size // 8, min(size, 2)) + place % 2,
            lambda size, _: size // 2,
        ]
        return [sizes for step in steps if self._growth(sizes := self._moved(names, step)) < 1]

    def _smallest(self, names: list[str]) -> list[Sizes]:
        steps: list[Step] = [lambda *_: 1, lambda size, _: min(size, 2), lambda size, _: size // 2]
        return [self._moved(names, step) for step in steps]

    def _moved(self, names: list[str], step: Step, least: int = 1) -> Sizes:
        sizes = dict(self.example)
        for place, name in enumerate(names):
            axis, size = self._declared.get(name, Axis(name)), max(step(sizes[name], place), least)
            sizes[name] = max(axis.min, size if axis.max is None else min(size, axis.max))
        for assumption in self._assumptions:  # relations that the capture found, such as "total == past + length"
            name, _, formula = assumption.condition.partition(" == ")
            if name in sizes and isinstance(due := evaluate(formula, sizes), int):
                sizes[name] = due
        return sizes

    def _breaking(self, assumption: Assumption) -> list[Sizes]:
        """Declared sizes at which an assumption is false, the nearest first."""
        condition = assumption.condition
        found = (
            self.example | {name: size}
            for name in names_in(condition)
            if name in self.example
            for size in _around([self.example[name], 1, *map(int, re.findall(r"\b\d{1,7}\b", condition))])
        )
        nearest = sorted((sizes for sizes in found if evaluate(condition, sizes) is False), key=self._distance)
        broadcasting = [sizes for sizes in nearest if any(sizes[name] == 1 != self.example[name] for name in sizes)]
        return [*itertools.islice(filter(self.shapes_at, nearest), 3), *filter(self.shapes_at, broadcasting)]

    def _is_affordable(self, sizes: Sizes, budget: Budget) -> bool:
        grown = math.prod(size for name, size in sizes.items() if size > self.example[name])  # an image has two axes
        exponent = 1 if grown <= _SHORT else 2
        cost = budget.work.largest_result * self._growth(sizes) ** exponent
        return cost <= _AFFORDABLE and self._may_grow_to(sizes, budget)

    def _may_grow_to(self, sizes: Sizes, budget: Budget) -> bool:
        return budget.input_elements <= LARGE_INPUT or self._growth(sizes) < 1

    def _allows(self, name: str, size: float) -> bool:
        axis = self._declared.get(name, Axis(name))
        return axis.min <= size and (axis.max is None or size <= axis.max)

    def _growth(self, sizes: Sizes) -> float:
        return math.prod(size / max(self.example[name], 1) for name, size in sizes.items())

    def _distance(self, sizes: Sizes) -> int:
        return sum(abs(size - self.example[name]) for name, size in sizes.items())


def _step_to(size: int) -> Step:
    return lambda *_: size


def _around(centres: Iterable[int]) -> list[int]:
    return sorted({size for centre in centres for size in range(max(centre - _NEIGHBOURS, 1), centre + _NEIGHBOURS)})
