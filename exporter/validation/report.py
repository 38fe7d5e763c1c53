"""What a validation found."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

from exporter.text import printable

FORMAT_VERSION = 1
THE_RUN = "the run"  # the name of the one check of a trial at which the file raised

Stage = Literal["capture", "lowering", "optimizer", "runtime optimizations", "file"]


@dataclasses.dataclass(frozen=True)
class Check:
    """One output of one call, compared with eager PyTorch."""

    name: str
    call: int = 1
    error: float = 0.0  # the largest absolute difference among finite values
    tolerance: float = 0.0  # what was allowed at that element
    basis: str = "exact"  # where the tolerance came from, or why values were not compared
    problem: str = ""  # empty when the output is right
    unchecked: int = 0  # values that passed without proof; `error` leaves them out
    unchecked_error: float = 0.0  # the largest difference among those

    @property
    def label(self) -> str:
        return self.name if self.call == 1 else f"{self.name} (second call)"


@dataclasses.dataclass(frozen=True)
class Trial:
    """The comparison on one set of inputs."""

    sizes: Mapping[str, int]
    checks: tuple[Check, ...]
    is_example: bool = False
    breaks: tuple[str, ...] = ()  # the capture's assumptions that do not hold at these sizes
    graph_optimizations: bool = True  # ONNX Runtime's own
    name: str = ""  # of inputs that their sizes do not describe: "more_inputs[0]"

    @property
    def failures(self) -> tuple[Check, ...]:
        return tuple(check for check in self.checks if check.problem)

    @property
    def label(self) -> str:
        sizes = ", ".join(f"{axis}={size}" for axis, size in self.sizes.items())
        inputs = "the example" if self.is_example else self.name or sizes or "other values of the example"
        return inputs + ("" if self.graph_optimizations else " with ONNX Runtime's optimizations off")


@dataclasses.dataclass(frozen=True)
class Blame:
    """The first op whose result departs from eager, and the stage that made it so."""

    stage: Stage
    op: str = ""
    module: str = ""
    source: str = ""
    problem: str = ""
    script: str = ""  # the path of a standalone reproduction
    pass_name: str = ""  # in the stage "optimizer"
    avoided_by: str = ""  # the argument that turns that pass off

    def __str__(self) -> str:
        lines = []
        if self.op:
            lines.append(f"first op that departs: {self.op}" + (f" in {self.module}" if self.module else ""))
            lines += [f"  {line}" for line in (self.source and f"at {self.source}", self.problem) if line]
        if self.op.startswith(_TIES_UNSPECIFIED):
            lines.append("  if its input has equal values: PyTorch does not specify whose index it returns")
        culprit = f"the exporter's pass {self.pass_name!r}" if self.pass_name else _CULPRITS[self.stage]
        lines.append(f"brought in by {culprit}" + (f"; {self.avoided_by} avoids it" if self.avoided_by else ""))
        if self.script:
            lines.append(f"to reproduce it: python {self.script}")
        return printable("\n".join(lines))


_TIES_UNSPECIFIED = ("aten.kthvalue", "aten.mode", "aten.median", "aten.nanmedian", "aten.topk")
_CULPRITS = {
    "capture": "the capture",
    "lowering": "the op's lowering",
    "optimizer": "the exporter's passes",
    "runtime optimizations": "ONNX Runtime's graph optimizations; the file is right with them turned off",
    "file": "the file itself, not by ONNX Runtime's graph optimizations",
}


@dataclasses.dataclass(frozen=True)
class ValidationReport:
    status: Literal["passed", "failed", "not run"]
    provider: str = ""  # the one that ran: "cpu" or "cuda"
    trials: tuple[Trial, ...] = ()
    skipped: int = 0  # generated inputs that eager PyTorch itself refused
    notes: tuple[str, ...] = ()  # what was not checked, or checked less strictly
    placement: str = ""  # on CUDA: where the session put the nodes
    blame: Blame | None = None

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    @property
    def largest_error(self) -> float:
        """Among the values that were checked in full; the notes name the others."""
        return max((check.error for trial in self.trials for check in trial.checks), default=0.0)

    def summary(self) -> str:
        """The verdict in one line."""
        return printable(self._verdict())

    def _verdict(self) -> str:
        if self.status == "not run":
            return "not run: " + "; ".join(self.notes)
        if self.status == "failed":
            trial = self.trials[-1]
            first = trial.failures[0]
            return "; ".join(
                [f"failed on {self.provider} at {trial.label}: {first.label}: {first.problem}", *self.notes]
            )
        count = len(self.trials)
        scope = "the example" if count == 1 else f"{count} sets of inputs"
        verdict = f"passed on {self.provider} at {scope}, largest error {self.largest_error:.2g}"
        return "; ".join(filter(None, [verdict, self.placement, *self.notes]))

    def __str__(self) -> str:
        """The verdict, and for a failure all that is known about it."""
        if self.status != "failed":
            return self.summary()
        trial = self.trials[-1]
        lines = [f"the ONNX model and eager PyTorch disagree at {trial.label}, on {self.provider}:"]
        lines += [f"  {check.label}: {check.problem}" for check in trial.failures[:_SHOWN_FAILURES]]
        if len(trial.failures) > _SHOWN_FAILURES:
            lines.append(f"  and {len(trial.failures) - _SHOWN_FAILURES} more")
        lines += self.notes
        lines += [f"the capture assumed {assumption}" for assumption in trial.breaks]
        if trial.breaks:
            lines.append("declare a range that excludes these sizes")
        elif not trial.is_example and (tiny := [axis for axis, size in trial.sizes.items() if size < 2]):
            lines.append(f"if {' or '.join(tiny)} is never below 2, say so with torch.export.Dim(name, min=2)")
        return printable("\n".join([*lines, str(self.blame)] if self.blame else lines))

    def to_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, "largest_error": self.largest_error, **dataclasses.asdict(self)}


_SHOWN_FAILURES = 4
