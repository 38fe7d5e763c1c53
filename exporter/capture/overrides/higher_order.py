"""`torch.cond` and the loops of `torch._higher_order_ops`, as the Python that they stand for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from exporter.capture.control_flow.branches import choose
from exporter.capture.control_flow.loops import for_loop, while_loop
from exporter.capture.control_flow.sequences import DynamicSequence, TensorList
from exporter.capture.overrides.attention import flex_attention
from exporter.torch_internals import pytree

Function = Callable[..., Any]


def _cond(pred: Any, true_fn: Function, false_fn: Function, operands: Sequence[Any], **_: Any) -> Any:
    return choose(None, pred, lambda: true_fn(*operands), lambda: false_fn(*operands))


def _while_loop(test: Function, body: Function, carried: Sequence[Any], more: Sequence[Any], **_: Any) -> Any:
    state = tuple(carried)

    def step() -> None:
        nonlocal state
        state = tuple(pytree.tree_leaves(body(*state, *more)))

    while_loop(None, lambda: test(*state, *more), step)
    return state


def _steps(step: Function, sequences: Sequence[torch.Tensor]) -> Any:
    """What `step` returns for each row of the sequences, stacked."""
    columns: dict[int, TensorList] = {}
    structure: list[Any] = []

    def run(rows: Sequence[torch.Tensor]) -> None:
        results, spec = pytree.tree_flatten(step(rows))
        structure[:] = [spec]
        for place, result in enumerate(results):
            columns.setdefault(place, TensorList()).append(result)

    for_loop(None, DynamicSequence(sequences[0].shape[0], lambda at: [whole[at] for whole in sequences]), run)
    return pytree.tree_unflatten([column.joined(0, stack=True) for column in columns.values()], structure[0])


def _scan(combine: Function, initial: Sequence[Any], sequences: Sequence[Any], more: Sequence[Any], **_: Any) -> Any:
    state, splits = list(initial), list[Any]()

    def step(rows: Sequence[torch.Tensor]) -> Any:
        nonlocal state
        returned = combine(*state, *rows, *more)
        flat, spec = pytree.tree_flatten(returned)
        state, splits[:] = flat[: len(state)], [spec]
        return flat[len(state) :]

    stacked = _steps(step, sequences)
    return pytree.tree_unflatten([*state, *stacked], splits[0])


HIGHER_ORDER: dict[Any, Function] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "flex_attention": flex_attention,
    "map_impl": lambda body, sequences, more, **_: _steps(lambda rows: body(*rows, *more), sequences),
}
