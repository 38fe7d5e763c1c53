"""Any op's results, by PyTorch's shape function.

That function asks about sizes. Most questions only concern strides or a quicker way, so they are answered as for a
general size. Each is then tried at sizes that give the other answer, and becomes a condition if the result differs.
Sizes are taken as equal only if the op also raises where one of them is 1.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

from exporter.capture.conditions import Conditions
from exporter.capture.shape_rules.concrete import correct_strides
from exporter.capture.shape_rules.fakes import Fakes
from exporter.capture.symbolic import BY_SAMPLE, Environment, Question, answered_by
from exporter.capture.values import ExampleValues
from exporter.program import expressions as ex
from exporter.program.expressions import Condition, Expr
from exporter.program.facts import Facts
from exporter.program.samples import Sample, satisfying
from exporter.program.statements import variables_in
from exporter.program.symbols import Symbols, decide, implies, sample
from exporter.program.tensors import Variable
from onnx_ops.core.arguments import leaves
from onnx_ops.torch_internals import OpOverload

_MOST_TRIALS = 16  # for one question, before those at which a size is 1


class _Questions:
    def __init__(self, symbols: Symbols) -> None:
        self._symbols = symbols
        self.answers: dict[Condition, bool] = {}  # each condition that was taken to hold, and whether it was a check

    def truth(self, condition: Expr, question: Question) -> bool:
        if question in (Question.CHECK, Question.NATIVE_CHECK):
            self._symbols.assume(condition)
            self.answers[condition] = True
            return True
        answer = bool(sample(condition))
        self.answers.setdefault(condition if answer else ex.negate(condition), False)
        return answer

    def value(self, number: Expr) -> int | float:
        self.answers.setdefault(ex.equal(number, sample(number)), False)
        return sample(number)


class Generic:
    """Infers the results of an op that has no rule of our own."""

    def __init__(self, numbers: Environment, conditions: Conditions, example: ExampleValues) -> None:
        self._numbers, self._conditions, self._example = numbers, conditions, example

    @functools.cached_property
    def _fakes(self) -> Fakes:
        return Fakes(self._numbers)

    def __call__(self, target: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        call = _Call(self._fakes, target, args, kwargs)
        first_new = self._numbers.symbols.next_serial
        try:
            results, assumed, required = self._attempt(call, self._general_sample(call))
            suits_example = not any(self._example.of(condition) is False for condition in required)
        except (RuntimeError, IndexError, ValueError, AssertionError):
            if not call.symbols:
                raise
            suits_example = False
        if not suits_example:
            values = {symbol: self._example.of(symbol) for symbol in call.symbols}
            results, assumed, required = self._attempt(call, {s: v for s, v in values.items() if v is not None})
        for condition in assumed:
            if any(symbol.serial >= first_new for symbol in condition.symbols):  # no check, but a fact about a result
                self._numbers.symbols.assume(condition)
            elif not self._conditions.assume(condition):
                call.run_at({symbol: self._example.of(symbol) for symbol in call.symbols})  # raises eager's error
        for condition in required:
            self._conditions.require(condition)
        correct_strides(target, args, kwargs, results)
        return results

    def _general_sample(self, call: _Call) -> Sample:
        """Values at which no dynamic size is 1, as `n // 32` may be at the usual sample."""
        scope = self._numbers.symbols.scope
        values = scope.sample
        for size in (size for variable in variables_in([call.args, call.kwargs]) for size in variable.shape):
            if isinstance(is_general := size >= 2, Expr) and not ex.evaluate(is_general, values):
                values = values if decide(size < 2) else next(satisfying(is_general, values, scope.facts), values)
        return (
            {}
            if values is scope.sample
            else {symbol: value for symbol, value in values.items() if symbol.op == "symbol"}
        )

    def _known_samples(self, call: _Call, usual: Sample) -> list[Sample]:
        """The usual one and the example, for a condition that the search cannot turn."""
        usual = {symbol: value for symbol, value in usual.items() if symbol.op == "symbol"}
        example = {symbol: self._example.of(symbol, run=False) for symbol in call.symbols}
        return [usual] if None in example.values() else [usual, usual | example]

    def _attempt(self, call: _Call, values: Sample) -> tuple[object, list[Expr], list[Expr]]:
        """The results, the conditions without which eager raises, and those without which the results are others."""
        symbols = self._numbers.symbols
        outer, first_new, questions = symbols.scope, symbols.next_serial, _Questions(symbols)
        inner = outer.child()
        if values:
            inner.sample = {symbol: value for symbol, value in inner.sample.items() if symbol.op == "symbol"} | values
        with symbols.within(inner), answered_by(questions):
            results = self._fakes.results(call.target, call.args, call.kwargs, self._numbers.wrapped)
        born = {
            symbol: value
            for symbol, value in inner.sample.items()
            if symbol.op == "symbol" and symbol.serial >= first_new
        }
        outer.sample |= born
        assumed, required = [], []
        for condition, is_check in questions.answers.items():
            if not isinstance(condition, Expr):
                continue
            if not condition.symbols.isdisjoint(born):  # a bound on a size that depends on data
                assumed += [condition] * is_check
                continue
            opposite = ex.negate(condition)
            verdicts: set[bool | None] = set()
            for facts in (outer.facts, symbols.declared_facts):  # the search may find nothing that meets every fact
                others = itertools.islice(satisfying(opposite, inner.sample, facts), _MOST_TRIALS)
                verdicts = verdicts or {call.agrees(results, other, born) for other in others}
            for other in () if verdicts else self._known_samples(call, outer.sample):
                verdicts |= {call.agrees(results, other, born)} if ex.evaluate(opposite, other) else set()
            if False not in verdicts:
                verdicts |= call.verdicts_at_size_one(opposite, results, inner.sample, born, outer.facts)
            if False in verdicts or not (verdicts or is_check):
                required.append(condition)
            elif is_check and verdicts == {None} and not call.only_rules_out_zero(condition):
                assumed.append(condition)
        return results, assumed, required


class _Call:
    def __init__(self, fakes: Fakes, target: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        self.fakes, self.target, self.args, self.kwargs = fakes, target, args, kwargs
        operands = leaves([args, dict(kwargs)])
        numbers = (n for leaf in operands for n in (leaf.type.numbers if isinstance(leaf, Variable) else [leaf]))
        self.symbols = ex.by_age(ex.symbols_in(numbers))
        self._outcomes: dict[Hashable, list[object] | None] = {}

    def agrees(self, results: object, values: Sample, born: Sample) -> bool | None:
        """Whether the results' sizes are right at these values too. None if the op raises there."""
        key = tuple(ex.evaluate(symbol, values) for symbol in self.symbols)
        if key not in self._outcomes:
            try:
                self._outcomes[key] = list(self.run_at(values))
            except Exception:
                self._outcomes[key] = None
        if (actual := self._outcomes[key]) is None:
            return None
        expected = list(_sizes(leaves(results)))
        return len(expected) == len(actual) and all(
            (isinstance(ours, Expr) and not ours.symbols.isdisjoint(born)) or ex.evaluate(ours, values) == theirs
            for ours, theirs in zip(expected, actual, strict=True)
        )

    def verdicts_at_size_one(
        self, condition: Expr, results: object, start: Sample, born: Sample, facts: Facts
    ) -> set[bool | None]:
        """Where the condition holds and one of its sizes broadcasts. False if that can be and is not found."""
        verdicts: set[bool | None] = set()
        sizes = (size for variable in variables_in([self.args, self.kwargs]) for size in variable.shape)
        is_inequality = condition.op == "not" and condition.args[0].op == "zero"
        for size in dict.fromkeys(size for size in sizes if isinstance(size, Expr)):
            simpler = facts.simplified(size)
            if not isinstance(simpler, Expr) or condition.symbols.isdisjoint(size.symbols | simpler.symbols):
                continue
            if isinstance(wanted := ex.both(ex.equal(simpler, 1), condition), Expr):
                if (values := next(satisfying(wanted, start, facts), None)) is not None:
                    verdicts.add(self.agrees(results, values, born))
                elif is_inequality and not implies(ex.equal(size, 1), ex.negate(condition)):
                    verdicts.add(False)
        return verdicts

    def only_rules_out_zero(self, condition: Expr) -> bool:
        """A shape function may refuse an empty tensor that eager takes, so that is not relied on."""
        sizes = [size for variable in variables_in([self.args, self.kwargs]) for size in variable.shape]
        return implies(ex.both(*(size >= 1 for size in sizes)), condition)

    def run_at(self, values: Sample) -> Iterator[object]:
        number = functools.partial(ex.evaluate, values=values)
        symbols = self.fakes.numbers.symbols
        with symbols.within(symbols.scope.child()), answered_by(BY_SAMPLE):
            return _sizes(leaves(self.fakes.results(self.target, self.args, self.kwargs, number)))


def _sizes(results: Iterable[object]) -> Iterator[object]:
    """The rank and the sizes of each tensor, and each other result."""
    for result in results:
        yield from (result.rank, *result.shape) if isinstance(result, Variable) else [result]
