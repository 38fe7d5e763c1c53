"""Innocent causes of a difference: uninitialised memory, eager's own rounding, and results that rounding can tip."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Literal

import torch

from exporter.validation.eager.arithmetic import Perturbed, in_float64
from exporter.validation.eager.running import Key, Outcome
from exporter.validation.tolerance.comparison import Comparison, Tolerance

Experiment = Literal["refilled", "float64", "repeated"] | int  # a number is the seed of a perturbed run
Values = Mapping[Key, torch.Tensor]

_MOST_PERTURBED_RUNS = 32
_PATIENCE = 3  # perturbed runs in a row that explain nothing
_PATIENCE_IF_CHEAP = 16
_LEAST_PROGRESS = 0.95  # a fault also loses a few of its elements to luck in every run
_CHEAP = 1 << 22  # elements that a run reads


def rerun(run: Callable[..., Outcome], tolerance: Tolerance, experiment: Experiment, is_large: bool = False) -> Values:
    try:
        if experiment == "refilled":
            return run(filler=1).values
        if experiment == "float64":
            return run(in_float64).values
        if experiment == "repeated":
            return run().values
        return run(Perturbed(experiment, tolerance.float64_is_narrowed, is_large), seed=experiment).values
    except Exception:  # a model that cannot run this way gives no evidence
        return {}


def explain(comparisons: Mapping[Key, Comparison], evidence: Callable[[Experiment], Values], first: Outcome) -> None:
    """Experiment, cheapest first, while differences remain and the first of them still shrinks."""

    def unexplained() -> tuple[Key, int] | None:
        return next(
            ((key, comparison.wrong_elements) for key, comparison in comparisons.items() if comparison.may_be_rounding),
            None,
        )

    def admit(weigh: Callable[[Comparison, torch.Tensor], None], experiment: Experiment) -> None:
        for key, values in evidence(experiment).items():
            if key in comparisons and comparisons[key].wrong_elements:
                weigh(comparisons[key], values)

    if first.saw_uninitialised and any(comparison.wrong_elements for comparison in comparisons.values()):
        admit(Comparison.admit_uninitialised, "refilled")
    if not unexplained() or not is_repeatable(first, evidence("repeated")):
        return
    # ONNX Runtime's CPU provider computes a run of half-precision ops in float32, and rounds once at its end.
    admit(
        lambda comparison, exact: comparison.admit_float64(exact, skips_rounding=first.work.in_half_precision),
        "float64",
    )
    idle, patience = 0, _PATIENCE_IF_CHEAP if first.work.read <= _CHEAP else _PATIENCE
    for seed in range(1, _MOST_PERTURBED_RUNS + 1):
        before = unexplained()
        if not before or idle == patience:
            return
        admit(Comparison.admit_perturbed, seed)
        after = unexplained()
        idle = idle + 1 if after and after[0] == before[0] and after[1] > _LEAST_PROGRESS * before[1] else 0


def is_repeatable(first: Outcome, again: Values) -> bool:
    """If eager moves by itself, as with a counter or the clock, no experiment tells anything about rounding."""
    for key in first.values.keys() & again.keys():
        comparison = Comparison(again[key], first.values[key], Tolerance())
        # Threads may add in any order, which moves a few elements by a little.
        if comparison.far_elements()[0] or 2 * comparison.wrong_elements > again[key].numel():
            return False
    return True
