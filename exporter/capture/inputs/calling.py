"""Calling the model on traced inputs, and taking apart what it returns and what it puts into its arguments."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from exporter.capture.control_flow.branches import choose
from exporter.capture.control_flow.sequences import NUMBERS, DynamicSequence, TensorList, is_dynamic
from exporter.capture.inputs.examples import FORM, ExampleCall, Input, port_names
from exporter.capture.sources import enter_model
from exporter.capture.sparse.stand_in import Sparse
from exporter.capture.subclasses import like_example
from exporter.capture.symbolic import unwrapped
from exporter.capture.traced import Traced
from exporter.capture.tracer import Tracer
from exporter.errors import CaptureError
from exporter.interface import caches, objects
from exporter.interface.assignments import patch_between
from exporter.interface.metadata import EACH, UPDATED, Mark, Tree
from exporter.interface.pytree import Path, PyTree
from exporter.isolation.holders import UNDEFINED
from exporter.program.statements import Operand
from exporter.program.symbols import bounds
from exporter.program.tensors import ListVariable
from exporter.torch_internals import storage_id, untraced

_FEW = 16

Answer = tuple[object, object]  # the model's result, and the patch of its arguments


class _Fullest:
    """The results and the patch of the first form. A branch would take back what one side put into a list."""

    answer: tuple[PyTree, PyTree] | None = None


def answer_of(tracer: Tracer, function: Callable[..., object], call: ExampleCall, inputs: Sequence[Operand]) -> Answer:
    """With several forms of the call, each is a side of a branch."""
    derived = {given.path: operand for given, operand in zip(call.inputs, inputs, strict=True) if given.is_derived}
    traced = {
        given.path: _traced(tracer, given, operand, derived)
        for given, operand in zip(call.inputs, inputs, strict=True)
        if not given.is_derived
    }
    if len(call.forms) == 1:
        return _answer(tracer, function, call.forms[0], traced)

    fullest = _Fullest()

    def in_form(number: int) -> Answer:
        paths = [port.path for port in call.inputs if port.path != FORM and number in (port.forms or [number])]
        result, patch = _answer(tracer, function, call.forms[number], {path: traced[path] for path in paths})
        results = PyTree.of(result, _unopened)
        if number == 0:
            fullest.answer = results, PyTree.of(patch, _unopened)
        elif fullest.answer:
            patch = _with_returned_state(patch, call.forms[number], results, *fullest.answer)
        return results.plain(), patch

    def from_form(number: int) -> Answer:
        if number == len(call.forms) - 1:
            return in_form(number)
        sides = functools.partial(in_form, number), functools.partial(from_form, number + 1)
        return choose(("more_inputs", 0, number), tracer.wrapped(derived[FORM]) == number, *sides)

    return from_form(0)


def _with_returned_state(patch: Any, form: PyTree, results: PyTree, fullest: PyTree, its_patch: PyTree) -> object:
    """State that the model both updates and returns comes out alike from a call that passes None for it."""
    sources, now = {id(leaf): path for path, leaf in fullest.leaves()}, dict(results.leaves())
    parts = [Mark.KEPT, Mark.KEPT] if patch is Mark.KEPT else list(patch)
    for side, group in (its_patch.members or {}).items():
        own: Any = parts[side]
        own = ({} if side else [Mark.KEPT] * len(form.value[0])) if own is Mark.KEPT else own if side else list(own)
        for key, member in (group.members or {}).items():
            given = form.member((side, key))
            tensors = {path: sources.get(id(leaf)) for path, leaf in member.leaves() if torch.is_tensor(leaf)}
            if (given is None or given.value is None) and tensors and all(at in now for at in tensors.values()):
                own[key] = member.filled({path: now[at] for path, at in tensors.items() if at is not None})
                parts[side] = own if side else tuple(own)
    return patch if all(part is Mark.KEPT for part in parts) else tuple(parts)


def _traced(tracer: Tracer, given: Input, operand: Operand, lengths: Mapping[Path, Operand]) -> object:
    if not isinstance(operand, ListVariable):
        return like_example(tracer.wrapped(operand), given.example)
    items = TensorList()
    items.variable, items.length, items.holds = operand, tracer.wrapped(lengths[given.path]), torch.Tensor
    return items


def _answer(tracer: Tracer, function: Callable[..., object], form: PyTree, traced: Mapping[Path, object]) -> Answer:
    lists = {path: (items.copy(), items.variable) for path, items in traced.items() if isinstance(items, TensorList)}
    arguments = form.filled({**traced, **{path: items for path, (items, _) in lists.items()}})
    before, left_out = PyTree.of(arguments, _unopened), _real_tensors_in(arguments)
    result = enter_model(function, *arguments)
    if any(items.variable is not variable for items, variable in lists.values()):
        raise CaptureError("the model changes a list of varying length that it was given; let it return a new list")
    if left_out:
        tracer.final_checks.append(functools.partial(_check_not_frozen, tracer, left_out))
    return result, patch_between(before, PyTree.of(arguments, _unopened))


def _unopened(value: object) -> PyTree | None:
    return PyTree(value) if isinstance(value, (DynamicSequence, Sparse)) else None


def _real_tensors_in(arguments: tuple[Sequence[object], Mapping[str, object]]) -> dict[int, str]:
    """The storages of the caller's tensors that have not become inputs, with the type of the argument that has each."""
    found: dict[int, str] = {}
    for argument in (*arguments[0], *arguments[1].values()):
        for tensor in (held for held in objects.tensors_within(argument) if not isinstance(held, (Traced, Sparse))):
            with untraced():
                parts = (leaf for _, leaf in PyTree.of(tensor).leaves() if isinstance(leaf, torch.Tensor))
                real = (part for part in parts if not isinstance(part, Traced) and not part.is_nested)
                found |= {storage_id(part): type(argument).__name__ for part in real if part.layout == torch.strided}
    return found


def _check_not_frozen(tracer: Tracer, left_out: Mapping[int, str]) -> None:
    for weight in tracer.weights.by_variable.values():
        if weight.name not in tracer.attributes and (holder := left_out.get(storage_id(weight.tensor))):
            raise CaptureError(
                f"the model reads a tensor of shape {list(weight.tensor.shape)} that an argument, a {holder}, holds "
                "where it cannot become an input, so the file would have it as a constant\n"
                "Pass it as an argument, or as an attribute or an entry of one."
            )


@dataclasses.dataclass(frozen=True)
class Returned:
    results: PyTree
    patch: PyTree

    @classmethod
    def of(cls, answer: Answer) -> Returned:
        returned = cls(*(PyTree.of(part, _as_sequence) for part in answer))
        if any(isinstance(leaf, torch.Tensor) and leaf.is_nested for leaf in returned.outputs):
            raise TypeError("the model returns a nested (jagged) tensor; return its values and offsets, or pad it")
        return returned

    @property
    def outputs(self) -> list[Any]:
        """The tensors, lists and numbers of the results, then those of the patch."""
        return [*self._results.values(), *self._assigned.values()]

    def names(self, call: ExampleCall, given: Sequence[str]) -> tuple[list[str], list[str]]:
        """Of the results, and of what the patch assigns."""
        taken = [port.name for port in call.inputs]
        names = port_names(map(_output_name, self._results), given, "output_names", taken)
        return names, port_names((call.name_at(path) + UPDATED for path in self._assigned), (), "", taken + names)

    def trees(self, names: Sequence[str], assigned: Sequence[str]) -> tuple[Tree, Tree | None]:
        results = self.results.tree(dict(zip(self._results, names, strict=True)))
        is_kept = self.patch.value is Mark.KEPT
        return results, None if is_kept else self.patch.tree(dict(zip(self._assigned, assigned, strict=True)))

    @property
    def _results(self) -> dict[Path, object]:
        leaves = self.results.leaves()
        return {path: leaf for path, leaf in leaves if isinstance(leaf, (torch.Tensor, ListVariable, *NUMBERS))}

    @property
    def _assigned(self) -> dict[Path, object]:
        """A plain number is a constant of the patch."""
        kinds = (torch.Tensor, ListVariable, torch.SymInt, torch.SymFloat, torch.SymBool)
        return {path: leaf for path, leaf in self.patch.leaves() if isinstance(leaf, kinds)}


def _as_sequence(value: object) -> PyTree | None:
    """A few parts, as from `chunk`, mostly have one number, which the file then requires."""
    if not (isinstance(value, DynamicSequence) and is_dynamic(value)):
        return None
    length = unwrapped(value.length)
    if length.op != "symbol" and bounds(length)[1] <= _FEW:
        return None
    return PyTree.sequence(value, _columns(value if isinstance(value, TensorList) else TensorList(value)))


def _columns(items: TensorList) -> PyTree:
    if items.is_none is not UNDEFINED or items.holds is UNDEFINED:
        raise TypeError("the model returns a list of varying length whose items may be None")
    if items.columns is UNDEFINED:
        return PyTree(items.variable)
    item = items.holds(items.columns) if items.holds in (tuple, list) else items.holds(*items.columns)
    return PyTree.of(item, lambda column: _columns(column) if isinstance(column, TensorList) else None)


def _output_name(path: Path) -> str:
    if path and isinstance(path[-1], caches.CacheKey):
        return caches.PRESENT + path[-1]
    path = tuple(key for key in path if key is not EACH)
    return "_".join(map(str, path if path and isinstance(path[0], str) else ("output", *path)))
