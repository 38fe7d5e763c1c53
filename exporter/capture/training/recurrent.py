"""Recurrent layers under autograd. A fixed length is unrolled; a dynamic one is a loop in each pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from exporter.capture.overrides.higher_order import stacked
from exporter.capture.overrides.signatures import ToTensors
from exporter.capture.training.products import linear

# From the gates' inputs, as the input and the hidden state give them, and the state: the next state, unit by unit.
Cell = Callable[..., list[Tensor]]


def _lstm(from_input: Tensor, from_hidden: Tensor, hidden: Tensor, memory: Tensor) -> list[Tensor]:
    admit, forget, candidate, emit = (from_input + from_hidden).chunk(4, -1)
    memory = forget.sigmoid() * memory + admit.sigmoid() * candidate.tanh()
    return [emit.sigmoid() * memory.tanh(), memory]


def _gru(from_input: Tensor, from_hidden: Tensor, hidden: Tensor) -> list[Tensor]:
    ours, theirs = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
    candidate = (ours[2] + (ours[0] + theirs[0]).sigmoid() * theirs[2]).tanh()
    return [candidate + (ours[1] + theirs[1]).sigmoid() * (hidden - candidate)]


CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda from_input, from_hidden, _: [(from_input + from_hidden).tanh()],
    "rnn_relu": lambda from_input, from_hidden, _: [(from_input + from_hidden).relu()],
}


def one_step(
    cell: Cell,
    _: object,
    input: Tensor,
    hx: Tensor | Sequence[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Tensor | tuple[Tensor, ...]:
    state = [hx] if isinstance(hx, Tensor) else hx
    state = cell(F.linear(input, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), *state)
    return state[0] if isinstance(hx, Tensor) else tuple(state)


def layers(
    cell: Cell, function: ToTensors, input: Tensor, hx: Tensor | Sequence[Tensor], *args: Any
) -> Sequence[Tensor]:
    if not isinstance(args[1], bool):
        raise RuntimeError("a recurrent layer cannot be trained on a PackedSequence; give it the padded batch")
    parameters, has_biases, count, dropout, train, is_bidirectional, batch_first = args
    initial, directions = [hx] if isinstance(hx, Tensor) else hx, 1 + is_bidirectional
    each, finals = len(parameters) // (count * directions), []
    steps = input.transpose(0, 1) if batch_first else input
    for layer in range(count):
        steps, outputs = F.dropout(steps, dropout, train) if layer and dropout else steps, []
        for direction in range(directions):
            place = layer * directions + direction
            w_ih, w_hh, *others = parameters[place * each : (place + 1) * each]
            (b_ih, b_hh), projection = (others[:2], others[2:]) if has_biases else ((None, None), others)
            gates, state = linear(steps, w_ih, b_ih), [part[place] for part in initial]
            states = _run(cell, gates.flip(0) if direction else gates, w_hh, b_hh, projection, state)
            outputs.append(states[0].flip(0) if direction else states[0])
            finals.append([part[-1] for part in states])
        steps = torch.cat(outputs, -1)
    return steps.transpose(0, 1) if batch_first else steps, *map(torch.stack, zip(*finals, strict=True))


def _run(
    cell: Cell, gates: Tensor, weight: Tensor, bias: Tensor | None, projection: Sequence[Tensor], state: list[Tensor]
) -> Sequence[Tensor]:
    """Each part of the state, after each step."""
    if isinstance(gates.shape[0], torch.SymInt) and not projection:
        return _Recurrence.apply(cell, gates, weight, weight.new_zeros(len(weight)) if bias is None else bias, *state)
    states = []
    for row in gates.unbind():
        state = cell(row, F.linear(state[0], weight, bias), *state)
        state[0] = F.linear(state[0], *projection) if projection else state[0]
        states.append(state)
    return [torch.stack(parts) for parts in zip(*states, strict=True)]


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, cell: Cell, gates: Tensor, weight: Tensor, bias: Tensor, *initial: Tensor
    ) -> tuple[Tensor, ...]:
        state = list(initial)

        def step(rows: Sequence[Tensor]) -> list[Tensor]:
            nonlocal state
            state = cell(rows[0], F.linear(state[0], weight, bias), *state)
            return state

        states = stacked(step, [gates])
        before = [
            torch.cat([first[None], after]).narrow(0, 0, gates.shape[0])
            for first, after in zip(initial, states, strict=True)
        ]
        ctx.cell = cell
        ctx.save_for_backward(gates, weight, bias, *before)
        return tuple(states)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *for_states: Tensor) -> tuple[Tensor | None, ...]:
        gates, weight, bias, *before = ctx.saved_tensors
        slopes = _slopes(ctx.cell, gates, linear(before[0], weight, bias), *before)
        carried, parts = [torch.zeros_like(part[0]) for part in for_states], len(for_states)

        def step(rows: Sequence[Tensor]) -> list[Tensor]:
            nonlocal carried
            totals = [(later + now).unsqueeze(1) for later, now in zip(carried, rows, strict=False)]
            for_input, for_hidden, *for_state = (
                sum(total * slope for total, slope in zip(totals, rows[at : at + parts], strict=True)).flatten(1)  # type: ignore[union-attr]
                for at in range(parts, len(rows), parts)
            )
            carried = [for_state[0] + for_hidden @ weight, *for_state[1:]]
            return [for_input, for_hidden]

        backwards = stacked(step, [whole.flip(0) for whole in (*for_states, *slopes)])
        for_input, for_hidden = (whole.flip(0) for whole in backwards)
        for_weight = for_hidden.flatten(0, 1).T @ before[0].flatten(0, 1)
        return None, for_input, for_weight, for_hidden.sum((0, 1)), *carried


def _slopes(cell: Cell, *operands: Tensor) -> list[Tensor]:
    """For each operand, that of each result, as [step, batch, gate, unit]. No unit depends on another."""
    with torch.enable_grad():
        leaves = [operand.detach().requires_grad_() for operand in operands]
        by_result = [
            torch.autograd.grad(result.sum(), leaves, retain_graph=True, materialize_grads=True)
            for result in cell(*leaves)
        ]
    units = operands[-1].shape[-1]
    return [slope.detach().unflatten(-1, (-1, units)) for slopes in zip(*by_result, strict=True) for slope in slopes]
