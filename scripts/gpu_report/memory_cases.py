"""Copies, layouts and writes through views, with the tensors on the device."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator

import torch

import exporter
from scripts.gpu_report.case import Case, Figures, moved, validated
from tests.exporter.lowering.test_aliasing import WRITES
from tests.random_programs import Program
from tests.support import assert_same, ramp

aten, prims = torch.ops.aten, torch.ops.prims
Function = Callable[[torch.Tensor], object]

COPIES: dict[str, Function] = {
    "clone": torch.clone,
    "clone to channels_last": lambda x: x.clone(memory_format=torch.channels_last),
    "contiguous": lambda x: x.contiguous(),
    "contiguous to channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "device_put to its own device": lambda x: prims.device_put(x, x.device),
    "device_put to the host": lambda x: prims.device_put(x, torch.device("cpu")),
    "to the host and back": lambda x: x.cpu().to(x.device),
    "view_copy": lambda x: aten.view_copy(x, [-1, 5]),
}
LAYOUTS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "dense": lambda x: x,
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.transpose(0, 2),
    "unaligned": lambda x: x[1:],
    "with gaps": lambda x: x[:, ::2],
}
RANDOM_PROGRAMS = 40


def cases() -> Iterator[Case]:
    for copy, layout in itertools.product(COPIES, LAYOUTS):
        yield Case("memory", f"{copy}, {layout}", functools.partial(_copy, copy, layout))
    for name in WRITES:
        yield Case("memory", f"a write {name}", functools.partial(_write, name))
    for seed in range(RANDOM_PROGRAMS):
        yield Case("memory", f"random program {seed}", functools.partial(_random_program, seed))


def _copy(copy: str, layout: str, provider: str) -> Figures:
    def program(x: torch.Tensor) -> object:
        result = COPIES[copy](x)
        x.add_(1)  # which reaches the result only if that is an alias
        return result

    return _compared(program, lambda: LAYOUTS[layout](ramp(3, 3, 3, 5).to(provider)), provider)


def _write(name: str, provider: str) -> Figures:
    def program(x: torch.Tensor) -> object:
        y = x.clone()
        view = y.t()[1:]
        with y.device:  # some make tensors of their own
            WRITES[name](y)
        return y, view

    return _compared(program, lambda: ramp(3, 4).to(provider), provider)


def _random_program(seed: int, provider: str) -> Figures:
    program = Program(seed)

    def on_device(x: torch.Tensor) -> object:
        with x.device:
            return program(x)

    return _compared(on_device, lambda: program.example().to(provider), provider)


def _compared(program: Function, example: Callable[[], torch.Tensor], provider: str) -> Figures:
    """By validation, and again without it."""
    exported = exporter.export(program, (example(),), target=provider)
    ours, theirs = example(), example()
    actual, expected = (exported(ours), ours), (program(theirs), theirs)
    assert_same(moved(actual, "cpu"), moved(expected, "cpu"))
    return validated(exported, provider)
