"""Follow a mismatch into the branches and the iterations of loops that the failed run went through."""

from __future__ import annotations

import bisect
import dataclasses
import functools
from collections.abc import Collection, Mapping

from exporter.capture.capturing import Captured
from exporter.validation.blame.blocks import loops_of, up_to_iteration, with_taken_sides
from exporter.validation.blame.locating import Divergence, Locator
from exporter.validation.blame.probing import Probe
from exporter.validation.blame.steps import Steps
from exporter.validation.inputs.call import Inputs
from exporter.validation.tolerance.comparison import Tolerance

Finding = tuple[Probe, Divergence | None]  # the graph that has the divergent value, and the divergence


@dataclasses.dataclass(frozen=True)
class Search:
    captured: Captured
    inputs: Inputs
    tolerance: Tolerance
    is_optimized: bool

    def among_fusions(self, probe: Probe) -> Divergence | None:
        """Blocks stay closed, since opening one would change what ONNX Runtime fuses."""
        return self._locator(Steps(self.captured, self.inputs), probe).first_fused_divergence()

    def first_divergence(self, probe: Probe) -> Finding:
        return self._within(probe, {}, ())

    def _within(self, probe: Probe, entered: Mapping[str, int], passed_loops: Collection[str]) -> Finding:
        probe, sides = with_taken_sides(probe)
        entered = {**entered, **sides}
        steps = Steps(self.captured, self.inputs, entered)
        locator = self._locator(steps, probe)
        # A graph that ends within a loop has none of the model's outputs.
        found = locator.first_named_divergence() if passed_loops else locator.first_divergence()
        loops = loops_of(probe)
        for place, loop in enumerate(loops):
            if loop not in passed_loops and (found is None or steps.is_before(loop, found.origin)):
                inner = self._first_wrong_iteration(probe, entered, loops[: place + 1], steps.iterations_of(loop))
                if inner:
                    return inner
        return probe, found

    def _first_wrong_iteration(
        self, probe: Probe, entered: Mapping[str, int], loops: list[str], count: int
    ) -> Finding | None:
        """In the last of the loops. It doubles its way to a wrong iteration, and then halves its way back."""

        @functools.cache
        def at(index: int) -> Finding:
            return self._within(up_to_iteration(probe, loops[-1], index), {**entered, loops[-1]: index}, loops)

        right = -1
        for index in sorted({min(2**power - 1, count - 1) for power in range(count.bit_length() + 1)} - {-1}):
            if at(index)[1]:
                between = range(right + 1, index + 1)
                first = between[bisect.bisect(between[:-1], False, key=lambda iteration: bool(at(iteration)[1]))]
                inner, found = at(first)
                assert found is not None
                return inner, dataclasses.replace(found, problem=f"in iteration {first + 1}: {found.problem}")
            right = index
        return None

    def _locator(self, steps: Steps, probe: Probe) -> Locator:
        return Locator(steps, probe, self.tolerance, is_optimized=self.is_optimized)
