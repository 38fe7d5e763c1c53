"""Compare the file with eager PyTorch on one set of inputs."""

from __future__ import annotations

import dataclasses
import functools

import torch

from exporter.errors import InvalidInputError, ProviderError
from exporter.interface.metadata import UPDATED
from exporter.isolation import interrupts
from exporter.runtime.devices import OutOfGpuMemoryError
from exporter.runtime.runner import Runner
from exporter.validation.eager.running import Eager, Key, Outcome
from exporter.validation.inputs.answers import item_by_item
from exporter.validation.inputs.call import Inputs
from exporter.validation.report import THE_RUN, Check
from exporter.validation.tolerance.comparison import Comparison, Tolerance
from exporter.validation.tolerance.error_analysis import Experiment, Values, explain, is_repeatable, rerun

_MOST_BYTES_KEPT = 1 << 26


class Reference:
    """What eager computes on one set of inputs."""

    def __init__(self, eager: Eager, inputs: Inputs, outcome: Outcome, tolerance: Tolerance) -> None:
        self.inputs, self.outcome, self.tolerance = inputs, outcome, tolerance
        self._eager = eager
        self._kept: dict[Experiment, Values] = {}  # blame holds several graphs against one reference

    def check(self, runner: Runner) -> list[Check]:
        checks = self._check(runner)
        if self.outcome.random and any(check.problem for check in checks):
            return self._check(runner)  # a rare draw does not come twice
        return checks

    def is_repeatable(self) -> bool:
        return is_repeatable(self.outcome, self._evidence("repeated"))

    def _check(self, runner: Runner) -> list[Check]:
        interrupts.checkpoint()
        try:
            actual = self._results_of(runner)
        except OutOfGpuMemoryError:
            raise
        except (ProviderError, InvalidInputError) as error:
            return [Check(THE_RUN, problem=str(error))]
        comparisons = {key: self._compare(key, actual[key]) for key in self.outcome.values if key in actual}
        explain(comparisons, self._evidence, self.outcome)
        is_ours = runner.interface.results is not None
        checks = [
            comparisons[call, name].check(name, call) if (call, name) in comparisons else _absent(name, call, is_ours)
            for call, name in self.outcome.values
        ]
        if all(check.basis == "absent" for check in checks):
            returned = f"a {self.outcome.objects[0]}" if self.outcome.objects else "no tensor, array or number"
            return [Check("the result", problem=f"there is nothing to compare, as the model returns {returned}")]
        unmatched = (port.name for port in runner.interface.outputs if (1, port.name) not in comparisons)
        return checks + [Check(name, basis="unmatched") for name in unmatched]

    def _evidence(self, experiment: Experiment) -> Values:
        if experiment in self._kept:
            return self._kept[experiment]
        self._eager.calls_twice |= self.outcome.calls > 1  # what asked for the second call may have happened once
        updated = (name + UPDATED for name in self.inputs.places)
        is_only_read = not self.outcome.work.wrote_given and not any(
            (1, name) in self.outcome.values for name in updated
        )
        inputs = dataclasses.replace(self.inputs, is_only_read=is_only_read)
        values = rerun(
            functools.partial(self._eager.run, inputs), self.tolerance, experiment, bool(self._eager.sampled)
        )
        if (
            sum(tensor.nbytes for kept in (values, *self._kept.values()) for tensor in kept.values())
            <= _MOST_BYTES_KEPT
        ):
            self._kept[experiment] = values
        return values

    def _results_of(self, runner: Runner) -> dict[Key, torch.Tensor]:
        results: dict[Key, torch.Tensor] = {}
        feeds = self.inputs.feeds()
        for call in range(1, self.outcome.calls + 1):
            outputs = item_by_item(runner.run(feeds, warn=False))  # a trial breaks the assumptions on purpose
            feeds |= {port.name: outputs[port.name + UPDATED] for port in runner.interface.state}
            results |= {(call, name): self._eager.compared_part(name, tensor).cpu() for name, tensor in outputs.items()}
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
