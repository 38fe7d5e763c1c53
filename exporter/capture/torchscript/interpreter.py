"""Running a TorchScript graph in Python, so that a trace sees its sizes, branches and loops."""

from __future__ import annotations

import collections
import contextlib
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from exporter.capture.control_flow.branches import choose
from exporter.capture.control_flow.builtins import callee
from exporter.capture.control_flow.helpers import negate, passes
from exporter.capture.control_flow.loops import for_loop, while_loop
from exporter.capture.overrides.torch_internals import Script, script_method
from exporter.capture.signals import Place
from exporter.capture.sources import current_source, replayed, source_of
from exporter.capture.torchscript.operators import call_operator, is_instance
from exporter.isolation.holders import UNDEFINED

Scope = collections.ChainMap[int, object]  # by the number of each value

_ONLY_TELLING = ("prim::Print", "aten::warn")
_LOCATION = re.compile(r'File "(.*)", line (\d+)|^(.*)\((\d+)\): ', re.MULTILINE)  # of a script; of a trace


def run_script(script: Script, /, *args: object, **kwargs: object) -> Any:
    owner = [script.owner] if isinstance(script, torch.ScriptMethod) else []
    graph = script.inlined_graph
    return _run(graph.block(), collections.ChainMap(), _bound(script.schema, [*owner, *args], kwargs))[0]


def _bound(schema: torch.FunctionSchema, args: Sequence[object], kwargs: dict[str, object]) -> list[object]:
    rest = schema.arguments[len(args) :]
    required = {formal.name for formal in rest if not formal.has_default_value()}
    if len(args) > len(schema.arguments) or not required <= kwargs.keys() <= {formal.name for formal in rest}:
        raise TypeError(f"the arguments do not fit {schema}")
    return [*args, *(kwargs.get(formal.name, formal.default_value) for formal in rest)]


def _run(block: torch.Block, outer: Scope, args: Sequence[object] = ()) -> tuple[object, ...]:
    scope = outer.new_child({value.unique(): arg for value, arg in zip(block.inputs(), args, strict=True)})
    for node in block.nodes():
        if node.kind() not in _ONLY_TELLING:
            with _located(node):
                results = _evaluate(node, scope, [scope[value.unique()] for value in node.inputs()])
            scope.update(zip((value.unique() for value in node.outputs()), results, strict=True))
    return tuple(scope[value.unique()] for value in block.outputs())


def _evaluate(node: torch.Node, scope: Scope, args: list[Any]) -> Sequence[object]:
    """One result for each of the node's outputs."""
    match node.kind():
        case "prim::Constant":
            return [node.output().toIValue() if node.output().type().kind() != "FunctionType" else None]
        case "prim::If":
            return _if(node, scope, *args)
        case "prim::Loop":
            return _loop(node, scope, *args)
        case "prim::GetAttr":
            owner = args[0]
            return [owner.getattr(node.s("name")) if hasattr(owner, "getattr") else getattr(owner, node.s("name"))]
        case "prim::SetAttr":
            if args[0].getattr(node.s("name")) is not args[1]:
                raise RuntimeError(f"TorchScript assigns to the attribute {node.s('name')!r}; update it in place")
            return []
        case "prim::CallMethod":
            return [script_method(args[0], node.s("name"))(*args[1:])]
        case "prim::PythonOp":
            return _spread(node, _call_python(node, args))
        case "prim::ListConstruct":
            return [args]
        case "prim::TupleConstruct":
            return [_tuple(node.output().type(), args)]
        case "prim::DictConstruct":
            return [dict(zip(args[::2], args[1::2], strict=True))]
        case "prim::ListUnpack" | "prim::TupleUnpack":
            return list(args[0])
        case "prim::Uninitialized":
            return [UNDEFINED]
        case "prim::isinstance":
            return [is_instance(args[0], node.tys("types"))]
        case "prim::RaiseException":
            raise RuntimeError(args[0])
    return _spread(node, call_operator(node, args))


def _spread(node: torch.Node, result: Any) -> Sequence[object]:
    return [result] if node.outputsSize() == 1 else result or ()


def _tuple(kind: torch.JitType, members: list[Any]) -> tuple[object, ...]:
    fields = re.findall(r"(\w+) : ", str(kind)) if str(kind).count("NamedTuple") == 1 else []
    return collections.namedtuple("Result", fields)(*members) if 0 < len(fields) == len(members) else tuple(members)


def _call_python(node: Any, traced: list[object]) -> object:
    """A Python call keeps its constants apart from the values of the graph."""
    sources = {"d": iter(traced), "c": iter(node.scalar_args())}
    return node.pyobj()(*[next(sources[kind]) for kind in node.cconv()])


def _if(node: torch.Node, scope: Scope, test: object) -> Sequence[object]:
    then, otherwise = node.blocks()
    if _raises(then) != _raises(otherwise):
        return _run(then if passes(test, _raises(otherwise)) else otherwise, scope)
    return choose(_place(node), test, lambda: _run(then, scope), lambda: _run(otherwise, scope))


def _raises(block: torch.Block) -> bool:
    return any(
        node.kind() == "prim::RaiseException" or (node.kind() == "prim::If" and all(map(_raises, node.blocks())))
        for node in block.nodes()
    )


def _loop(node: torch.Node, scope: Scope, count: object, goes_on: object, *carried: object) -> Sequence[object]:
    (body,) = node.blocks()

    def step(index: object = 0) -> None:
        nonlocal goes_on, carried
        results = _run(body, scope, [index, *carried])
        goes_on, carried = results[0], results[1:]

    if type(count) is int and count == sys.maxsize:
        while_loop(_place(node), lambda: goes_on, step)
    else:
        for_loop(_place(node), callee(range)(count), step, lambda: [negate(goes_on)])
    return carried


def _locations(node: torch.Node) -> list[tuple[str, int]]:
    return [(found[0] or found[2], int(found[1] or found[3])) for found in _LOCATION.findall(str(node.sourceRange()))]


def _place(node: torch.Node) -> Place:
    return *next(iter(_locations(node)), ("TorchScript", 0)), node.inputsAt(0).unique()


@contextlib.contextmanager
def _located(node: torch.Node) -> Iterator[None]:
    source = source_of(_locations(node)) or current_source()
    token = replayed.set((source, ".".join(re.findall(r"(\w+)\(", node.getModuleHierarchy()))))
    try:
        yield
    finally:
        replayed.reset(token)
