"""Calls that hold graphs: `cond`, `while_loop`, `scan` and `map`, and the `no_grad` and `autocast` blocks."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from exporter.lowering.memory.aliases import Alias, on_parts
from exporter.lowering.results import conform
from exporter.lowering.sizes import dtype_of_number
from exporter.lowering.tensors import constant_of
from exporter.origin import Origin
from onnx_ops.core import BOOL, Complex, Unsupported, Value, branch, constant, loop, op, reshape

if TYPE_CHECKING:
    from exporter.lowering.interpreter import Walk

Graph = torch.fx.GraphModule


def attribute(module: Graph, node: torch.fx.Node) -> Any:
    member = operator.attrgetter(str(node.target))(module)
    return (
        Alias.fresh(constant_of(member), node.meta.get("val", member)) if isinstance(member, torch.Tensor) else member
    )


def lower(walk: Walk, origin: Origin, target: Any, args: Sequence[Any], expected: Any) -> Any:
    if origin.op not in _LOWERINGS:
        raise Unsupported("there is no lowering for this kind of call")
    return _LOWERINGS[origin.op](_Call(walk, origin, expected), *args)


@dataclasses.dataclass(frozen=True)
class _Call:
    """ONNX subgraphs pass only real values, so a complex tensor crosses as its two parts."""

    walk: Walk
    origin: Origin
    expected: Any

    def operands(self, arguments: Iterable[Any]) -> list[Any]:
        """Read before a subgraph starts, as a value made inside one cannot be used outside it."""
        operands = [self.walk.calls.operand(argument) for argument in arguments]
        return [o if isinstance(o, (Value, Complex)) else constant(o, dtype_of_number(o)) for o in operands]

    def run(self, graph: Graph, operands: Sequence[Any]) -> list[Any]:
        calls = self.walk.calls
        fakes = [node.meta.get("val") for node in graph.graph.find_nodes(op="placeholder")]
        with calls.sizes.scope():
            inputs = self.as_aliases([_own_copy(operand) for operand in operands], fakes)
            outputs = self.operands(self.walk.run(graph, inputs, self.origin))
        calls.recorder.metadata = self.origin.as_metadata()
        if any(isinstance(alias, Alias) and alias.storage.version for alias in inputs):
            raise Unsupported("its body updates an operand in place; clone the operand inside the body")
        return outputs

    def as_aliases(self, values: Sequence[Any], fakes: Sequence[Any]) -> list[Any]:
        values = conform(values, list(fakes), self.walk.calls.sizes, self.walk.calls.captured.symbols)
        return [Alias.fresh(v, f) if isinstance(f, torch.Tensor) else f for v, f in zip(values, fakes, strict=True)]

    def finish(self, parts: Sequence[Value]) -> list[Any]:
        return self.as_aliases(_joined(parts, self.expected), self.expected)


def _own_copy(operand: Any) -> Any:
    """The body declares its own shapes, which must not replace those of the outer values."""
    return on_parts(
        lambda part: part if part.producer() is None and part.known is not None else op.Identity(part), operand
    )


def _parts(tensors: Iterable[Any]) -> list[Value]:
    return [part for one in tensors for part in ((one.real, one.imag) if isinstance(one, Complex) else (one,))]


def _joined(parts: Iterable[Value], likes: Iterable[Any]) -> list[Any]:
    remaining: Iterator[Value] = iter(parts)
    are_complex = (
        isinstance(like, Complex) or (isinstance(like, torch.Tensor) and like.is_complex()) for like in likes
    )
    return [Complex(next(remaining), next(remaining)) if is_complex else next(remaining) for is_complex in are_complex]


def _cond(call: _Call, condition: Any, then: Graph, otherwise: Graph, arguments: Sequence[Any]) -> Any:
    test, *operands = call.operands([condition, *arguments])
    branches = (lambda graph=graph: _parts(call.run(graph, operands)) for graph in (then, otherwise))
    return call.finish(branch(reshape(test.to(BOOL), []), *branches))


def _while_loop(call: _Call, test: Graph, body: Graph, carried: Sequence[Any], more: Sequence[Any]) -> Any:
    state, extra = call.operands(carried), call.operands(more)
    return call.finish(
        loop(
            None,
            _parts(state),
            lambda _, *parts: _parts(call.run(body, _joined(parts, state) + extra)),
            proceed=lambda *parts: call.run(test, _joined(parts, state) + extra)[0].to(BOOL),
            fixed_shapes=False,
        )
    )


def _scan(call: _Call, body: Graph, initial: Sequence[Any], sequences: Sequence[Any], more: Sequence[Any]) -> Any:
    state, rows, extra = call.operands(initial), call.operands(sequences), call.operands(more)

    def step(index: Value, *parts: Value) -> list[Value]:
        current = [on_parts(lambda part: op.Gather(part, index, axis=0), whole) for whole in rows]
        return _parts(call.run(body, _joined(parts, state) + current + extra))

    return call.finish(loop(rows[0].size(0), _parts(state), step))


def _inline(call: _Call, _: Any, graph: Graph, *arguments: Any) -> Any:
    return call.walk.run(graph, arguments, call.origin)


def _autocast(call: _Call, device: str, dtype: Any, enabled: bool, _: Any, graph: Graph, *arguments: Any) -> Any:
    calls = call.walk.calls
    outer = calls.autocast
    calls.autocast = {kind: other for kind, other in outer.items() if kind != device} | (
        {device: dtype} if enabled else {}
    )
    try:
        return call.walk.run(graph, arguments, call.origin)
    finally:
        calls.autocast = outer


_LOWERINGS: dict[str, Callable[..., Any]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "map_impl": lambda call, body, sequences, more: _scan(call, body, (), sequences, more),
    "wrap_with_set_grad_enabled": _inline,
    "wrap_with_autocast": _autocast,
}
