"""How a model is called: what its file's inputs and outputs mean. Stored in the file's metadata."""

from __future__ import annotations

import dataclasses
import enum
import json
from collections.abc import Hashable, Iterator
from typing import Any, Literal

import onnx_ir as ir

from exporter.errors import ModelFileError

FORMAT_VERSION = 2  # a file that needs nothing of it is written as version 1
METADATA_KEY = "onnx_ops.interface"
SOURCE_LINES = "onnx_ops.source_lines"  # of the assumptions, in the graph's `meta`, which is never saved
UPDATED = ".updated"
_SINCE_2 = ("other_arguments", "patch", "assigned")

# The nesting of arguments or results, as JSON. Each node is one of {"port": name}, {"constant": value},
# {"tuple": [nodes]}, {"list": [nodes]} or {"dict": [[key, node], ...]}. Other containers appear as dicts or tuples.
# A sparse tensor is a dict with a "layout". Version 2 adds {"sequence": node}, a list of any length whose ports are
# ONNX sequences with an entry for each item, and the marks {"kept": true} and {"removed": true}.
Tree = dict[str, Any]
EACH = "*"  # the key of a sequence's items
OMITTED = "omitted"  # in a constant None that stands for a result which the export left out
ZERO_WHERE_MASKED = "zero_where_masked"  # in a port: the input at whose zeros its vectors are zeros, unlike the model's


class Mark(enum.Enum):
    """In a patch of the arguments."""

    KEPT = "kept"
    REMOVED = "removed"


def children_of(tree: Tree) -> dict[Hashable, Tree]:
    if "dict" in tree:
        return {tuple(key) if isinstance(key, list) else key: child for key, child in tree["dict"]}
    if "sequence" in tree:
        return {EACH: tree["sequence"]}
    if tree.keys() & {"port", "constant", *(mark.value for mark in Mark)}:
        return {}
    return dict(enumerate(tree["tuple"] if "tuple" in tree else tree["list"]))


def ports_in(tree: Tree | None) -> list[str]:
    return [leaf["port"] for leaf in leaves_of(tree) if "port" in leaf]


def ports_by_path(tree: Tree | None, path: tuple[Any, ...] = ()) -> dict[tuple[Any, ...], str]:
    if tree is None or "port" in tree:
        return {path: tree["port"]} if tree else {}
    children = children_of(tree).items()
    return {at: name for key, child in children for at, name in ports_by_path(child, (*path, key)).items()}


def has_sequence(tree: Tree | None) -> bool:
    return tree is not None and ("sequence" in tree or any(map(has_sequence, children_of(tree).values())))


def leaves_of(tree: Tree | None) -> Iterator[Tree]:
    if tree is None:
        return
    if "port" in tree or "constant" in tree:
        yield tree
    for child in children_of(tree).values():
        yield from leaves_of(child)


@dataclasses.dataclass(frozen=True)
class Port:
    """A graph input or output. A complex one has a last axis of 2; a Python number is a 0-d tensor."""

    name: str
    kind: Literal["tensor", "complex", "number"] = "tensor"


@dataclasses.dataclass(frozen=True)
class Axis:
    """A dynamic axis, and the sizes that the user declared for it."""

    name: str
    min: int = 0
    max: int | None = None


@dataclasses.dataclass(frozen=True)
class Assumption:
    """A condition on the dynamic axes that held at the example and that the capture relied on."""

    condition: str  # a Python expression over axis names, min and max: "length % 2 == 0"
    source: str = ""


@dataclasses.dataclass(frozen=True)
class Interface:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]  # the model's own results, without the `.updated` ones
    mutated_inputs: tuple[str, ...] = ()
    state: tuple[Port, ...] = ()  # mutated buffers: graph inputs whose initializer is their default
    arguments: Tree | None = None  # of the pair (args, kwargs)
    results: Tree | None = None
    axes: tuple[Axis, ...] = ()
    assumptions: tuple[Assumption, ...] = ()
    other_arguments: tuple[Tree, ...] = ()  # further forms of a call, with other inputs given
    patch: Tree | None = None  # what the model puts into its arguments
    assigned: tuple[Port, ...] = ()  # the outputs in that patch

    @property
    def optional_inputs(self) -> set[str]:
        forms = [set(ports_in(form)) for form in (self.arguments, *self.other_arguments)]
        return set.union(*forms) - set.intersection(*forms)

    def store_in(self, model: ir.Model) -> None:
        fields = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        if not (self.other_arguments or self.patch or has_sequence(self.arguments) or has_sequence(self.results)):
            fields = {name: field for name, field in fields.items() if name not in _SINCE_2} | {"format_version": 1}
        model.metadata_props[METADATA_KEY] = json.dumps(fields, separators=(",", ":"))

    @classmethod
    def of(cls, model: ir.Model) -> Interface:
        """As stored, with the source lines that only the export's own model has."""
        stored, lines = cls.stored_in(model), model.graph.meta.get(SOURCE_LINES, {})
        whole = (Assumption(cut.condition, lines.get(cut.condition, cut.source)) for cut in stored.assumptions)
        return dataclasses.replace(stored, assumptions=tuple(whole))

    @classmethod
    def stored_in(cls, model: ir.Model) -> Interface:
        """The stored interface, or the plain reading of a graph that another exporter wrote."""
        if METADATA_KEY not in model.metadata_props:
            inputs = tuple(Port(value.name or "") for value in model.graph.inputs if not value.is_initializer())
            return cls(inputs, tuple(Port(value.name or "") for value in model.graph.outputs))
        try:
            return cls._parse(json.loads(model.metadata_props[METADATA_KEY]))
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise ModelFileError(f"the model's metadata {METADATA_KEY!r} is damaged: {error}") from error

    @classmethod
    def _parse(cls, fields: dict[str, Any]) -> Interface:
        if fields["format_version"] > FORMAT_VERSION:
            raise ModelFileError(
                f"the model's metadata has format version {fields['format_version']}; upgrade onnx-ops to read it"
            )
        return cls(
            inputs=tuple(Port(**port) for port in fields["inputs"]),
            outputs=tuple(Port(**port) for port in fields["outputs"]),
            mutated_inputs=tuple(fields["mutated_inputs"]),
            state=tuple(Port(**port) for port in fields["state"]),
            arguments=fields["arguments"],
            results=fields["results"],
            axes=tuple(Axis(**axis) for axis in fields["axes"]),
            assumptions=tuple(Assumption(**assumption) for assumption in fields["assumptions"]),
            other_arguments=tuple(fields.get("other_arguments", ())),
            patch=fields.get("patch"),
            assigned=tuple(Port(**port) for port in fields.get("assigned", ())),
        )
