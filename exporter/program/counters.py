"""The ranges of the ints that a loop carries, so that counting in it needs no guard against overflow.

Such an int was once set from a formula, and has since been copied and had small steps added. No run takes
`MOST_ELEMENTS` steps. All ranges start at 64 bits, and each pass over the formulas narrows them.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import NamedTuple

from exporter.program import expressions as ex
from exporter.program.expressions import Expr, Number, Size
from exporter.program.intervals import Range, hull, magnitude
from exporter.program.overflow import MOST_ELEMENTS, Overflow
from exporter.program.statements import Block, If, Loop, Operand, walk
from exporter.program.tensors import Variable

LARGEST_STEP = 2**20
_MOST_PASSES = 16


class _Step(NamedTuple):
    start: Expr
    size: Range


class _Source(NamedTuple):
    number: Number
    rounds: Set[Size] = frozenset()  # of the loops that have just run, whose counting the number has as a product


def note_counters(overflow: Overflow, loop: Loop) -> None:
    sources: dict[Expr, list[_Source]] = collections.defaultdict(list)
    for statement in (loop, *walk(loop.body)):
        if isinstance(statement, Loop):
            overflow.note_range(statement.index, (0, MOST_ELEMENTS))
        if isinstance(statement, If | Loop):
            for targets, numbers, rounds in _assignments(statement):
                for target, number in zip(targets, numbers, strict=True):
                    if isinstance(target, Expr) and target.kind is int and not isinstance(number, Variable):
                        sources[target].append(_Source(number, rounds))
    for _ in range(_MOST_PASSES):
        ranges = _ranges(sources, overflow)
        if not sum(overflow.note_range(symbol, ends) for symbol, ends in ranges.items()):
            return


def _assignments(statement: If | Loop) -> Iterator[tuple[Sequence[Operand], Sequence[Operand], Set[Size]]]:
    if isinstance(statement, If):
        for block in (statement.then, statement.otherwise):
            yield statement.results, block.outputs, _rounds_in(block)
    else:
        yield statement.parameters, statement.initial, set()
        yield statement.parameters, statement.body.outputs[1:], _rounds_in(statement.body)
        yield statement.results, statement.parameters, set()


def _rounds_in(block: Block) -> set[Size]:
    loops = (loop for loop in block.statements if isinstance(loop, Loop))
    return {loop.count for loop in loops if loop.count is not None and loop.condition is loop.body.outputs[0] is True}


def _ranges(sources: Mapping[Expr, Sequence[_Source]], overflow: Overflow) -> dict[Expr, Range]:
    origins = {
        symbol: [origin for source in found for origin in _origins(source, sources.keys(), overflow)]
        for symbol, found in sources.items()
    }
    ranges = {}
    for symbol in sources:
        starts: list[Range] = []
        steps: list[Range] = [(0, 0)]
        reached = [symbol]
        for origin in (origin for earlier in reached for origin in origins[earlier]):
            if isinstance(origin, _Step):
                steps.append(origin.size)
                reached += {origin.start}.difference(reached)
            else:
                starts.append(origin)
        (low, high), (down, up) = hull(starts), hull(steps)
        ranges[symbol] = low + down * MOST_ELEMENTS, high + up * MOST_ELEMENTS
    return ranges


def _origins(source: _Source, carried: Set[Expr], overflow: Overflow) -> list[Range | _Step]:
    """The ways in which a number comes about: anew within a range, or by a step from a carried int."""
    number, rounds = source
    if isinstance(number, Expr) and number in carried:
        return [_Step(number, (0, 0))]
    if not isinstance(number, Expr) or magnitude(overflow.range_of(number)) <= LARGEST_STEP:
        return [overflow.range_of(number)]
    if number.op in ("where", "min", "max"):
        choices = (_Source(choice, rounds) for choice in number.args[number.op == "where" :])
        return [origin for choice in choices for origin in _origins(choice, carried, overflow)]
    for atoms, factor in number.args if number.op == "sum" else ():
        if len(atoms) == 1 and factor == 1 and atoms[0] not in rounds:
            step = _step_of(ex.subtract(number, atoms[0]), rounds, overflow)
            if magnitude(step) <= LARGEST_STEP:
                return [_moved(origin, step) for origin in _origins(_Source(atoms[0], rounds), carried, overflow)]
    return [overflow.range_of(number)]


def _step_of(change: Size, rounds: Set[Size], overflow: Overflow) -> Range:
    """A multiple of a loop's rounds is that many steps."""
    terms = ex.terms_of(change).items()
    counted: ex.Terms = {atoms: factor for atoms, factor in terms if len(atoms) == 1 and atoms[0] in rounds}
    low, high = overflow.range_of(change - ex.from_terms(counted))
    return low + sum(min(step, 0) for step in counted.values()), high + sum(max(step, 0) for step in counted.values())


def _moved(origin: Range | _Step, by: Range) -> Range | _Step:
    low, high = origin.size if isinstance(origin, _Step) else origin
    moved = low + by[0], high + by[1]
    return _Step(origin.start, moved) if isinstance(origin, _Step) else moved
