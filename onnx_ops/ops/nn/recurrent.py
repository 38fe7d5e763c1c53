"""Recurrent layers: ONNX's own, or a loop over a cell for projections and float64."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnx_ops.core import (
    DOUBLE,
    INT32,
    INT64,
    Value,
    arange,
    constant,
    largest,
    loop,
    lowers,
    narrow,
    op,
    permute,
    reshape,
    unsqueeze,
)
from onnx_ops.ops.linalg.matmul import linear
from onnx_ops.ops.nn.padding import pad_last

State = Sequence[Value]  # the hidden state, and for an LSTM then the cell state


class LayerWeights(NamedTuple):
    """Those of one layer in one direction."""

    input: Value
    hidden: Value
    input_bias: Value | None = None
    hidden_bias: Value | None = None
    projection: Value | None = None


class RecurrentCell(NamedTuple):
    update: Callable[[Value, Value, State], State]  # from the input's and the hidden state's share of the gates
    op_type: str
    gate_order: Sequence[int]  # where PyTorch keeps each of ONNX's gates
    activation: str | None = None

    def step(self, from_input: Value, state: State, weights: LayerWeights) -> State:
        hidden, *rest = self.update(from_input, linear(state[0], weights.hidden, weights.hidden_bias), state)
        return [hidden if weights.projection is None else linear(hidden, weights.projection, None), *rest]


def _update_lstm(from_input: Value, from_hidden: Value, state: State) -> State:
    admit, retain, candidate, emit = op.Split(from_input + from_hidden, num_outputs=4, axis=-1)
    memory = op.Sigmoid(retain) * state[1] + op.Sigmoid(admit) * op.Tanh(candidate)
    return [op.Sigmoid(emit) * op.Tanh(memory), memory]


def _update_gru(from_input: Value, from_hidden: Value, state: State) -> State:
    given, recalled = (op.Split(gates, num_outputs=3, axis=-1) for gates in (from_input, from_hidden))
    candidate = op.Tanh(given[2] + op.Sigmoid(given[0] + recalled[0]) * recalled[2])
    return [(state[0] - candidate) * op.Sigmoid(given[1] + recalled[1]) + candidate]


_CELLS = {
    "lstm": RecurrentCell(_update_lstm, "LSTM", [0, 3, 1, 2]),
    "gru": RecurrentCell(_update_gru, "GRU", [1, 0, 2]),
    "rnn_tanh": RecurrentCell(lambda given, recalled, _: [op.Tanh(given + recalled)], "RNN", [0], "Tanh"),
    "rnn_relu": RecurrentCell(lambda given, recalled, _: [op.Relu(given + recalled)], "RNN", [0], "Relu"),
}


def run_layers(
    cell: RecurrentCell,
    sequence: Value,
    hx: Value | State,
    params: Sequence[Value],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    lengths: Value | None = None,
) -> list[Value]:
    """The outputs for sequences of [time, batch, features], and then the state at the end of each."""
    directions, finals = 1 + bidirectional, []
    each = len(params) // (num_layers * directions)
    groups = [params[start : start + each] for start in range(0, len(params), each)]
    weights = [LayerWeights(*(group if has_biases else [*group[:2], None, None, *group[2:]])) for group in groups]
    has_kernel = sequence.dtype != DOUBLE and weights[0].projection is None
    # On an empty batch ONNX Runtime's kernels end the process, so such a batch gets one blank sequence.
    batch = sequence.size(1)
    blank = largest(1 - batch, 0) if has_kernel and lengths is None else 0
    sequence, *initial = (pad_last(part, [0, 0], [blank, 0]) for part in (sequence, *_as_state(hx)))
    for first in range(0, len(weights), directions):
        if first and train and dropout:
            sequence = op.Dropout(sequence, dropout, True)[0]
        state = [narrow(part, 0, first, first + directions) for part in initial]
        run = _native_layer if has_kernel else _looped_layer
        sequence, *final = run(cell, sequence, state, weights[first : first + directions], lengths)
        finals.append(final)
    results = [sequence, *(_join(parts, 0) for parts in zip(*finals, strict=True))]
    return results if blank == 0 else [narrow(result, 1, 0, batch) for result in results]


def _native_layer(
    cell: RecurrentCell, sequence: Value, state: State, weights: Sequence[LayerWeights], lengths: Value | None
) -> list[Value]:
    width = weights[0].hidden.static_size(1)
    rows = constant(np.concatenate([np.arange(width) + gate * width for gate in cell.gate_order]), INT64)
    matrix, recurrence, *biases = (
        op.Gather(_stack(parts), rows, axis=1) for parts in zip(*weights, strict=True) if parts[0] is not None
    )
    attributes: dict[str, object] = {"direction": "bidirectional" if len(weights) > 1 else "forward"}
    if cell.op_type == "GRU":
        attributes["linear_before_reset"] = 1
    if cell.activation:
        attributes["activations"] = [cell.activation] * len(weights)
    bias = _join(biases, 1) if biases else None
    operands = sequence, matrix, recurrence, bias, lengths and lengths.to(INT32), *state
    outputs, *final = getattr(op, cell.op_type)(*operands, hidden_size=width, **attributes)
    if len(weights) == 1:
        return [op.Squeeze(outputs, [1]), *final]
    return [reshape(permute(outputs, [0, 2, 1, 3]), [*sequence.sizes()[:2], 2 * width]), *final]


def _looped_layer(
    cell: RecurrentCell, sequence: Value, state: State, weights: Sequence[LayerWeights], lengths: Value | None
) -> list[Value]:
    time = sequence.size(0)

    def one_way(direction: int) -> list[Value]:
        def in_order(steps: Value) -> Value:
            return op.Gather(steps, time - 1 - arange(time), axis=0) if direction else steps

        def step(now: Value, *current: Value) -> State:
            following = cell.step(op.Gather(from_input, now, axis=0), current, weights[direction])
            if lengths is not None:
                running = unsqueeze(lengths > (time - 1 - now if direction else now), [1])
                following = [op.Where(running, *choices) for choices in zip(following, current, strict=True)]
            return [*following, following[0]]

        from_input = in_order(linear(sequence, weights[direction].input, weights[direction].input_bias))
        *final, outputs = loop(time, [op.Gather(part, direction, axis=0) for part in state], step)
        return [in_order(outputs), *final]

    outputs, *finals = zip(*map(one_way, range(len(weights))), strict=True)
    return [_join(outputs, 2), *map(_stack, finals)]


def _as_state(hx: Value | State) -> State:
    return [hx] if isinstance(hx, Value) else hx


def _join(parts: Sequence[Value], axis: int) -> Value:
    return op.Concat(*parts, axis=axis) if len(parts) > 1 else parts[0]


def _stack(parts: Sequence[Value]) -> Value:
    return _join([unsqueeze(part, [0]) for part in parts], 0)


def _register(name: str, cell: RecurrentCell) -> None:
    @lowers(f"aten.{name}.input")
    def layers(input: Value, *arguments: Any) -> list[Value]:
        *network, batch_first = arguments
        order = [1, 0, 2] if batch_first else [0, 1, 2]
        outputs, *final = run_layers(cell, permute(input, order), *network)
        return [permute(outputs, order), *final]

    @lowers(f"aten.{name}.data")
    def packed_layers(data: Value, batch_sizes: Value, hx: Value | State, *network: Any) -> list[Value]:
        sequences, counts = arange(_as_state(hx)[0].size(1)), unsqueeze(batch_sizes, [1])
        running = sequences < counts
        rows = op.Where(running, op.CumSum(counts, constant(0, INT64), exclusive=1) + sequences, 0)
        lengths = op.ReduceSum(running.to(INT64), [0], keepdims=0)
        outputs, *final = run_layers(cell, op.Gather(data, rows), hx, *[*network, lengths])
        return [op.GatherND(outputs, permute(op.NonZero(running), [1, 0])), *final]

    @lowers(f"aten.{name}_cell", widen=True)
    def one_step(input: Value, hx: Value | State, *parameters: Value) -> Value | State:
        weights = LayerWeights(*parameters)
        state = cell.step(linear(input, weights.input, weights.input_bias), _as_state(hx), weights)
        return state[0] if isinstance(hx, Value) else state


for _name, _cell in _CELLS.items():
    _register(_name, _cell)
