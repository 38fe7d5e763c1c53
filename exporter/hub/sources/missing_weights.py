"""A checkpoint that lacks weights. The libraries fill those with random numbers, and only log it."""

from __future__ import annotations

import dataclasses
import inspect
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NoReturn

import torch

from exporter.errors import InvalidInputError
from exporter.hub.parts import Part
from exporter.runtime.signature import listed

_NUMBER = re.compile(r"\d+")


@dataclasses.dataclass(frozen=True)
class MissingWeights:
    checkpoint: str
    kind: str  # the model's class
    tensors: Mapping[str, torch.Tensor]
    unused: Sequence[str]  # the checkpoint's own, which the model has no place for
    are_among_others: bool  # as one expert is, which an example need not reach

    @classmethod
    def of(
        cls, checkpoint: str, model: torch.nn.Module, missing: Collection[str], unused: Collection[str]
    ) -> MissingWeights:
        """An encoder's pooler is optional, so one without weights is left out, and `pooler_output` with it."""
        has_optional_pooler = "add_pooling_layer" in inspect.signature(type(model)).parameters
        if has_optional_pooler and any(name.startswith("pooler.") for name in missing):
            model.register_module("pooler", None)
        own = model.state_dict(keep_vars=True) if missing else {}
        tensors = {name: own[name] for name in sorted(missing) if name in own and own[name].is_floating_point()}
        kinds = {_NUMBER.sub("", name) for name in own if name not in tensors}
        are_among_others = any(_NUMBER.sub("", name) in kinds for name in tensors)
        return cls(checkpoint, type(model).__name__, tensors, sorted(unused), are_among_others)

    @torch.no_grad()
    def check_unused_by(self, parts: Sequence[Part]) -> None:
        """Some serve only training, such as a mask's embedding. They become NaN, so no input gets a random result."""
        if not self.tensors:
            return
        if self.are_among_others:
            self.refuse()
        before = _results(parts)
        for tensor in self.tensors.values():
            tensor.fill_(torch.nan)
        try:
            after = _results(parts)
        except (RuntimeError, ValueError, IndexError):
            self.refuse()
        if len(before) != len(after) or not all(map(_same, before, after)):
            self.refuse()

    def refuse(self) -> NoReturn:
        instead = f"; it holds {listed(self.unused, 3)} instead" if self.unused else ""
        raise InvalidInputError(
            f"{self.checkpoint} has no weights for {listed(self.tensors, 6)} of {self.kind}, "
            f"so the results would be random{instead}. Name a checkpoint that was trained for this task, "
            "or choose another with --task"
        )


def _results(parts: Sequence[Part]) -> list[torch.Tensor]:
    return [result for part in parts for result in part.results()]


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.shape == second.shape and bool(((first == second) | (first.isnan() & second.isnan())).all())
