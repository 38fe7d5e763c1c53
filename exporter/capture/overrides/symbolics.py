"""Calls for which the user wrote the ONNX nodes: a Function's `symbolic`, and `register_custom_op_symbolic`.

Such a call is one op of the program. It runs as the Python that it stands for, and lowers as the symbolic function.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch

from exporter.capture.failures import summary_of
from exporter.capture.overrides.arrays import map_plain
from exporter.capture.overrides.signatures import Function, Overrides
from exporter.capture.overrides.symbolic_graph import Graph, GraphValue
from exporter.capture.overrides.torch_internals import registered_symbolics
from exporter.capture.signals import Refusal
from exporter.capture.symbolic import SYMBOLIC
from exporter.capture.tracer import Tracer, current_tracer
from exporter.program.expressions import Size
from exporter.program.symbols import SIZE, sample
from exporter.program.tensors import TensorType, Variable
from exporter.torch_internals import untraced
from onnx_ops.core import Value
from onnx_ops.core.arguments import bind, leaves
from onnx_ops.core.dtypes import from_torch
from onnx_ops.core.recorder import OPSETS, Recorder, active
from onnx_ops.core.registry import find_lowering
from onnx_ops.kernels.inference import infer_shape
from onnx_ops.torch_internals import OpOverload


@dataclasses.dataclass(frozen=True)
class _Slot:
    """The place of a tensor or a dynamic number among the arguments."""

    index: int
    is_number: bool


@dataclasses.dataclass
class _SymbolicCall:
    symbolic: Function
    forward: Function
    args: list[object]

    def run(self, tensors: Sequence[torch.Tensor]) -> object:
        def given(slot: _Slot) -> object:
            return tensors[slot.index].item() if slot.is_number else tensors[slot.index].clone()

        return self.forward(*self._filled(given))

    def write(self, recorder: Recorder, values: Sequence[Value]) -> list[Value]:
        results = self.symbolic(Graph(recorder), *self._filled(lambda slot: GraphValue(values[slot.index])))
        return [result.value for result in leaves(results) if result is not None]

    def _filled(self, fill: Callable[[_Slot], object]) -> list[object]:
        return map_plain(lambda leaf: fill(leaf) if isinstance(leaf, _Slot) else leaf, self.args)


_keys = itertools.count()
_calls: weakref.WeakValueDictionary[int, _SymbolicCall] = weakref.WeakValueDictionary()
_kept_by: weakref.WeakKeyDictionary[Tracer, list[_SymbolicCall]] = weakref.WeakKeyDictionary()
_library = torch.library.Library("onnx_ops", "FRAGMENT")
_library.define("symbolic(Tensor[] tensors, int key) -> Tensor[]")
_library.impl("symbolic", lambda tensors, key: _tensors_in(_calls[key].run(tensors)), "CompositeExplicitAutograd")
SYMBOLIC_CALL = torch.ops.onnx_ops.symbolic.default


def lower_symbolic(values: Sequence[Value], key: int) -> list[Value]:
    return _calls[key].write(active(), values)


def call_symbolic(symbolic: Function, forward: Function, args: Sequence[object], trace: Callable[[], object]) -> object:
    """`trace` takes over where `symbolic` needs more of TorchScript than `g.op`."""
    tracer, variables = current_tracer(), list[Variable]()
    if tracer.plan.differentiates:  # which needs the Function's own backward
        return trace()

    def slot(leaf: Any) -> object:
        is_number = isinstance(leaf, SYMBOLIC)
        if not is_number and not isinstance(leaf, torch.Tensor):
            return leaf
        variables.append(tracer.variable(torch.full((), leaf) if is_number else leaf))
        return _Slot(len(variables) - 1, is_number)

    call = _SymbolicCall(symbolic, forward, map_plain(slot, list(args)))
    try:
        shapes = _inferred_shapes(call, variables)
    except (Exception, Refusal) as failure:
        try:
            return trace()
        except (Exception, Refusal) as error:
            raise RuntimeError(f"a symbolic function fails, and so does its forward: {summary_of(failure)}") from error
    examples = [_example(tracer, variable) for variable in variables]
    with untraced():
        returned = call.run(examples)
    tensors = _tensors_in(returned)
    results = [_result(tracer, *pair) for pair in zip(tensors, shapes, strict=True)]
    _calls[key := next(_keys)] = call
    _kept_by.setdefault(tracer, []).append(call)
    tracer.emit(SYMBOLIC_CALL, [variables, key], {}, results)
    wrapped = map(tracer.wrapped, results)
    return map_plain(lambda leaf: next(wrapped) if isinstance(leaf, torch.Tensor) else leaf, returned)


def _tensors_in(returned: object) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(returned) if isinstance(leaf, torch.Tensor)]


def _example(tracer: Tracer, variable: Variable) -> torch.Tensor:
    weight = tracer.weights.by_variable.get(variable)
    if (value := weight.tensor if weight else tracer.example.of(variable)) is not None:
        return value
    with untraced():  # in a branch or a loop
        return torch.zeros(list(map(sample, variable.shape)), dtype=variable.dtype, device=variable.type.device)


def _inferred_shapes(call: _SymbolicCall, variables: Sequence[Variable]) -> list[list[Size | None] | None]:
    """The sizes that ONNX can tell of each result."""
    recorder = Recorder(OPSETS[0])
    dynamic = (size for variable in variables for size in variable.shape if not isinstance(size, int))
    names = {size: f"size {at}" for at, size in enumerate(dynamic)}
    sizes: dict[str | None, Size] = {name: size for size, name in names.items()}
    values = [
        recorder.new_value(
            from_torch(given.dtype), ir.Shape([n if isinstance(n, int) else names[n] for n in given.shape])
        )
        for given in variables
    ]
    with untraced(), recorder.recording():
        shapes = [infer_shape(result) if result.type else None for result in call.write(recorder, values)]
    return [
        None if shape is None else [size if isinstance(size, int) else sizes.get(size.value) for size in shape]
        for shape in shapes
    ]


def _result(tracer: Tracer, example: torch.Tensor, inferred: Sequence[Size | None] | None) -> Variable:
    """The example's own sizes say nothing about those at another input."""
    shape = [
        tracer.symbols.new("size", int, seen, SIZE) if size is None else size
        for seen, size in zip(example.shape, [None] * example.ndim if inferred is None else inferred, strict=True)
    ]
    return Variable(TensorType.dense(shape, example.dtype, example.device))


def ops_with_symbolics() -> Overrides:
    """Overrides for the registered ops, but for those that the library lowers; torchvision registers its own."""
    overrides: Overrides = {}
    for name, symbolic in registered_symbolics():
        namespace, _, op_name = name.partition("::")
        packet = getattr(getattr(torch.ops, namespace), op_name, None)
        targets = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
        if targets and not any(map(find_lowering, targets)):
            overrides |= {target: functools.partial(_call_op, symbolic, target) for target in targets}
            overrides[packet] = overrides[targets[0]]
    return overrides


def _call_op(symbolic: Function, target: OpOverload, _: object, /, *args: object, **kwargs: object) -> object:
    named = bind(target, args, kwargs)

    def forward(*values: object) -> object:
        return target(**dict(zip(named, values, strict=True)))

    return call_symbolic(symbolic, forward, [*named.values()], lambda: target(*args, **kwargs))
