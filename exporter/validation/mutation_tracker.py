"""Watch an eager run op by op: keep what it overwrites, and learn which of its results are random."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from exporter.torch_internals import HigherOrderOperator, TorchDispatchMode, lazy_signs_honoured

# Runs one op: (op, args, kwargs) -> result.
Arithmetic = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

_UNINITIALISED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
_STATISTICS = ("running_mean", "running_var")  # batch norm writes these without saying so in its schema


def as_written(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return op(*args, **kwargs)


class MutationTracker(TorchDispatchMode):
    """Sees every op of a run. `undo` gives the user back whatever the run wrote over."""

    supports_higher_order_operators = True

    def __init__(self, arithmetic: Arithmetic = as_written, filler: int = 0) -> None:
        super().__init__()
        self.arithmetic = arithmetic
        self.filler = filler  # the byte that uninitialised memory holds in this run
        self.saw_uninitialised = False
        self.largest_result = 1  # in elements
        self._own: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._random: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._python_is_random = False  # a random number was read with .item()
        self._overwritten: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
        self._generators: list[tuple[torch.Generator, torch.Tensor]] = []

    @property
    def wrote_state(self) -> bool:
        return bool(self._overwritten)

    def adopt(self, tensors: list[torch.Tensor]) -> None:
        """Take these tensors as the run's own: writes to them need no undoing."""
        self._own.update(storages_of(tensors))

    def is_random(self, value: Any) -> bool:
        if not isinstance(value, torch.Tensor):
            return self._python_is_random
        return any(storage in self._random for storage in storages_of(value))

    def undo(self) -> None:
        for storage, saved in self._overwritten.items():
            if storage.nbytes() != saved.nbytes():
                storage.resize_(saved.nbytes())
            storage.copy_(saved)
        for generator, state in reversed(self._generators):
            generator.set_state(state)

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # the subclass goes first, and its plain ops come back here
        read = storages_of((args, tuple(kwargs.values())))
        if isinstance(op, HigherOrderOperator):
            result = op(*(self._watched(arg) if callable(arg) else arg for arg in args), **kwargs)
            self._follow(read, storages_of(result), drew=False)
            return result
        written = storages_of(list(written_by(op, args, kwargs)))
        for storage in written:
            if storage not in self._own and storage not in self._overwritten:
                self._overwritten[storage] = storage.clone()
        with lazy_signs_honoured():
            result, drew = self._run(op, args, kwargs)
        fresh = [storage for storage in storages_of(result) if storage not in read]
        self._own.update(storages_of(result) if op is torch.ops.aten.lift_fresh.default else fresh)
        if self._follow(read, fresh + written, drew) and isinstance(result, int | float | complex):
            self._python_is_random = True
        if fresh and isinstance(result, torch.Tensor) and not result.is_nested:
            self.largest_result = max(self.largest_result, result.numel())
        return result

    def _run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, bool]:
        """The op's result, and whether it drew random numbers: attention and dropout only sometimes do."""
        if torch.Tag.nondeterministic_seeded in op.tags:
            given = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, torch.Generator)]
            self._generators += [(generator, generator.get_state()) for generator in given]
            before = _random_state()
            result = self.arithmetic(op, args, kwargs)
            return result, bool(given) or not torch.equal(before, _random_state())
        result = self.arithmetic(op, args, kwargs)
        if name_of(op) in _UNINITIALISED and result.numel() and result.layout == torch.strided:
            self.saw_uninitialised = True
            result.untyped_storage().fill_(self.filler)
        return result, False

    def _follow(self, read: list[torch.UntypedStorage], made: list[torch.UntypedStorage], drew: bool) -> bool:
        random = drew or self._python_is_random or (bool(self._random) and any(s in self._random for s in read))
        if random:
            self._random.update(made)
        return random

    def _watched(self, body: Callable[..., Any]) -> Callable[..., Any]:
        def watched_body(*args: Any, **kwargs: Any) -> Any:
            with self:
                return body(*args, **kwargs)

        return watched_body


def name_of(op: Any) -> str:
    """The op without namespace and overload: "add_"."""
    return op.__name__.partition(".")[0]


def written_by(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[torch.Tensor]:
    schema = op._schema
    if not (schema.is_mutable or "batch_norm" in schema.name):
        return
    given = dict(zip((parameter.name for parameter in schema.arguments), args, strict=False)) | kwargs
    for parameter in schema.arguments:
        declared = parameter.alias_info is not None and parameter.alias_info.is_write
        if declared or (parameter.name in _STATISTICS and given.get("training")):
            yield from tensors_in(given.get(parameter.name))


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from tensors_in(item)


def storages_of(value: Any) -> list[torch.UntypedStorage]:
    return [tensor.untyped_storage() for tensor in tensors_in(value) if tensor.layout == torch.strided]


def _random_state() -> torch.Tensor:
    return torch.cat([torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else ())])
