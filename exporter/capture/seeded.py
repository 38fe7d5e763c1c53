"""Draws from a generator that the call itself has seeded. They are the same in every call, so they are constants."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any

import torch

from exporter.capture.signals import Refusal
from exporter.capture.symbolic import SYMBOLIC
from exporter.capture.tracer import Tracer
from exporter.capture.values import may_draw
from exporter.isolation.running_code import Watcher
from exporter.program.statements import Block
from exporter.torch_internals import untraced, written_by
from onnx_ops.core.arguments import leaves, map_leaves
from onnx_ops.torch_internals import OpOverload

aten = torch.ops.aten
_MASKING = (aten.dropout, aten.feature_dropout, aten.dropout_, aten.feature_dropout_)


class Seeded(Watcher):
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._blocks: dict[torch.Generator, Block | None] = {}  # where each was seeded; None if at random

    def called(self, owner: object, method: str, caller: FrameType) -> None:
        if method in ("manual_seed", "seed", "set_state") and isinstance(owner, torch.Generator):
            is_fixed = method == "manual_seed" or (method == "set_state" and owner is not torch.default_generator)
            self._blocks[owner] = self._tracer.block if is_fixed else None

    def draw(self, target: OpOverload, args: Sequence[Any], kwargs: Mapping[str, object]) -> object:
        """NotImplemented for a call that the file has to make."""
        tracer = self._tracer
        given = next((leaf for leaf in leaves([args, kwargs]) if isinstance(leaf, torch.Generator)), None)
        generator = given or torch.default_generator
        is_own = given is not None and given is not torch.default_generator and given not in tracer.python
        block = self._blocks.get(generator, tracer.block if is_own else None)
        if block not in tracer.open_blocks or not may_draw(target, args, kwargs):
            return NotImplemented
        if generator is torch.default_generator and block is not tracer.block:
            tracer.give_up_block("it draws from a generator that was seeded before it")
        name, written = target.overloadpacket.__name__, written_by(target, args, kwargs)
        reads_first = not (written or name.endswith("_like") or target.overloadpacket in _MASKING)
        values = map_leaves(self._known, [args[not reads_first :], kwargs])
        like = [] if reads_first else [list(map(int, sizes)) for sizes in (args[0].shape, args[0].stride())]
        with untraced():
            first = [torch.empty_strided(*like, dtype=args[0].dtype, device=args[0].device).fill_(1)] if like else []
            drawn = target(*first, *values[0], **values[1])
        if target.overloadpacket in _MASKING:
            return tracer.call(aten.mul_.Tensor if written else aten.mul.Tensor, [args[0], drawn], {})
        return (
            tracer.call(aten.copy_.default, [args[0], drawn], {})
            if written
            else tracer.call(aten.clone.default, [drawn], {})
        )

    def _known(self, leaf: Any) -> object:
        tracer = self._tracer
        if isinstance(leaf, SYMBOLIC):
            return leaf.node.pytype(leaf)
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if (value := tracer.known.of(tracer.variable(leaf), tracer.open_blocks)) is None:
            raise Refusal(
                "a draw from a seeded generator depends on the inputs, and ONNX has no such generator.",
                "Draw the noise on its own, as with torch.rand, and then combine it with the inputs.",
            )
        return value
