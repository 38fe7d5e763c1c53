"""Recording the ops that a function runs, as a program."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch

from exporter.capture.conditions import Caught, Conditions
from exporter.capture.names import attributes_of
from exporter.capture.scalars import Scalars
from exporter.capture.shape_rules.inference import Inference, may_change_geometry
from exporter.capture.signals import GraphBreak, Plan, Refusal, Retrace, Signal, Site
from exporter.capture.sources import SourceLocator, describe
from exporter.capture.symbolic import BY_SAMPLE, SYMBOLIC, Environment, answered_by, unwrapped
from exporter.capture.traced import Traced
from exporter.capture.values import ExampleValues, KnownValues
from exporter.capture.weights import Weights
from exporter.graph.origin import Origin
from exporter.isolation.interrupts import checkpoint
from exporter.isolation.python_state import PythonState
from exporter.isolation.running_code import unwatched
from exporter.program.expressions import Expr, Size
from exporter.program.statements import Block, Op, variables_in
from exporter.program.symbols import Symbols, simplified
from exporter.program.tensors import Storage, Variable
from exporter.torch_internals import become, new_wrapper, set_signs, untraced, written_by
from onnx_ops.core.arguments import leaves, map_leaves
from onnx_ops.torch_internals import OpOverload

aten = torch.ops.aten
_READING_A_VALUE = (aten.item.default, aten._local_scalar_dense.default)
_MOST_FALLBACKS = 32
_NO_GRADIENT = "gradients would have to flow through it"

active: contextvars.ContextVar[Tracer | None] = contextvars.ContextVar("tracer", default=None)


def current_tracer() -> Tracer:
    tracer = active.get()
    assert tracer is not None
    return tracer


class Forks:
    """What a trace does without `control_flow.forks`: it runs each part once."""

    def part(
        self, site: Site, run: Callable[[], object], dead: Any = (), cells: Any = None, is_block: bool = False
    ) -> None:
        run()

    def answer(self, condition: Expr) -> bool | None:
        return None


class Tracer:
    def __init__(
        self, root: torch.nn.Module, plan: Plan, overrides: Mapping[Any, Callable[..., Any]], symbols: Symbols
    ) -> None:
        self.plan, self.overrides = plan, overrides
        self.symbols = symbols
        self.numbers = Environment(self.symbols)
        self.body = self.block = Block(self.symbols.scope)
        self.attributes = attributes_of(root)
        self.weights = Weights(self.attributes)
        self.known = KnownValues(self.weights, plan.mutable)
        self.example = ExampleValues(self.weights, self.body)
        self.conditions = Conditions(self)
        self.locate: Callable[[], tuple[str, str]] = SourceLocator(root)
        self.open_blocks = [self.body]
        self.sites: dict[Block | Storage, Any] = {}  # the branch or loop that a block or a merged tensor belongs to
        self.python = PythonState()  # as the call found it
        self.states: list[PythonState] = []  # as each open branch or loop found it
        self.tries = 0  # how many `try` statements of converted code are open
        self.loops = 0  # how many of the open blocks are bodies of loops
        self.forks = Forks()
        self.notes: dict[object, Any] = {}  # what modules of `control_flow` keep for the length of the trace
        self.op_checks: list[Callable[[Op], None]] = []
        self.signal: Signal | None = None  # one that is on its way up
        self.cleanup = contextlib.ExitStack()
        self.final_checks: list[Callable[[], None]] = [
            self.weights.check_arrays,
            self._check_example,
        ]  # for when the model has returned
        self.is_decomposing = False
        self.has_arrays = False  # stand-ins for NumPy's
        self._inference = Inference(self.numbers, self.conditions, self.example)
        self._scalars = Scalars(self.known.history, symbols.declared_facts)
        self._steps: collections.Counter[str] = collections.Counter()
        self._latest_site: Site | None = None
        self._bypasses_autograd = False  # since the last op, a tensor that needs a gradient was used outside of one
        self._handed_out: list[weakref.ref[Traced]] = []

    @property
    def is_at_top(self) -> bool:
        return self.block is self.body

    @property
    def has_merged_layouts(self) -> bool:
        return any(isinstance(merged, Storage) and not merged.is_layout_known for merged in self.sites)

    @property
    def is_lost(self) -> bool:
        """Whether another trace has to follow this one."""
        return bool(self.plan.to_convert) or isinstance(self.signal, Retrace)

    def call(self, target: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
        """Record an op, and give the model its results."""
        if self.tries and target not in _READING_A_VALUE:
            operands = map_leaves(self.operand, [args, kwargs])
            self.conditions.check_broadcast(target, operands)
            self.conditions.check_smallest_sizes(target, operands)
        while True:
            try:
                with self.conditions.within_op(target):
                    return unwatched(self._call, target, args, kwargs)
            except Caught as caught:
                self.conditions.check_op(caught.condition, target, map_leaves(self.operand, [args, kwargs]))

    def _call(self, target: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
        checkpoint()
        if self.signal is not None:
            raise self.signal
        tensors: dict[Variable, torch.Tensor] = {}

        def operand(leaf: object) -> object:
            if isinstance(leaf, torch.Tensor):
                tensors[variable := self.variable(leaf)] = leaf
                return variable
            return simplified(unwrapped(leaf)) if isinstance(leaf, SYMBOLIC) else leaf

        operands, named = map_leaves(operand, args), map_leaves(operand, kwargs) if kwargs else {}
        self._bypasses_autograd = False
        if self.is_at_top:
            self._latest_site = None
        if target in _READING_A_VALUE and (value := self.known.of(operands[0], self.open_blocks)) is not None:
            with untraced():
                return value.item()
        if target in _READING_A_VALUE and (size := self._size_in(operands[0])) is not None:
            self.known.uses += 1
            return self.wrapped(size)
        first_new = self.symbols.next_serial
        results = self._inference(target, operands, named)
        written = written_by(target, operands, named)
        if written and target.overloadpacket is aten.set_ and not self.is_at_top:
            self.give_up_block("it gives a tensor other memory")
        if written or any(_is_new(leaf, first_new) for leaf in leaves(results)):
            self.emit(target, operands, named, results, written)
        for old, new in zip(written, variables_in(results), strict=False):
            if new not in tensors and may_change_geometry(target):
                self.rebind(tensors[old], new, target)
                tensors[new] = tensors[old]
        return map_leaves(
            lambda leaf: tensors[leaf] if leaf in tensors else self.wrapped(leaf), results, keep_tuples=True
        )

    def emit(
        self,
        target: Callable[..., object],
        args: Sequence[object],
        kwargs: dict[str, Any],
        results: object,
        written: Sequence[Variable] = (),
    ) -> None:
        origin = self.origin(str(target), target.overloadpacket.__name__) if isinstance(target, OpOverload) else None
        op = Op(target, args, kwargs, results, written, origin or self.origin(target.__name__))
        self.block.statements.append(op)
        self.known.history.append((op, self.block))
        self._scalars.note(op)
        for check in self.op_checks:
            check(op)

    def origin(self, op: str, name: str = "") -> Origin:
        name = name.strip("_") or op
        count = self._steps[name]
        self._steps[name] += 1
        source, module = self.locate()
        return Origin(op, f"{name}_{count}" if count else name, module, source)

    def override(self, function: Callable[..., object], *args: object) -> Any:
        return self.overrides[function](function, *args)

    def variable(self, tensor: torch.Tensor) -> Variable:
        if self.plan.differentiates and torch.is_grad_enabled() and tensor.requires_grad:
            if not self.is_at_top:
                self.give_up_block(_NO_GRADIENT)
            self._bypasses_autograd = True
        if not isinstance(tensor, Traced):
            weight = self.weights.variable(tensor)
            return self.weights.rebound.get(weight, weight)
        if tensor.tracer is not self:
            raise Refusal("a tensor of another trace is still in use")
        if tensor.block not in self.open_blocks:  # a cache may have kept it
            value = self.known.of(tensor.variable, [*self.open_blocks, tensor.block])
            if value is None:
                self.give_up(self.sites[tensor.block], "a tensor leaves it in an object that cannot be followed")
            return self.weights.variable(value)
        return tensor.variable

    def may_have_other_names(self, variable: Variable) -> bool:
        """Whether its memory has gone into or come out of an If, a Loop or a list."""
        return variable.storage in self.known.shared or variable.storage in self.sites

    def operand(self, leaf: object) -> Any:
        if isinstance(leaf, torch.Tensor):
            return self.variable(leaf)
        return simplified(unwrapped(leaf)) if isinstance(leaf, SYMBOLIC) else leaf

    def wrapped(self, operand: object) -> Any:
        """A variable or a number as the model handles it."""
        if not isinstance(operand, Variable):
            return self.numbers.wrapped(operand)
        if self._bypasses_autograd and self.plan.differentiates:
            if self._latest_site is not None:
                self.give_up(self._latest_site, _NO_GRADIENT)
            raise RuntimeError("this call has no gradient where one of its sizes is dynamic")
        tensor = self._wrapper(operand)
        tensor.tracer, tensor.variable, tensor.block = self, operand, self.block
        self._handed_out.append(weakref.ref(tensor))
        return tensor

    def rebind(self, tensor: torch.Tensor, variable: Variable, cause: object) -> None:
        """Give a tensor other sizes or other memory, as `unsqueeze_` does."""
        if not isinstance(tensor, Traced):
            return self._rebind_weight(self.weights.variable(tensor), variable, cause)
        if self.example.is_input(tensor.variable):
            raise Refusal(f"{cause} changes the shape or strides of an input in place")
        if tensor.block is not self.block:
            self.give_up_block("it changes the shape of an outer tensor in place")
        with untraced():
            torch.Tensor.data.__set__(tensor, self._wrapper(variable))  # type: ignore[attr-defined]
        tensor.variable = variable
        return None

    def _rebind_weight(self, weight: Variable, variable: Variable, cause: object) -> None:
        now = self.weights.rebound.get(weight, weight)
        if (now.storage, now.type) == (variable.storage, variable.type):  # as after `weight.data -= step`
            return
        if isinstance(cause, OpOverload) or (weight.shape, weight.dtype) != (variable.shape, variable.dtype):
            raise Refusal(f"{cause} changes the shape, strides or dtype of a weight in place")
        if not self.is_at_top:
            self.give_up_block("it assigns to a weight's `.data`")
        self.weights.rebound[weight] = variable

    @contextlib.contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        outer, self.block = self.block, block
        self.open_blocks.append(block)
        try:
            with self.symbols.within(block.scope):
                yield
        finally:
            self.block = outer
            self.open_blocks.pop()

    def new_block(self, site: Site) -> Block:
        block = Block(self.symbols.scope.child())
        self.sites[block] = self._latest_site = site
        return block

    def send(self, signal: Signal) -> NoReturn:
        self.signal = signal
        raise signal

    def retrace(self) -> NoReturn:
        self.send(Retrace())

    def give_up(self, site: Site, reason: str, safe_answer: bool | None = None, is_caught: bool = False) -> NoReturn:
        """Trace again, and take the next fallback at this branch or loop."""
        if not self.is_lost:  # or the cause may be a guess
            count = earlier.count + 1 if (earlier := self.plan.graph_breaks.get(site)) else 1
            if count > _MOST_FALLBACKS:
                where = f"{describe(site.file, site.line)} cannot be converted: "
                raise Refusal(reason if reason.startswith(where) or not site.file else where + reason)
            self.plan.graph_breaks[site] = GraphBreak(reason, safe_answer, count, is_caught)
        self.retrace()

    def give_up_block(self, reason: str) -> NoReturn:
        if self.is_decomposing or self.block not in self.sites:
            raise (RuntimeError if self.is_decomposing else Refusal)(reason)
        self.give_up(self.sites[self.block], reason)

    def survivors(self) -> list[Traced]:
        return [tensor for reference in self._handed_out if isinstance(tensor := reference(), Traced)]

    def make_real(self, tensor: Traced) -> None:
        """For a tensor that outlives the trace, as in a cache: it gets the value that eager would have left there."""
        value = self.known.of(tensor.variable, [self.body, tensor.block])
        with untraced():
            value = self.example.of(tensor.variable) if value is None else value
            become(tensor, torch.empty(0, dtype=tensor.dtype, device=tensor.device) if value is None else value.clone())

    def _check_example(self) -> None:
        """Inside a block, a fallback may have had to guess the example's answer."""
        if self.conditions.graph_breaks and not self.is_lost and (block := self.example.block_that_fails()):
            self.give_up(self.sites[block], "a question inside it can be neither answered nor converted")

    def _size_in(self, variable: Variable) -> Size | None:
        return None if variable.storage in self.known.shared else self._scalars.of(variable)

    def _wrapper(self, variable: Variable) -> Traced:
        shape, strides, offset, dtype, device, is_conj, is_neg = variable.type
        number = self.numbers.wrapped
        with answered_by(BY_SAMPLE):
            geometry = list(map(number, shape)), list(map(number, strides)), number(offset)
            tensor = new_wrapper(Traced, *geometry, dtype=dtype, device=device)
        if is_conj or is_neg:
            set_signs(tensor, is_conj, is_neg)
        return tensor


def _is_new(result: object, first_new: int) -> bool:
    """A result such as a size needs no op."""
    if isinstance(result, Expr):
        return any(symbol.serial >= first_new for symbol in result.symbols)
    return isinstance(result, Variable)
