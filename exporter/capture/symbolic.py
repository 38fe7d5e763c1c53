"""Our symbolic numbers behind PyTorch's `SymInt`, `SymFloat` and `SymBool`. It implements private interfaces."""

from __future__ import annotations

import builtins
import contextlib
import contextvars
import enum
import functools
import math
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Protocol

import sympy
import torch
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.value_ranges import ValueRanges

from exporter.program import expressions as ex
from exporter.program.expressions import Condition, Expr, Number
from exporter.program.overflow import fits_a_float
from exporter.program.symbols import Symbols, choose, decide, maximum, minimum, sample
from exporter.program.tensors import TensorType

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_WRAPPERS = {int: torch.SymInt, float: torch.SymFloat, bool: torch.SymBool}
_LAYOUT_CODE = re.compile(r"(TensorImpl|SymbolicShapeMeta|Contiguity|MemoryFormat)\.")  # answered as for a general size
_ANY_VALUE = {int: 3, float: 1.0, bool: True}


class Question(enum.Enum):
    PYTHON = enum.auto()  # `if n > 1`
    NATIVE = enum.auto()  # the same in PyTorch's C++
    CHECK = enum.auto()  # it raises unless the answer is yes
    NATIVE_CHECK = enum.auto()
    REQUIRED = enum.auto()  # the graph is right only if the answer is yes
    OR_FALSE = enum.auto()  # "no" is a safe answer
    OR_TRUE = enum.auto()


class Oracle(Protocol):
    """Answers what the facts do not."""

    def truth(self, condition: Expr, question: Question) -> bool: ...

    def value(self, number: Expr) -> int | float: ...


class _BySample:
    def truth(self, condition: Expr, question: Question) -> bool:
        return bool(sample(condition))

    def value(self, number: Expr) -> int | float:
        return sample(number)


BY_SAMPLE = _BySample()
_oracle: contextvars.ContextVar[Oracle] = contextvars.ContextVar("oracle", default=BY_SAMPLE)


@contextlib.contextmanager
def answered_by(oracle: Oracle) -> Iterator[None]:
    token = _oracle.set(oracle)
    try:
        yield
    finally:
        _oracle.reset(token)


def ask(condition: Condition, question: Question) -> bool:
    known = decide(condition)
    return _oracle.get().truth(condition, question) if known is None and isinstance(condition, Expr) else bool(known)


def expect(condition: Condition, message: str) -> None:
    """For a condition without which eager raises."""
    if not ask(condition, Question.CHECK):
        raise RuntimeError(message)


def unwrapped(number: Any) -> Any:
    return number.node.value if isinstance(number, SYMBOLIC) else number  # type: ignore[attr-defined]


def _method(function: Any) -> Callable[..., Node]:
    """For a result that is the same whatever the facts."""

    def method(self: Node, *others: Node) -> Node:
        key, results = (method, self, *others), self.shape_env.results
        if (node := results.get(key)) is None:
            node = results[key] = self.shape_env.node(function(self.value, *[other.value for other in others]))
        return node

    return method


def _comparison(function: Callable[[Number, Number], Condition]) -> Callable[..., Node]:
    """Python compares an int with a float exactly. PyTorch rounds the int first, which shows if they then tie."""
    plain = _method(function)

    def method(self: Node, other: Node) -> Node:
        for ours, theirs in ((self.value, other.value), (other.value, self.value)) if self.pytype is float else ():
            is_small = not isinstance(theirs, Expr) and not 2**53 <= abs(theirs) < math.inf
            if isinstance(ours, Expr) and ours.op == "float" and not is_small:
                ask(ex.either(fits_a_float(ours.args[0]), ex.negate(ex.equal(ours, theirs))), Question.REQUIRED)
        return plain(self, other)

    return method


def _call(op: str) -> Callable[..., Node]:
    return _method(functools.partial(ex.call, op))


def _layout_test(test: Callable[[TensorType], bool]) -> Callable[..., Node]:
    def method(self: Node, sizes: Sequence[Node], strides: Sequence[Node]) -> Node:
        shape, steps = (tuple(node.value for node in nodes) for nodes in (sizes, strides))
        return self.shape_env.node(test(TensorType(shape, steps, 0, torch.uint8, torch.device("meta"))))

    return method


def _channels_last(tensor: TensorType) -> list[int]:
    return [0, *range(2, tensor.rank), 1]


class Node(SymNode):
    """One for each number, so that results can be looked up by identity."""

    shape_env: Environment
    constant: Any
    fx_node = None

    def __init__(self, environment: Environment, value: Any) -> None:
        self.shape_env, self.value, self.pytype = environment, value, ex.kind_of(value)
        self.constant = None if isinstance(value, Expr) else value

    @functools.cached_property
    def expr(self) -> sympy.Expr:
        """PyTorch looks at a number's sympy form only to see if it is constant, and to hand it back to us."""
        if self.constant is not None:
            return sympy.sympify(self.constant)
        symbol = sympy.Symbol(f"s{self.value.serial}", integer=self.pytype is int or None)
        self.shape_env.behind[symbol] = self.value
        return symbol

    _expr: sympy.Expr = property(lambda self: self.expr)
    hint = _hint = property(lambda self: sample(self.value))

    def str(self) -> builtins.str:
        return self.shape_env.symbols.printer.text(self.value)

    __repr__ = str

    def __deepcopy__(self, memo: object) -> Node:
        return self

    def maybe_as_int(self) -> int | None:
        return self.constant

    def has_hint(self) -> bool:
        """Without one, PyTorch takes the ways that are right for any size."""
        return self.constant is not None

    def is_nested_int(self) -> bool:
        return False

    def wrap_int(self, num: Number) -> Node:
        return self.shape_env.node(num)

    wrap_float = wrap_bool = wrap_int

    def bool_(self) -> bool:
        return ask(self.value, Question.PYTHON)

    def guard_bool(self, file: builtins.str, line: int) -> bool:
        if _LAYOUT_CODE.search(file):
            return bool(sample(self.value))
        return ask(self.value, Question.NATIVE)

    guard_size_oblivious = guard_bool

    def expect_true(self, file: builtins.str, line: int) -> bool:
        return ask(self.value, Question.CHECK if file.endswith(".py") else Question.NATIVE_CHECK)

    def guard_or_false(self, file: builtins.str, line: int) -> bool:
        return ask(self.value, Question.OR_FALSE)

    def guard_or_true(self, file: builtins.str, line: int) -> bool:
        return ask(self.value, Question.OR_TRUE)

    def statically_known_true(self, file: builtins.str, line: int) -> bool:
        return bool(sample(self.value)) and decide(self.value) is True

    def guard_int(self, file: builtins.str, line: int) -> Any:
        value = self.shape_env.symbols.scope.facts.simplified(self.value)
        if isinstance(value, Expr) and value.kind is int and decide(ex.equal(value, sample(value))):
            return sample(value)
        return _oracle.get().value(value) if isinstance(value, Expr) else value

    def guard_float(self, file: builtins.str, line: int) -> float:
        return float(self.guard_int(file, line))

    def sym_max(self, other: Any) -> Node:
        return self.shape_env.node(maximum(self.value, other.value))

    def sym_min(self, other: Any) -> Node:
        return self.shape_env.node(minimum(self.value, other.value))

    def sym_ite(self, then_val: Any, else_val: Any) -> Node:
        return self.shape_env.node(choose(self.value, then_val.value, else_val.value))

    def sym_sum(self, args: Any) -> Node:
        return self.shape_env.node(sum(node.value for node in args))

    def round(self, ndigits: int | None = None) -> Node:
        value = self.value
        return self.shape_env.node(
            ex.rounded("round", value) if ndigits is None else ex.call("round_digits", value, ndigits)
        )

    add, sub, mul, mod = map(_method, (ex.add, ex.subtract, ex.multiply, ex.remainder))
    int_floordiv, pow_by_natural, sym_float = map(_method, (ex.floor_divide, ex.power, ex.to_float))
    float_truediv = int_truediv = _call("truediv")
    float_pow, bitwise_and, bitwise_or, bitwise_xor = map(_call, ("float_pow", "and_", "or_", "xor"))
    floor, ceil, trunc = (_method(functools.partial(ex.rounded, op)) for op in ("floor", "ceil", "trunc"))
    sym_int = trunc
    eq, le, lt = map(_comparison, (ex.equal, ex.at_most, ex.less))
    and_, or_, sym_not = map(_method, (ex.both, ex.either, ex.negate))
    ne = xor = _comparison(lambda first, second: ex.negate(ex.equal(first, second)))
    ge = _comparison(lambda first, second: ex.at_most(second, first))
    gt = _comparison(lambda first, second: ex.less(second, first))
    lshift = _method(lambda number, bits: number * ex.power(2, bits))
    rshift = _method(lambda number, bits: number // ex.power(2, bits))
    neg = _method(lambda number: ex.multiply(-1, number))
    pos = _method(lambda number: number)
    abs = _call("abs")
    is_integer = _method(lambda number: ex.equal(ex.rounded("floor", number), number))
    is_contiguous = _layout_test(TensorType.is_contiguous)
    is_non_overlapping_and_dense = _layout_test(TensorType.is_dense)
    is_channels_last_contiguous_2d = is_channels_last_contiguous_3d = _layout_test(
        lambda tensor: tensor.is_dense(_channels_last(tensor))
    )
    is_channels_last_strides_2d = is_channels_last_strides_3d = _layout_test(
        lambda tensor: tensor.memory_order() == _channels_last(tensor)
    )


for _name in ex.MATH:
    setattr(Node, f"sym_{_name}", _call(_name))


class Environment(ShapeEnv):
    """What PyTorch's shape functions ask of a `ShapeEnv`."""

    def __init__(self, symbols: Symbols) -> None:
        super().__init__()
        self.symbols = symbols
        self.results: dict[Hashable, Node] = {}
        self.behind: dict[sympy.Symbol, Expr] = {}
        self.name_of_next = "size"  # for a symbol that depends on data
        self.var_to_range = _Unbounded()
        self._nodes: dict[tuple[type, Number], Node] = {}

    def node(self, value: Number) -> Node:
        key = type(value), value
        if (node := self._nodes.get(key)) is None:
            node = self._nodes[key] = Node(self, value)
        return node

    def wrapped(self, number: object) -> Any:
        return _WRAPPERS[number.kind](self.node(number)) if isinstance(number, Expr) else number

    def new_symbol(self, kind: type) -> Expr:
        return self.symbols.new(self.name_of_next, kind, _ANY_VALUE[kind])

    def create_unbacked_symint(self, *_: object, **__: object) -> torch.SymInt:
        return self.wrapped(self.new_symbol(int))

    def create_unbacked_symfloat(self) -> torch.SymFloat:
        return self.wrapped(self.new_symbol(float))

    def create_unbacked_symbool(self) -> torch.SymBool:
        return self.wrapped(self.new_symbol(bool))

    def evaluate_sym_node(
        self, sym_node: Any, size_oblivious: bool = False, fallback_value: bool | None = None
    ) -> int | float:
        if sym_node.pytype is not bool:
            return sym_node.guard_int("", 0)
        questions = {None: Question.NATIVE, False: Question.OR_FALSE, True: Question.OR_TRUE}
        return ask(sym_node.value, questions[fallback_value])

    def _maybe_evaluate_static(self, expr: sympy.Basic, *_: object, **__: object) -> sympy.Basic | None:  # type: ignore[override]
        value = self.behind.get(expr)
        return expr if value is None else decide(value) if value.kind is bool else None

    def _constrain_range(self, a: sympy.Expr, min: float | None, max: float | None) -> None:
        value = self.behind[a]
        for end, sign in ((min, 1), (max, -1)):
            if end is not None and math.isfinite(end) and abs(end) < 2**62:
                ask(sign * (value - int(end)) >= 0, Question.CHECK)

    def _constrain_range_for_size(self, a: sympy.Expr, min: int | None = None, max: int | None = None) -> None:
        self._constrain_range(a, min or 0, max)


class _Unbounded(dict[sympy.Symbol, ValueRanges[sympy.Expr]]):
    def __missing__(self, symbol: sympy.Symbol) -> ValueRanges[sympy.Expr]:
        return ValueRanges.unknown_int()

    def __contains__(self, symbol: object) -> bool:
        return True
