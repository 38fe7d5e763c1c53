"""Finding the few layers that a lossy file must give back, to meet its budget."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Mapping, Sequence

from exporter.passes.quantize.progress import tracked

Spent = Callable[[frozenset[str]], float]  # the loss over the budget, with these layers restored

_FEWEST_TRIALS, _MOST_TRIALS = 12, 64
_WEIGHTS_TO_LOAD = 2 * 10**9  # over all trials


def layers_to_restore(layers: Mapping[str, int], spent: Spent) -> frozenset[str]:
    """The costliest layers, as few as will do. That is all of them, if no fewer will. `layers` has their sizes."""
    spent, every = functools.cache(spent), frozenset(layers)
    if spent(frozenset()) <= 1:
        return frozenset()
    trials = max(_FEWEST_TRIALS, min(_MOST_TRIALS, _WEIGHTS_TO_LOAD // max(1, sum(layers.values()))))
    ranked = _ranked(list(layers), lambda group: spent(every.difference(group)), trials)

    def suffices(count: int) -> bool:
        return spent(frozenset(ranked[:count])) <= 1

    enough = 1
    while enough < len(ranked) and not suffices(enough):
        enough *= 2
    fewest = bisect.bisect_left(range(len(ranked)), True, enough // 2 + 1, min(enough, len(ranked)), key=suffices)
    return frozenset(ranked[:fewest])


def _ranked(layers: Sequence[str], cost_of: Callable[[Sequence[str]], float], trials: int) -> list[str]:
    """By the loss that each causes alone. Of too many to try each, the costliest runs of layers are halved in turn."""
    costs: dict[tuple[str, ...], float]
    if len(layers) <= trials:
        costs = {(layer,): cost_of([layer]) for layer in tracked(layers, "ranking the layers")}
    else:
        costs = {tuple(layers): 0.0}
        for _ in tracked(range(trials // 2), "ranking the layers"):
            worst = max((group for group in costs if len(group) > 1), key=costs.__getitem__)
            del costs[worst]
            costs |= {half: cost_of(half) for half in (worst[: len(worst) // 2], worst[len(worst) // 2 :])}
    return [layer for group in sorted(costs, key=lambda group: -costs[group] / len(group)) for layer in group]
