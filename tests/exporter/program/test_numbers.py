"""A file computes on dynamic numbers what Python does, or stops at a guard."""

import itertools
import math
import random

import pytest
import torch

import exporter
from exporter.graph.guards import guards_of
from exporter.lowering.numbers import LOWERINGS
from exporter.program import expressions as ex
from exporter.program.functions import FUNCTIONS
from exporter.program.symbols import Symbols
from exporter.runtime import conditions
from tests.support import assert_exports, ramp

INTS = [0, 1, -1, 2, 3, -7, 15, 25, 35, 64, 1000, 2**31, 2**53 + 1, 2**62, -(2**63), 2**63 - 1]
FLOATS = [0.0, -0.0, 1.0, -1.0, 0.02, 0.1, 0.15, 0.285, 2.5, -3.5, 250.0, 800.0, 1e300, math.inf, -math.inf, math.nan]
ON_INTS = [
    *(
        "a + 1",
        "a // b",
        "a % b",
        "a / b",
        "a * 1000 % 7",
        "a * b",
        "a < b",
        "a - 3 >= 0",
        "min(a * b, 1000)",
        "abs(a)",
    ),
    *("round(a // 4, -1)", "3 ** (b % 50)", "(a % 9 - 4) ** (b % 70)", "min(2 ** (a % 99), 1000)", "a & b", "5 | a"),
    *("(a // 4).bit_length()", "math.isqrt(a // 4)", "a >> b % 60", "a << b % 60", "float(a * b)", "a * a > 10**30"),
    *("a // b if b else 0", "a**8 % 7 if abs(a // 2) < 9 else 1"),
]
ON_FLOATS = [
    *("a // b", "a % b", "a / b", "a**b", "a**2 if a < 0 else -a", "min(a, b)", "max(a, b)", "int(a)", "round(a)"),
    *("round(a, 1)", "round(a, 2)", "round(a, -2)", "math.exp(a)", "math.log(a)", "math.sqrt(a)", "math.fmod(a, b)"),
    *("math.isclose(a, b, abs_tol=0.1)", "math.copysign(a, b) if b == b else 0.0", "math.ceil(a)", "1.0 if a else b"),
]


def random_formula(draw, depth):
    if not depth:
        return draw.choice(["a", "b", "a", "b", "3", "-2", "7", "0.1"])
    form = draw.choice([*(f"({{}} {sign} {{}})" for sign in ("+", "-", "*", "//", "%")), "min({}, {})", "int({})"])
    return form.format(*(random_formula(draw, draw.randrange(depth)) for _ in range(2)))


def check_against_python(folder, formula, values, dtype):
    """Returns the share of Python's answers that the file also gives."""
    source = f"import math\ndef f(t):\n    a, b = t.tolist()\n    return t, {formula}\n"
    (path := folder / f"formula{len(list(folder.iterdir()))}.py").write_text(source)
    exec(compile(source, path, "exec"), namespace := {})
    exported = exporter.export(namespace["f"], (torch.tensor([5, 11], dtype=dtype),), verify=False)
    answered = []
    for pair in itertools.product(values, values if "b" in formula else [1]):
        given = torch.tensor(pair, dtype=dtype)
        try:
            expected = namespace["f"](given)[1]
        except (ArithmeticError, ValueError):
            expected = None
        try:
            actual = exported(given)[1]
        except exporter.InvalidInputError:
            answered += [False] * (isinstance(expected, int | float) and not abs(expected) >= 2**63)
            continue
        assert expected is not None, (formula, pair)
        is_float = isinstance(actual, float)
        assert actual == (pytest.approx(expected, rel=1e-14, abs=0, nan_ok=True) if is_float else expected), (
            formula,
            pair,
        )
        answered.append(True)
    return sum(answered) / len(answered)


@pytest.mark.parametrize("formula", ON_INTS)
def test_ints(formula, tmp_path):
    assert check_against_python(tmp_path, formula, INTS, torch.int64) > 0.7


@pytest.mark.parametrize("formula", ON_FLOATS)
def test_floats(formula, tmp_path):
    assert check_against_python(tmp_path, formula, FLOATS, torch.float64) > 0.9


@pytest.mark.parametrize("seed", [*range(2), *(pytest.param(n, marks=pytest.mark.sweep) for n in range(2, 60))])
def test_random_formulas(seed, tmp_path):
    draw = random.Random(seed)
    for values, dtype in [([0, 1, -3, 10, 2**40], torch.int64), ([0.0, 1.0, -0.3, 7.5, math.nan], torch.float64)] * 3:
        formula = random_formula(draw, 3)
        try:
            eval(formula, {"a": 5, "b": 11})
        except ZeroDivisionError:
            continue
        check_against_python(tmp_path, formula, values, dtype)


@pytest.mark.parametrize("name", sorted(FUNCTIONS.keys() - {"not", "and", "where"}))
def test_each_function_is_lowered_printed_and_read_back(name):
    symbols = Symbols()
    n, function = symbols.new("n", int, 1), FUNCTIONS[name]
    is_binary = function.sign or name in (
        "pow",
        "float_pow",
        "round_digits",
        "max",
        "min",
        "and_",
        "or_",
        "xor",
        "fmod",
        "atan2",
    )
    operands = [2] if is_binary else []
    assert name in LOWERINGS
    text = symbols.printer.text(ex.call(name, n, *operands))
    assert conditions.evaluate(text, {"n": 1}) == function.compute(1, *operands)


def test_sizes_that_a_tensor_vouches_for_need_no_guard():
    def model(x):
        b, h, w = x.shape
        return x.reshape(b * h * w) * (b * h * w // 2) + int(h * 1.5) + math.sqrt(w) + min(2**b, 1000)

    exported = assert_exports(model, ramp(2, 3, 4), dynamic=[[0, 1, 2]], more=[(ramp(70, 1, 1),)])
    assert not guards_of(exported.model)


def test_an_int_that_outgrows_a_loop_is_guarded():
    def fibonacci(x):
        a, b = 0, 1
        for _ in range(len(x)):
            a, b = b, a + b
        return x + a % 10

    exported = assert_exports(fibonacci, ramp(3), dynamic=[[0]], more=[(ramp(80),)])
    with pytest.raises(exporter.InvalidInputError, match="ints within 64 bits"):
        exported(ramp(100))


def test_counting_needs_no_guard():
    class Counting(torch.nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            found, phase = self.calls % 3, 0
            for row in x:
                phase = (phase * 2 + found) % 5
                for value in row:
                    if value > 2:
                        found += 3
                    elif value < 0:
                        found = min(found - 1, len(x))
            return x + found * 2 + phase

    exported = exporter.export(Counting().eval(), ramp(3, 2), dynamic_shapes=[{0: "n", 1: "m"}])
    eager = Counting()
    for x in (ramp(9, 4) - 9, ramp(1, 1), ramp(2, 30)):
        assert torch.equal(exported(x), eager(x))
    assert not guards_of(exported.model)


def test_state_that_outgrows_its_calls_is_guarded():
    class Tripling(torch.nn.Module):
        count = 1

        def forward(self, x):
            self.count = self.count * 3 + 1
            return x + self.count % 7

    exported, eager = exporter.export(Tripling().eval(), ramp(2)), Tripling()
    for _ in range(39):
        assert torch.equal(exported(ramp(2)), eager(ramp(2)))
    with pytest.raises(exporter.InvalidInputError, match="ints within 64 bits"):
        exported(ramp(2))


@pytest.mark.parametrize("rounding", [int, round, math.floor, math.ceil])
def test_the_remainder_of_a_rounded_value_of_any_size(rounding):
    values = [-3e30, 2.0**70 + 2.0**30, -6.5, 7.5, 2.5, -0.25, 9.0]
    more = [(torch.tensor(value, dtype=torch.float64),) for value in values]
    assert_exports(lambda x: (rounding(x.item()) % 3, rounding(x.item()) % -7), *more[-1], more=more)
