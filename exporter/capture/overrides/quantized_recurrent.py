"""Dynamically quantized LSTM and GRU layers. Each step quantizes its own state, so they are loops."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from exporter.capture.control_flow.loops import for_loop
from exporter.capture.control_flow.sequences import TensorList
from exporter.capture.overrides.quantized import dynamic_linear, half_linear
from exporter.capture.overrides.signatures import Overrides
from exporter.capture.training.recurrent import CELLS, Cell
from exporter.torch_internals import untraced

State = Sequence[Tensor]


def _projections(parameters: Any) -> list[Callable[[Tensor], Tensor]]:
    with untraced():
        kind, _, _, flags, weights = parameters.__getstate__()[0]
    linear = half_linear if kind == "quantized_fp16" else functools.partial(dynamic_linear, reduce_range=any(flags))
    return [functools.partial(linear, packed=packed) for packed in weights]


def _run(cell: Cell, steps: Tensor, state: State, parameters: torch.ScriptObject) -> tuple[Tensor, State]:
    (of_input, of_state), outputs = _projections(parameters), TensorList()

    def step(projected: Tensor) -> None:
        nonlocal state
        state = cell(projected, of_state(state[0]), *state)
        outputs.append(state[0])

    for_loop(None, of_input(steps), step)
    return outputs.joined(0, stack=True), state


def _layers(
    cell: Cell,
    _: object,
    input: Tensor,
    hx: Tensor | State,
    parameters: Sequence[torch.ScriptObject],
    *options: int,
    **__: object,
) -> State:
    if isinstance(parameters, Tensor) or type(parameters[0]) is not torch.ScriptObject:
        raise RuntimeError("a quantized recurrent layer cannot be exported with a packed sequence")
    _, count, _, _, is_bidirectional, batch_first = options[:6]
    initial = [hx] if isinstance(hx, Tensor) else hx
    steps, finals = input.transpose(0, 1) if batch_first else input, list[State]()
    for _ in range(count):
        outputs = []
        for is_reversed in (False, True)[: 1 + is_bidirectional]:
            state: State = tuple(part[len(finals)] for part in initial)
            output, state = _run(cell, steps.flip(0) if is_reversed else steps, state, parameters[len(finals)])
            outputs.append(output.flip(0) if is_reversed else output)
            finals.append(state)
        steps = torch.cat(outputs, -1)
    return steps.transpose(0, 1) if batch_first else steps, *map(torch.stack, zip(*finals, strict=True))


QUANTIZED_RECURRENT: Overrides = {
    target: functools.partial(_layers, CELLS[name])
    for name, packet in (("lstm", torch.ops.aten.quantized_lstm), ("gru", torch.ops.aten.quantized_gru))
    for target in (packet, packet.input)
}
