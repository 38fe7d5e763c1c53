"""Writing an If, or the body of a Loop, into a finished graph."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

import onnx_ir as ir

from exporter.graph.editing import Builder
from exporter.passes.skipping.copying import Plumbing

Side = Callable[[Builder], Sequence[ir.Value]]


@contextlib.contextmanager
def new_body(build: Builder, name: str, inputs: Sequence[ir.Value] = ()) -> Iterator[tuple[Builder, ir.Graph]]:
    """A new graph, and a builder that adds to it with the origin of another's nodes."""
    end = build.editor.node(build.anchor, "Identity", [], [])
    graph = ir.Graph(inputs, [], nodes=[end], name=name)
    yield Plumbing(build.editor, end), graph
    graph.remove(end)


def branch(build: Builder, condition: ir.Value, if_true: Side, if_false: Side) -> list[ir.Value]:
    """The results have the shapes of the false side's."""
    bodies: dict[str, ir.Attr] = {}
    for name, side in (("then_branch", if_true), ("else_branch", if_false)):
        with new_body(build, name) as (inner, body):
            for value in side(inner):
                is_own = value.graph is body and not value.is_graph_output()
                body.outputs.append(value if is_own else inner("Identity", value, dims=value.shape))
        bodies[name] = ir.AttrGraph(name, body)
    results = [build.editor.value(value.dtype, value.shape) for value in body.outputs]
    build.add("If", [condition], results, **bodies)
    return results
