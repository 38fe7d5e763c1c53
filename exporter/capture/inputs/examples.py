"""The example call: its tensors as named graph inputs, with their dynamic axes."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from exporter.capture.inputs import axes
from exporter.capture.inputs.axes import AxesOf, DynamicAxis
from exporter.capture.inputs.forms import ExampleItems, forms_of, tensor_paths, union_of
from exporter.errors import InvalidInputError
from exporter.interface.caches import PAST, CacheKey
from exporter.interface.metadata import EACH, Tree
from exporter.interface.pytree import Path, PyTree

FORM: Path = ()  # of the input that says which form a call has

_ARGS, _KWARGS = 0, 1
Call = tuple[Sequence[object], Mapping[str, object]]
Parameters = Mapping[str, Path | list[Path]]  # the path of each one's argument, or the paths of `*args`


@dataclasses.dataclass
class Input:
    name: str
    path: Path
    example: Any  # a tensor, an int that is dynamic, or the items of a sequence
    axes: AxesOf
    forms: frozenset[int] | None = None  # those of the call that have it, if some do not
    is_derived: bool = False  # the length of the sequence at its path, or the number of the form; the file computes it

    def size(self, axis: int) -> int:
        return sizes_of(self.example)[axis]


def sizes_of(example: torch.Tensor | int | ExampleItems) -> Sequence[int]:
    if isinstance(example, ExampleItems):
        return example[0].shape
    return example.shape if isinstance(example, torch.Tensor) else [example]


@dataclasses.dataclass(frozen=True)
class ExampleCall:
    forms: list[PyTree]  # of the pair (args, kwargs): one for each set of inputs that the examples give
    inputs: list[Input]
    parameters: Parameters

    @classmethod
    def of(
        cls,
        forward: Callable[..., object],
        args: Sequence[object],
        kwargs: Mapping[str, object],
        *,
        dynamic_shapes: object,
        dynamic_axes: Mapping[str, object],
        input_names: Sequence[str],
        more_examples: Sequence[Call] = (),
    ) -> ExampleCall:
        examples = [(args, kwargs), *more_examples]
        forms = forms_of([PyTree.of((tuple(example[0]), dict(example[1]))) for example in examples])
        pytree, parameters = union_of(forms), _parameters(forward, args, kwargs)
        for path, leaf in pytree.leaves():
            if isinstance(leaf, np.ndarray):
                name = _default_name(path, parameters)
                raise InvalidInputError(f"input {name!r} is a NumPy array; pass a tensor, with torch.from_numpy")
        dynamic = dict(_dynamic_leaves(dynamic_shapes, parameters, pytree))
        dynamic = dict(axes.of_sparse_entries(pytree, lambda path: _default_name(path, parameters))) | dynamic
        tensors = set(tensor_paths(pytree))
        leaves = {path: leaf for path, leaf in pytree.leaves() if path in tensors or path in dynamic}
        # PyTorch's tutorials go on with names for the weights, which keep their own here.
        input_names = input_names[: len(leaves)] if isinstance(input_names, (list, tuple)) else input_names
        names = port_names((_default_name(path, parameters) for path in leaves), input_names, "input_names")
        inputs = [
            Input(name, path, leaves[path], dynamic.get(path, {})) for name, path in zip(names, leaves, strict=True)
        ]
        for given in inputs:
            _check_dense(given)
            if given.name in dynamic_axes:
                labels = axes.from_dynamic_axes(given.name, dynamic_axes[given.name], len(sizes_of(given.example)))
                given.axes |= {axis: DynamicAxis(label) for axis, label in labels.items()}
        _note_forms(inputs, forms, parameters)
        _check_shared_names(inputs, sizes_must_agree=not dynamic_axes)
        return cls(forms, [*inputs, *_derived_inputs(inputs, len(forms))], parameters)

    @property
    def pytree(self) -> PyTree:
        return self.forms[0]

    def name_at(self, path: Path) -> str:
        named = (given.name for given in self.inputs if given.path == path)
        return next(named, None) or _default_name(path, self.parameters)

    def trees(self) -> list[Tree]:
        """Of each form."""
        ports = [given for given in self.inputs if not given.is_derived]
        return [
            form.tree({given.path: given.name for given in ports if given.forms is None or number in given.forms})
            for number, form in enumerate(self.forms)
        ]


def _note_forms(inputs: Sequence[Input], forms: Sequence[PyTree], parameters: Parameters) -> None:
    tables = [{path: leaf for path, leaf in form.leaves() if leaf is not None} for form in forms]
    known = {given.path for given in inputs}
    if clashing := [path for form in forms for path in tensor_paths(form) if path not in known]:
        name = _default_name(clashing[0], parameters)
        raise InvalidInputError(f"the examples disagree on whether {name!r} is a tensor or a part of something else")
    for given in inputs:
        having = frozenset(number for number, table in enumerate(tables) if given.path in table)
        is_tensor = {isinstance(tables[number][given.path], torch.Tensor) for number in having}
        if len(is_tensor) > 1:
            raise InvalidInputError(f"input {given.name!r} is a tensor in one example, and in another not even None")
        given.forms = None if len(having) == len(forms) else having


def _derived_inputs(inputs: Sequence[Input], forms: int) -> Iterator[Input]:
    for given in inputs:
        if isinstance(given.example, ExampleItems):
            name = f"{given.name}_length"
            yield Input(name, given.path, len(given.example), {0: DynamicAxis(name)}, is_derived=True)
    if forms > 1:
        yield Input("form_of_call", FORM, 0, {0: DynamicAxis("form_of_call", 0, forms - 1)}, is_derived=True)


def port_names(defaults: Iterable[str], given: Sequence[str], what: str, taken: Iterable[str] = ()) -> list[str]:
    """The user's names for the first ports, and defaults that collide with nothing for the rest."""
    defaults, used = list(defaults), set(taken)
    if isinstance(given, str) or not all(isinstance(name, str) and name for name in given):
        raise InvalidInputError(f"{what} must be a list of names, not {given!r}")
    if len(given) > len(defaults):
        raise InvalidInputError(f"{what} has {len(given)} names, but there are only {len(defaults)} tensors to name")
    names = []
    for index, default in enumerate(defaults):
        name = given[index] if index < len(given) else default
        if index < len(given) and name in used:
            raise InvalidInputError(f"{what} holds {name!r}, which another input or output already has")
        while name in used or (index >= len(given) and name in given):
            name += "_"
        used.add(name)
        names.append(name)
    return names


def _parameters(forward: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> Parameters:
    positional = [(_ARGS, index) for index in range(len(args))]
    keywords = {name: (_KWARGS, name) for name in kwargs}
    try:
        signature = inspect.signature(forward)
    except (TypeError, ValueError):  # a builtin
        return {**{f"args_{index}": path for index, path in enumerate(positional)}, **keywords}
    try:
        bound = signature.bind(*positional, **keywords).arguments
    except TypeError as error:
        raise InvalidInputError(f"the example inputs do not fit the model's parameters {signature}: {error}") from None
    parameters: dict[str, Path | list[Path]] = {}
    for name, paths in bound.items():
        kind = signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_KEYWORD:
            parameters |= paths
        else:
            parameters[name] = list(paths) if kind is inspect.Parameter.VAR_POSITIONAL else paths
    return parameters


def _dynamic_leaves(spec: object, parameters: Parameters, pytree: PyTree) -> Iterator[tuple[Path, AxesOf]]:
    if spec is None:
        return
    spread = [name for name, paths in parameters.items() if isinstance(paths, list)]
    if spread and isinstance(spec, (list, tuple)) and not _is_grouped(spec, parameters):
        parameters = _spread_out(parameters)
    if isinstance(spec, Mapping) and isinstance(spec.get("kwargs"), Mapping) and "kwargs" not in parameters:
        spec = {name: entry for name, entry in spec.items() if name != "kwargs"} | spec["kwargs"]
    for name, entry in axes.specs_by_key(spec, list(parameters), "dynamic_shapes").items():
        where, paths = f"dynamic_shapes[{name!r}]", parameters[name]
        if isinstance(paths, tuple):
            yield from axes.from_dynamic_shapes(entry, _member(pytree, paths), paths, where)
        elif entry is not None:
            for index, item in axes.specs_by_key(entry, range(len(paths)), where).items():
                yield from axes.from_dynamic_shapes(
                    item, _member(pytree, paths[index]), paths[index], f"{where}[{index}]"
                )


def _is_grouped(spec: Sequence[object], parameters: Parameters) -> bool:
    """Whether the entries for `*args` come as one sequence, as `torch.export` wants, or each on its own."""
    return len(spec) == len(parameters) and all(
        entry is None or (isinstance(entry, (list, tuple)) and len(entry) == len(paths) and not _holds_dim(entry))
        for entry, paths in zip(spec, parameters.values(), strict=True)
        if isinstance(paths, list)
    )


def _holds_dim(entry: Sequence[object]) -> bool:
    return any(isinstance(item, (str, torch.export.Dim)) for item in entry)


def _spread_out(parameters: Parameters) -> dict[str, Path]:
    spread: dict[str, Path] = {}
    for name, paths in parameters.items():
        spread |= {f"{name}_{at}": path for at, path in enumerate(paths)} if isinstance(paths, list) else {name: paths}
    return spread


def _member(pytree: PyTree, path: Path) -> PyTree:
    return _member((pytree.members or {})[path[0]], path[1:]) if path else pytree


def _default_name(path: Path, parameters: Parameters) -> str:
    if isinstance(path[-1], CacheKey):
        return PAST + path[-1]
    name = next(name for name, start in _spread_out(parameters).items() if start == path[:2])
    parts = (part for key in path[2:] if key is not EACH for part in (key if isinstance(key, tuple) else [key]))
    return "_".join(map(str, (name, *parts)))


def _check_dense(given: Input) -> None:
    if not isinstance(example := given.example, torch.Tensor):
        return
    if example.is_nested:
        raise InvalidInputError(f"input {given.name!r} is a nested (jagged) tensor; pass its values and its offsets")
    if example.layout != torch.strided or example.is_quantized:
        kind = example.dtype if example.is_quantized else example.layout
        raise InvalidInputError(f"input {given.name!r} is {kind}; it must be dense, or sparse as COO or CSR")


def _check_shared_names(inputs: Sequence[Input], *, sizes_must_agree: bool) -> None:
    """Axes of one name are equal. In `dynamic_axes` a name is a mere label, so unequal ones get another."""
    first: dict[str, tuple[int, str]] = {}
    for given in inputs:
        for index, axis in () if isinstance(given.example, ExampleItems) else given.axes.items():
            size, owner = first.setdefault(axis.name or "", (given.size(index), given.name))
            if axis.name and size != given.size(index):
                if sizes_must_agree:
                    raise InvalidInputError(
                        f"the axis {axis.name!r} has size {size} in {owner!r} but {given.size(index)} in {given.name!r}"
                    )
                given.axes[index] = DynamicAxis(f"{given.name}_{axis.name}_{index}")
