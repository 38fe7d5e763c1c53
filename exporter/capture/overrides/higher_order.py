"""`torch.cond` and the loops of `torch._higher_order_ops`, as the Python that they stand for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from exporter.capture.control_flow.branches import choose
from exporter.capture.control_flow.loops import for_loop, while_loop
from exporter.capture.control_flow.sequences import DynamicSequence, TensorList
from exporter.capture.overrides.attention import flex_attention
from exporter.capture.overrides.signatures import Function, Overrides
from exporter.torch_internals import pytree


def _cond(pred: object, true_fn: Function, false_fn: Function, operands: Sequence[object], **_: object) -> object:
    return choose(None, pred, lambda: true_fn(*operands), lambda: false_fn(*operands))


def _while_loop(
    test: Function, body: Function, carried: Sequence[object], more: Sequence[object], **_: object
) -> tuple[object, ...]:
    state = tuple(carried)

    def step() -> None:
        nonlocal state
        state = tuple(pytree.tree_leaves(body(*state, *more)))

    while_loop(None, lambda: test(*state, *more), step)
    return state


def stacked(step: Function, sequences: Sequence[Tensor]) -> Any:
    """What `step` returns for each row of the sequences, stacked."""
    columns: dict[int, TensorList] = {}
    structure: list[pytree.TreeSpec] = []

    def run(rows: Sequence[Tensor]) -> None:
        results, spec = pytree.tree_flatten(step(rows))
        structure[:] = [spec]
        for place, result in enumerate(results):
            columns.setdefault(place, TensorList()).append(result)

    for_loop(None, DynamicSequence(sequences[0].shape[0], lambda at: [whole[at] for whole in sequences]), run)
    return pytree.tree_unflatten([column.joined(0, stack=True) for column in columns.values()], structure[0])


def _scan(
    combine: Function, initial: Sequence[object], sequences: Sequence[Tensor], more: Sequence[object], **_: object
) -> object:
    state, splits = list(initial), list[pytree.TreeSpec]()

    def step(rows: Sequence[Tensor]) -> object:
        nonlocal state
        returned = combine(*state, *rows, *more)
        flat, spec = pytree.tree_flatten(returned)
        state, splits[:] = flat[: len(state)], [spec]
        return flat[len(state) :]

    outputs = stacked(step, sequences)
    return pytree.tree_unflatten([*state, *outputs], splits[0])


HIGHER_ORDER: Overrides = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "flex_attention": flex_attention,
    "map_impl": lambda body, sequences, more, **_: stacked(lambda rows: body(*rows, *more), sequences),
}
