"""Capturing a model: tracing it, and again for as long as a trace finds something to do differently."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import gc
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from exporter.capture.control_flow import lookalikes
from exporter.capture.control_flow.forks import Reruns
from exporter.capture.control_flow.sites import Implied
from exporter.capture.effects import Effects
from exporter.capture.failures import explain
from exporter.capture.inputs import programs
from exporter.capture.inputs.calling import Returned, answer_of
from exporter.capture.inputs.examples import FORM, Call, ExampleCall, Input
from exporter.capture.inputs.models import function_of, shapes_for
from exporter.capture.inputs.symbols import FixedAxis, InputSymbols
from exporter.capture.modes import tracing
from exporter.capture.names import modules_of, trained_outside
from exporter.capture.numbers import pythons_operators
from exporter.capture.overrides.table import all_overrides
from exporter.capture.patches import patched
from exporter.capture.signals import Plan, Refusal, Signal, Site
from exporter.capture.sources import describe
from exporter.capture.stand_ins import StandIns, answering_as_plain_numbers
from exporter.capture.state.carrying import Carried, Carrier
from exporter.capture.state.draws import PythonDraws
from exporter.capture.state.history import History
from exporter.capture.state.updates import Update, leftovers_of
from exporter.capture.subclasses import casts_to_subclasses
from exporter.capture.syntax.conversion import Conversions
from exporter.capture.tracer import Tracer
from exporter.capture.training.step import state_lent, training_watched
from exporter.errors import CaptureError, InvalidInputError, OnnxOpsError
from exporter.interface.metadata import Tree
from exporter.isolation.code_usage import Home
from exporter.isolation.interrupts import deferred
from exporter.isolation.patches import attributes_replaced
from exporter.isolation.python_state import PythonState
from exporter.isolation.randomness import private_randomness
from exporter.isolation.running_code import is_watching, unwatched, watching
from exporter.isolation.turns import ONE_AT_A_TIME
from exporter.program.aliasing import Aliasing, analyze
from exporter.program.expressions import Expr
from exporter.program.listing import listing
from exporter.program.statements import Operand, Program
from exporter.program.symbols import Symbols
from exporter.torch_internals import storage_id

_MOST_TRACES = 300


@dataclasses.dataclass(frozen=True)
class Captured:
    """A program with flat inputs and outputs, and how those relate to the model's own."""

    program: Program  # its outputs are the model's, then those of the patch, then the new tensor of each update
    aliasing: Aliasing
    inputs: Sequence[Input]
    input_symbols: InputSymbols
    output_names: list[str]
    output_axes: Mapping[str, Any]  # the user's names for the dynamic axes of outputs
    updates: list[Update]
    forms: list[Tree]  # of the arguments
    results: Tree
    patch: Tree | None  # what the model puts into its arguments
    assigned_names: list[str]
    notes: list[str]
    conditions: Mapping[Expr, str]  # what holds for the whole program, with the line that says so
    attribute_names: frozenset[str]  # of the model's own tensors
    trains: bool
    frozen_draw: str | None  # the line of an unseeded draw in Python, which the program repeats
    example_numbers: Mapping[Expr, int | float]  # the symbols whose values at the example are known

    def listing(self) -> str:
        return listing(self.program, [given.name for given in self.inputs])


def capture(
    model: object,
    args: object = (),
    kwargs: Mapping[str, object] | None = None,
    *,
    dynamic_shapes: object = None,
    dynamic_axes: Mapping[str, object] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    fixed: Iterable[FixedAxis] = (),
    more_examples: Sequence[Call] = (),
) -> Captured:
    """`fixed` are axes to take as static, though `dynamic_shapes` has them."""
    args, kwargs = example_arguments(model, args, kwargs)
    if dynamic_shapes is not None and dynamic_axes:
        dynamic_axes = {name: entry for name, entry in dynamic_axes.items() if name in (output_names or ())}
    if hasattr(dynamic_shapes, "dynamic_shapes"):  # a ShapesCollection or AdditionalInputs
        dynamic_shapes = dynamic_shapes.dynamic_shapes(model, tuple(args), kwargs)
    function = function_of(model)
    call = ExampleCall.of(
        function.forward if isinstance(function, torch.nn.Module) else function,
        args,
        kwargs,
        dynamic_shapes=shapes_for(model, args, dynamic_shapes),
        dynamic_axes=dynamic_axes or {},
        input_names=input_names or (),
        more_examples=more_examples,
    )
    if isinstance(model, torch.export.ExportedProgram):
        programs.inherit_dynamic_axes(model, call)
    _make_static(call, fixed)
    plan, carried = Plan(), Carried()
    with (
        ONE_AT_A_TIME,
        deferred(),
        private_randomness(),
        attributes_replaced(casts_to_subclasses()),
        attributes_replaced(pythons_operators()),
        answering_as_plain_numbers(),
        Conversions(plan) as conversions,
    ):
        for _ in range(_MOST_TRACES):
            root = modules_of(function)
            with state_lent(plan):
                attempt = _Attempt(function, root, call, plan, carried)
                captured = contextvars.copy_context().run(attempt.run, output_names or (), dynamic_axes or {})
            if captured is not None:
                return captured
            if plan.to_convert:
                conversions.convert_pending()
    lines = (
        f"\n    at {describe(site.file, site.line)}: {it.reason}" for site, it in list(plan.graph_breaks.items())[-3:]
    )
    raise CaptureError(
        f"cannot capture the model: {_MOST_TRACES} traces have each found something else to do differently"
        f"{''.join(lines)}\nWrite that part with tensor ops, or with fewer dynamic axes."
    )


def example_arguments(
    model: object, args: Any, kwargs: Mapping[str, object] | None
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise InvalidInputError(f"kwargs must be a dict of example inputs by name, not a {type(kwargs).__name__}")
    args = () if args is None else tuple(args) if type(args) in (tuple, list) else (args,)
    if isinstance(model, torch.export.ExportedProgram):
        args, kwargs = programs.example_inputs(model, args, kwargs or {})
    return tuple(args), dict(kwargs or {})


def _make_static(call: ExampleCall, axes: Iterable[FixedAxis]) -> None:
    by_name = {given.name: given for given in call.inputs}
    for axis in axes:
        by_name[axis.input.name].axes.pop(axis.index, None)


class _Attempt:
    """One trace of the model."""

    def __init__(
        self, function: Callable[..., Any], root: torch.nn.Module, call: ExampleCall, plan: Plan, carried: Carried
    ) -> None:
        self._function, self._call, self._plan, self._root = function, call, plan, root
        self._tracer = Tracer(self._root, plan, all_overrides(), Symbols())
        self._tracer.forks = Reruns(self._tracer)
        self._carried, self._carrier, self._stand_ins = carried, Carrier(self._tracer, carried), StandIns(self._tracer)
        self._draws = PythonDraws(self._tracer)
        self._symbols = InputSymbols(self._tracer.symbols, call.inputs)
        for operand, given in zip(self._symbols.operands, call.inputs, strict=True):
            self._tracer.example.add_input(operand, given.example)

    def run(self, output_names: Sequence[str], dynamic_axes: Mapping[str, object]) -> Captured | None:
        """None if the plan has changed."""
        tracer, patches = self._tracer, patched(differentiates=self._plan.differentiates)
        given = (leaf for _, leaf in self._call.pytree.leaves())
        try:
            with contextlib.ExitStack() as stack:
                stack.enter_context(patches)  # first, or those of the model's own classes would count as its changes
                tracer.python = PythonState(self._root, self._function, trained_outside(self._root), *given)
                watchers = watching(self._stand_ins), watching(Effects(tracer)), self._draws.watched()
                for context in (tracer.python.restored(), *watchers, tracer.cleanup, tracing(tracer)):
                    stack.enter_context(context)
                return self._trace(output_names, dynamic_axes)
        except (Exception, SystemExit, Signal) as error:
            tracer.python.empty_filled_caches()  # or the next trace would take what this one wrote for the user's
            if not tracer.is_lost:
                self._plan_after(error)
            failure = error if isinstance(error, OnnxOpsError) else explain(error, tracer.conditions.reasons())
            traceback.clear_frames(error.__traceback__)
            if tracer.is_lost:
                return None
            raise failure from (error.__cause__ if failure is error else error)
        finally:
            self._repair_survivors()

    def _plan_after(self, error: BaseException) -> None:
        """The cause may be a stand-in, which a conversion would do without."""
        tracer = self._tracer
        tracer.conditions.convert_after(error)
        with contextlib.suppress(Signal):
            self._stand_ins.convert_askers()
            self._draws.retrace_if_read(has_failed=True)
            if not isinstance(error, OnnxOpsError) and (site := lookalikes.of(tracer).suspect(error)):
                tracer.give_up(site, "a number that it gives is then needed as a plain one")

    def _call_model(self, inputs: Sequence[Operand]) -> Returned:
        tracer, call, function, carrier = self._tracer, self._call, self._function, self._carrier
        returned: Any = None

        def model() -> object:
            result = answer_of(tracer, function, call, inputs)
            carrier.drop_unread()
            return result

        def run() -> None:
            nonlocal returned
            returned = carrier.call(model)

        tracer.forks.part(Site("", 0, Implied.WHOLE_CALL), run)
        return Returned.of(returned)

    def _trace(self, output_names: Sequence[str], dynamic_axes: Mapping[str, object]) -> Captured:
        tracer, call = self._tracer, self._call
        with training_watched(tracer):
            returned = self._call_model(self._symbols.operands)
        if not is_watching():
            raise Refusal("the model starts a profiler, which hides its calls from the trace.", "Export it without.")
        self._stand_ins.convert_askers()
        self._convert_callers_of_caches()
        for check in tracer.final_checks:
            check()
        leftovers = unwatched(leftovers_of, tracer)
        updates = leftovers.updates
        tracer.body.outputs = [*map(tracer.operand, returned.outputs), *(update.new for update in updates)]
        if tracer.signal is not None and not tracer.is_lost:
            tracer.give_up(tracer.sites[next(reversed(tracer.sites))], "the model catches every exception in it")
        if tracer.is_lost:
            tracer.retrace()
        self._draws.retrace_if_read()
        frozen_draw = self._draws.unseeded()

        def call_again(inputs: Sequence[Operand]) -> list[Operand]:
            return list(map(tracer.operand, self._call_model(inputs).outputs))

        History(tracer, self._carried, self._carrier, self._symbols.operands, call_again).settle(leftovers)
        program = Program(tracer.symbols, self._symbols.operands, [*tracer.weights.by_variable.values()], tracer.body)
        aliasing = unwatched(analyze, program)
        self._check_known_values(aliasing, updates)
        if aliasing.obstacle:
            storage, reason = aliasing.obstacle
            if tracer.sites.get(storage) is None:
                raise RuntimeError(reason)
            tracer.give_up(tracer.sites[storage], reason)
        self._check_still_dynamic()
        input_names = [given.name for given in call.inputs]
        names, assigned = returned.names(call, output_names)
        if unknown := [name for name in dynamic_axes if name not in input_names + names]:
            raise InvalidInputError(f"dynamic_axes names {unknown[0]!r}, which is not among {input_names + names}")
        notes = [f"{cause}, so the file requires the example's path" for cause in tracer.conditions.reasons()]
        return Captured(
            program,
            aliasing,
            call.inputs,
            self._symbols,
            names,
            {name: dynamic_axes[name] for name in names if name in dynamic_axes},
            updates,
            call.trees(),
            *returned.trees(names, assigned),
            assigned,
            notes,
            tracer.conditions.stated,
            frozenset(tracer.attributes),
            tracer.plan.trains,
            frozen_draw,
            tracer.example.numbers,
        )

    def _convert_callers_of_caches(self) -> None:
        """Converted code notices if a result of an `lru_cache` is changed."""
        state, plan = self._tracer.python, self._plan
        names = {state.name_of(function).rpartition(".")[2] for function in state.memoized}
        for usage, namespace in state.usages.items():
            if usage.home is Home.USER and usage.code not in plan.converted and not names.isdisjoint(usage.names):
                plan.to_convert[usage.code] = namespace

    def _check_known_values(self, aliasing: Aliasing, updates: Sequence[Update]) -> None:
        """A weight whose value the trace has used must stay as it is."""
        tracer, replaced = self._tracer, {update.old for update in updates}
        changed = [used for used in tracer.known.trusted if used.storage in aliasing.written or used in replaced]
        if changed:
            self._plan.mutable |= {storage_id(tracer.weights.by_variable[weight].tensor) for weight in changed}
            tracer.retrace()

    def _check_still_dynamic(self) -> None:
        fixed = self._symbols.fixed_axes(self._tracer.conditions.stated)
        for axis in fixed:
            if axis.input.path == FORM:
                raise CaptureError(
                    "the examples give different inputs, and one file cannot serve them all"
                    + "".join(f"\n{graph_break}" for graph_break in self._tracer.conditions.reasons())
                    + "\nLet the model return and assign the same things for each, or export each on its own."
                )
            if not axis.input.axes[axis.index].may_be_fixed:
                raise CaptureError(
                    f"{axis} is marked dynamic, but the model fixes its size to {axis.input.size(axis.index)}"
                    + (f"\n    at {axis.source}" if axis.source else "")
                    + "".join(f"\n{graph_break}" for graph_break in self._tracer.conditions.reasons())
                    + "\nLeave the axis out of the dynamic ones, or make the code take the size from the shape."
                )
        if fixed:
            _make_static(self._call, fixed)
            self._tracer.retrace()

    def _repair_survivors(self) -> None:
        if self._tracer.survivors():
            gc.collect(1)
        for tensor in self._tracer.survivors():
            with contextlib.suppress(Exception):
                self._tracer.make_real(tensor)
