"""Dynamically quantized LSTM and GRU layers. Each step quantizes its own state, so they are loops."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from exporter.capture.control_flow.loops import for_loop
from exporter.capture.control_flow.sequences import TensorList
from exporter.capture.overrides.quantized import dynamic_linear, half_linear
from exporter.torch_internals import untraced

State = tuple[torch.Tensor, ...]
Cell = Callable[[torch.Tensor, torch.Tensor, State], State]  # takes the projections of the input and of the state


def _lstm_cell(of_input: torch.Tensor, of_state: torch.Tensor, state: State) -> State:
    keep, forget, candidate, show = (of_input + of_state).chunk(4, -1)
    memory = forget.sigmoid() * state[1] + keep.sigmoid() * candidate.tanh()
    return show.sigmoid() * memory.tanh(), memory


def _gru_cell(of_input: torch.Tensor, of_state: torch.Tensor, state: State) -> State:
    given, held = of_input.chunk(3, -1), of_state.chunk(3, -1)
    candidate = (given[2] + (given[0] + held[0]).sigmoid() * held[2]).tanh()
    return ((state[0] - candidate) * (given[1] + held[1]).sigmoid() + candidate,)


def _projections(parameters: Any) -> list[Callable[[torch.Tensor], torch.Tensor]]:
    with untraced():
        kind, _, _, flags, weights = parameters.__getstate__()[0]
    linear = half_linear if kind == "quantized_fp16" else functools.partial(dynamic_linear, reduce_range=any(flags))
    return [functools.partial(linear, packed=packed) for packed in weights]


def _run(cell: Cell, steps: torch.Tensor, state: State, parameters: Any) -> tuple[torch.Tensor, State]:
    (of_input, of_state), outputs = _projections(parameters), TensorList()

    def step(projected: torch.Tensor) -> None:
        nonlocal state
        state = cell(projected, of_state(state[0]), state)
        outputs.append(state[0])

    for_loop(None, of_input(steps), step)
    return outputs.joined(0, stack=True), state


def _layers(
    cell: Cell, _: Any, input: torch.Tensor, hx: Any, parameters: Sequence[Any], *options: Any, **__: Any
) -> State:
    if isinstance(parameters, torch.Tensor) or type(parameters[0]) is not torch.ScriptObject:
        raise RuntimeError("a quantized recurrent layer cannot be exported with a packed sequence")
    _, count, _, _, is_bidirectional, batch_first = options[:6]
    initial = [hx] if isinstance(hx, torch.Tensor) else hx
    steps, finals = input.transpose(0, 1) if batch_first else input, list[State]()
    for _ in range(count):
        outputs = []
        for is_reversed in (False, True)[: 1 + is_bidirectional]:
            state = tuple(part[len(finals)] for part in initial)
            output, state = _run(cell, steps.flip(0) if is_reversed else steps, state, parameters[len(finals)])
            outputs.append(output.flip(0) if is_reversed else output)
            finals.append(state)
        steps = torch.cat(outputs, -1)
    return steps.transpose(0, 1) if batch_first else steps, *map(torch.stack, zip(*finals, strict=True))


QUANTIZED_RECURRENT: dict[Any, Callable[..., Any]] = {
    target: functools.partial(_layers, cell)
    for packet, cell in ((torch.ops.aten.quantized_lstm, _lstm_cell), (torch.ops.aten.quantized_gru, _gru_cell))
    for target in (packet, packet.input)
}
