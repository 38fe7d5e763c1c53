"""Random expressions against Python's own arithmetic, at every value in a small range."""

import itertools
import operator
import random

import pytest

from exporter.program import expressions as ex
from exporter.program.symbols import SIZE, Symbols, decide, maximum, minimum, simplified
from exporter.runtime import conditions

POINTS = list(itertools.product(range(9), repeat=2))
BINARY = [(operator.add,) * 2, (operator.sub,) * 2, (operator.mul,) * 2, (maximum, max), (minimum, min)]
COMPARISONS = [(ex.equal, operator.eq), (ex.less, operator.lt), (ex.at_most, operator.le)]


def number(draw, symbols, depth):
    """An expression, and its values at all the points."""
    if not depth or draw.random() < 0.2:
        choice = draw.randrange(3)
        constant = draw.randint(-3, 6)
        return (constant, [constant] * len(POINTS)) if choice == 2 else (symbols[choice], [p[choice] for p in POINTS])
    first, firsts = number(draw, symbols, depth - 1)
    if draw.random() < 0.35:
        function, divisor = draw.choice([operator.floordiv, operator.mod]), draw.choice([-3, 2, 3, 4])
        return function(first, divisor), [function(value, divisor) for value in firsts]
    (ours, plain), (second, seconds) = draw.choice(BINARY), number(draw, symbols, depth - 1)
    return ours(first, second), list(map(plain, firsts, seconds))


def condition(draw, symbols, depth):
    ours, plain = draw.choice(COMPARISONS)
    (first, firsts), (second, seconds) = (number(draw, symbols, depth) for _ in range(2))
    truths = list(map(plain, firsts, seconds))
    return (
        (ours(first, second), truths)
        if draw.random() < 0.6
        else (ex.negate(ours(first, second)), [not t for t in truths])
    )


def new_symbols():
    table = Symbols()
    return table, [table.new(name, int, 4, SIZE) for name in "ab"]


@pytest.mark.parametrize("seed", range(4))
def test_expressions_and_their_texts_have_pythons_values(seed):
    draw = random.Random(seed)
    for _ in range(60):
        table, symbols = new_symbols()
        expression, values = draw.choice([number, condition])(draw, symbols, 3)
        text = table.printer.text(expression)
        assert [ex.evaluate(expression, dict(zip(symbols, point, strict=True))) for point in POINTS] == values
        if "size_" not in text:
            assert [conditions.evaluate(text, {"a": a, "b": b}) for a, b in POINTS] == values, text


@pytest.mark.parametrize("seed", range(4))
def test_what_is_decided_is_true_wherever_the_facts_hold(seed):
    draw, decided = random.Random(seed), 0
    for _ in range(150):
        table, symbols = new_symbols()
        allowed = range(len(POINTS))
        for fact, truths in [condition(draw, symbols, 1 + turn % 2) for turn in range(draw.randint(1, 3))]:
            if narrower := [at for at in allowed if truths[at]]:
                table.assume(fact)
                allowed = narrower
        for _ in range(6):
            question, truths = condition(draw, symbols, 2)
            at_points = (dict(zip(symbols, POINTS[at], strict=True)) for at in allowed)
            assert [ex.evaluate(simplified(question), point) for point in at_points] == [truths[at] for at in allowed]
            if (answer := decide(question)) is not None:
                decided += isinstance(question, ex.Expr)
                assert {truths[at] for at in allowed} == {answer}
    assert decided > 100
