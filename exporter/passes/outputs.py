"""Giving up results that the user does not want, so that the work behind them can be skipped."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence

import onnx_ir as ir

from exporter.errors import InvalidInputError
from exporter.graph.cleanup import remove_dead_nodes
from exporter.graph.editing import Builder, Editor
from exporter.graph.matching import dims_of, same_dims
from exporter.graph.naming import register_constants
from exporter.interface.caches import PAST
from exporter.interface.metadata import OMITTED, ZERO_WHERE_MASKED, Interface, Tree, leaves_of

_MASK = "attention_mask"


def checked_names(outputs: object) -> tuple[str, ...] | None:
    """From the argument of `exporter.export`."""
    if outputs is None:
        return None
    if isinstance(outputs, str) or not isinstance(outputs, Collection) or not outputs:
        raise InvalidInputError(f"outputs must be a list of one or more names, not {outputs!r}")
    return tuple(map(str, outputs))


def keep_outputs(model: ir.Model, names: Sequence[str]) -> None:
    """They stay in the model's order. State, mutated inputs and guards are no results, and stay too."""
    interface = Interface.of(model)
    every = [port.name for port in interface.outputs]
    if unknown := [name for name in names if name not in every]:
        raise InvalidInputError(f"outputs names {unknown[0]!r}, which is not among {every}")
    dropped = set(every) - set(names)
    for value in [value for value in model.graph.outputs if value.name in dropped]:
        model.graph.outputs.remove(value)
    remove_dead_nodes(model.graph)
    register_constants(model.graph)
    for leaf in _leaves_for(interface, dropped):
        leaf.clear()
        leaf |= {"constant": None, OMITTED: True}
    ports = tuple(port for port in interface.outputs if port.name not in dropped)
    dataclasses.replace(interface, outputs=ports).store_in(model)


def is_masked_encoder(graph: ir.Graph) -> bool:
    inputs = {str(value.name): value for value in graph.inputs}
    return len(dims_of(inputs.get(_MASK))) == 2 and not any(name.startswith(PAST) for name in inputs)


def zero_padded_places(model: ir.Model) -> list[str]:
    """In each output that has a vector for each token. Returns notes that say which."""
    graph, editor, interface = model.graph, Editor(model), Interface.of(model)
    (mask,) = (value for value in graph.inputs if value.name == _MASK)
    results = {port.name for port in interface.outputs if port.kind == "tensor"}
    names = []
    for value in [
        value for value in graph.outputs if value.name in results and _has_vector_for_each_token(value, mask)
    ]:
        producer, dims = value.producer(), dims_of(value)
        assert producer is not None
        build = Builder(editor, producer, after=True)
        is_real = build("Unsqueeze", build.cast(mask, ir.DataType.BOOL), [2], dims=[*dims[:2], 1])
        names.append(str(value.name))
        editor.take_over_output(value, build("Where", is_real, value, 0, dims=dims))
    register_constants(graph)
    for leaf in _leaves_for(interface, names):
        leaf[ZERO_WHERE_MASKED] = _MASK
    interface.store_in(model)
    return [f"{name!r} is zero wherever {_MASK} is" for name in names]


def _has_vector_for_each_token(value: ir.Value, mask: ir.Value) -> bool:
    """A score for each token is left alone, since a zero could be the best one."""
    is_float = value.dtype is not None and value.dtype.is_floating_point()
    return is_float and same_dims(dims_of(value)[:-1], dims_of(mask))


def _leaves_for(interface: Interface, names: Collection[str]) -> list[Tree]:
    return [leaf for leaf in leaves_of(interface.results) if leaf.get("port") in names]
