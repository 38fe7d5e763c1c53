"""Compare the file with eager PyTorch on one set of inputs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from exporter.errors import ProviderError
from exporter.interface import UPDATED
from exporter.runtime.runner import Runner
from exporter.validation.arithmetic import Disturbed, in_float64
from exporter.validation.comparison import Comparison, Tolerance
from exporter.validation.eager import Eager, Key, Outcome
from exporter.validation.inputs import Inputs, plain
from exporter.validation.report import Check

_MOST_DISTURBED_RUNS = 32
_PATIENCE = 4  # disturbed runs in a row that explain nothing; four times as many for a small model
_SMALL = 1 << 16  # elements in the largest result


def run_trial(eager: Eager, runner: Runner, inputs: Inputs, expected: Outcome, tolerance: Tolerance) -> list[Check]:
    try:
        actual = run_file(runner, inputs, expected.calls)
    except ProviderError as error:
        return [Check("the run", problem=str(error))]
    comparisons = {
        key: Comparison(
            actual[key],
            _like(value, actual[key]) if key in expected.numbers else value,
            tolerance,
            key in expected.random,
        )
        for key, value in expected.values.items()
        if key in actual
    }
    explain(comparisons, functools.partial(eager.run, inputs), expected, tolerance)
    is_ours = runner.interface.results is not None
    return [
        comparisons[call, name].check(name, call) if (call, name) in comparisons else _absent(name, call, is_ours)
        for call, name in expected.values
    ]


def run_file(runner: Runner, inputs: Inputs, calls: int) -> dict[Key, torch.Tensor]:
    results: dict[Key, torch.Tensor] = {}
    feeds = inputs.feeds()
    for call in range(1, calls + 1):
        outputs = runner.run(feeds, warn=False)  # a trial breaks the capture's assumptions on purpose
        feeds |= {port.name: outputs[port.name + UPDATED] for port in runner.interface.state}
        results |= {(call, name): plain(tensor) for name, tensor in outputs.items()}
    return results


def explain(
    comparisons: Mapping[Key, Comparison], rerun: Callable[..., Outcome], first: Outcome, tolerance: Tolerance
) -> None:
    """Look for innocent causes of the differences, cheapest first, while some remain. A match costs no run."""

    def unexplained() -> tuple[Key, int] | None:
        return next(((key, one.wrong_elements) for key, one in comparisons.items() if one.may_be_rounding), None)

    def admit(evidence: Callable[[Comparison, torch.Tensor], None], *args: Any, **kwargs: Any) -> None:
        values = {}
        with contextlib.suppress(Exception):  # a model that cannot run this way gives no evidence
            values = rerun(*args, **kwargs).values
        for key, comparison in comparisons.items():
            if comparison.wrong_elements and key in values:
                evidence(comparison, values[key])

    if first.saw_uninitialised:
        admit(Comparison.admit_uninitialised, filler=1)
    if unexplained():
        admit(Comparison.admit_float64, in_float64)
    idle, patience = 0, _PATIENCE * (4 if first.largest_result <= _SMALL else 1)
    for seed in range(1, _MOST_DISTURBED_RUNS + 1):
        before = unexplained()
        if not before or idle == patience:
            return
        admit(Comparison.admit_disturbed, Disturbed(seed, tolerance.float64_is_narrowed), seed=seed)
        idle = 0 if unexplained() != before else idle + 1


def _like(number: torch.Tensor, actual: torch.Tensor) -> torch.Tensor:
    return number.to(actual.dtype) if torch.can_cast(number.dtype, actual.dtype) else number


def _absent(name: str, call: int, is_ours: bool) -> Check:
    if not name.endswith(UPDATED):
        return Check(name, call, problem="the model returns it, but the file has no such output")
    if is_ours:
        return Check(name, call, problem="the model updates this input in place, but the file has no such output")
    return Check(name, call, basis="absent")
