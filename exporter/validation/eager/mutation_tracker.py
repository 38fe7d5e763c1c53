"""Watch an eager run op by op: keep what it overwrites, and learn what it costs and which of its results are random."""

from __future__ import annotations

import dataclasses
import math
import weakref
from collections.abc import Callable, Sequence

import torch

from exporter.isolation import interrupts
from exporter.program.device_asserts import check_operands
from exporter.torch_internals import HigherOrderOperator, TorchDispatchMode, lazy_signs_honoured, written_by
from exporter.validation.eager.draws import Draws
from exporter.validation.eager.ops import Arithmetic, name_of, storages_of, tensors_in
from onnx_ops.torch_internals import OpOverload

_UNINITIALISED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}


@dataclasses.dataclass
class Work:
    """What a run did. Sizes are in elements."""

    ops: int = 0
    read: int = 0
    computed: int = 0
    largest_result: int = 1
    in_half_precision: bool = False
    wrote_given: bool = False  # to an argument, be it only to put back what was there


class EndlessRun(BaseException):
    """Inputs of our own making keep a loop going. No `except Exception` in the model may swallow this."""


class MutationTracker(TorchDispatchMode):
    """Sees every op of a run. `undo` gives the user back whatever the run wrote over."""

    supports_higher_order_operators = True

    def __init__(self, arithmetic: Arithmetic, draws: Draws, filler: int = 0, most_ops: float = math.inf) -> None:
        super().__init__()
        self.arithmetic, self.draws, self.work = arithmetic, draws, Work()
        self.filler = filler  # the byte that uninitialised memory holds in this run
        self.saw_uninitialised = False
        self._most_ops = most_ops
        self._own: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._given: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._random: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._python_is_random = False  # a random number was read with .item()
        self._overwritten: dict[torch.UntypedStorage, torch.UntypedStorage] = {}

    @property
    def wrote_state(self) -> bool:
        return bool(self._overwritten)

    def adopt(self, tensors: Sequence[object]) -> None:
        """Take these tensors as the run's own: writes to them need no undoing."""
        self._own.update(storages_of(tensors))
        self._given.update(storages_of(tensors))

    def owns(self, value: object) -> bool:
        return all(storage in self._own for storage in storages_of(value))

    def is_random(self, value: object) -> bool:
        if not isinstance(value, torch.Tensor):
            return self._python_is_random
        return any(storage in self._random for storage in storages_of(value))

    def undo(self) -> None:
        for storage, saved in self._overwritten.items():
            if storage.nbytes() != saved.nbytes():
                storage.resize_(saved.nbytes())
            storage.copy_(saved)
        self.draws.undo()

    def __torch_dispatch__(
        self,
        op: OpOverload | HigherOrderOperator,
        types: Sequence[type[torch.Tensor]],
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        interrupts.checkpoint()
        kwargs = kwargs or {}
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # the subclass goes first, and its plain ops come back here
        read = storages_of((args, kwargs))
        if isinstance(op, HigherOrderOperator):
            result = op(*(self._watched(arg) if callable(arg) else arg for arg in args), **kwargs)
            self._follow(read, storages_of(result), drew=False)
            return result
        written = storages_of(written_by(op, args, kwargs))
        for storage in written:
            self.work.wrote_given |= storage in self._given
            if storage not in self._own and storage not in self._overwritten:
                self._overwritten[storage] = storage.clone()
        with lazy_signs_honoured():
            if self._most_ops < math.inf or any(storage.device.type == "cuda" for storage in read):
                check_operands(op, args, kwargs)  # invented inputs are turned away alike on every device
            result, drew = self._run(op, args, kwargs)
        fresh = [storage for storage in storages_of(result) if storage not in read]
        self._own.update(storages_of(result) if op is torch.ops.aten.lift_fresh.default else fresh)
        if self._follow(read, fresh + written, drew) and isinstance(result, int | float | complex):
            self._python_is_random = True
        self._count(args if fresh else (), result if fresh else ())
        return result

    def _run(self, op: OpOverload, args: tuple[object, ...], kwargs: dict[str, object]) -> tuple[object, bool]:
        """The op's result, and whether it is random."""
        if torch.Tag.nondeterministic_seeded in op.tags:
            return self.draws.run(self.arithmetic, op, args, kwargs)
        result = self.arithmetic(op, args, kwargs)
        if name_of(op) in _UNINITIALISED and result.numel() and result.layout == torch.strided:
            self.saw_uninitialised = True
            result.untyped_storage().fill_(self.filler)
        return result, False

    def _count(self, operands: object, results: object) -> None:
        work = self.work
        work.ops += 1
        if work.ops > self._most_ops:
            raise EndlessRun
        work.read += sum(operand.numel() for operand in tensors_in(operands))
        for result in tensors_in(results):
            work.computed += result.numel()
            work.largest_result = max(work.largest_result, result.numel())
            work.in_half_precision |= result.dtype in (torch.float16, torch.bfloat16)

    def _follow(self, read: list[torch.UntypedStorage], made: list[torch.UntypedStorage], drew: bool) -> bool:
        random = drew or self._python_is_random or (bool(self._random) and any(s in self._random for s in read))
        if random:
            self._random.update(made)
        return random

    def _watched(self, body: Callable[..., object]) -> Callable[..., object]:
        def watched_body(*args: object, **kwargs: object) -> object:
            with self:
                return body(*args, **kwargs)

        return watched_body
