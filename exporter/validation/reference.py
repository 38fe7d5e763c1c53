"""Compare the file with eager PyTorch on one set of inputs."""

from __future__ import annotations

import functools

import torch

from exporter.errors import ProviderError
from exporter.interface import UPDATED
from exporter.runtime.runner import Runner
from exporter.validation.comparison import Comparison, Tolerance
from exporter.validation.eager import Eager, Key, Outcome
from exporter.validation.error_analysis import explain, rerun
from exporter.validation.inputs import Inputs
from exporter.validation.report import Check


class Reference:
    """What eager computes on one set of inputs."""

    def __init__(self, eager: Eager, inputs: Inputs, outcome: Outcome, tolerance: Tolerance) -> None:
        self.inputs, self.outcome, self.tolerance = inputs, outcome, tolerance
        # Blame holds several graphs against one reference, and they share its evidence.
        self._evidence = functools.cache(functools.partial(rerun, functools.partial(eager.run, inputs), tolerance))

    def check(self, runner: Runner) -> list[Check]:
        try:
            actual = self._results_of(runner)
        except ProviderError as error:
            return [Check("the run", problem=str(error))]
        comparisons = {key: self._compare(key, actual[key]) for key in self.outcome.values if key in actual}
        explain(comparisons, self._evidence, self.outcome)
        is_ours = runner.interface.results is not None
        return [
            comparisons[call, name].check(name, call) if (call, name) in comparisons else _absent(name, call, is_ours)
            for call, name in self.outcome.values
        ]

    def _results_of(self, runner: Runner) -> dict[Key, torch.Tensor]:
        results: dict[Key, torch.Tensor] = {}
        feeds = self.inputs.feeds()
        for call in range(1, self.outcome.calls + 1):
            outputs = runner.run(feeds, warn=False)  # a trial breaks the capture's assumptions on purpose
            feeds |= {port.name: outputs[port.name + UPDATED] for port in runner.interface.state}
            results |= {(call, name): tensor.cpu() for name, tensor in outputs.items()}
        return results

    def _compare(self, key: Key, actual: torch.Tensor) -> Comparison:
        expected = self.outcome.values[key]
        if key in self.outcome.numbers and torch.can_cast(expected.dtype, actual.dtype):
            expected = expected.to(actual.dtype)
        return Comparison(actual, expected, self.tolerance, key in self.outcome.random)


def _absent(name: str, call: int, is_ours: bool) -> Check:
    if not name.endswith(UPDATED):
        return Check(name, call, problem="the model returns it, but the file has no such output")
    if is_ours:
        return Check(name, call, problem="the model updates this input in place, but the file has no such output")
    return Check(name, call, basis="absent")
