"""What quantizing did to a model, and what it cost."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Mapping, Sequence

from exporter.passes.quantize.quantizing import Quantization
from exporter.text import counted
from exporter.validation.loss import Loss

_SHOWN_LOSSES = 4


@dataclasses.dataclass(frozen=True)
class QuantizationReport:
    name: str  # "int4" or "int8"
    widths: Mapping[int, int]  # the number of weights, by their bits
    kept: Mapping[str, str]  # by name, why a weight stays as it is
    calibration: str
    measured_on: str = ""
    losses: Sequence[Loss] = ()

    @classmethod
    def of(cls, done: Quantization, measured_on: str = "", losses: Sequence[Loss] = ()) -> QuantizationReport:
        return cls(done.name, done.widths(), done.kept, done.calibration, measured_on, losses)

    def lines(self) -> list[str]:
        widths = " and ".join(f"{counted(count, 'weight')} in {bits} bits" for bits, count in self.widths.items())
        lines = [f"{self.name}: {widths or 'no weight'}; calibration: {self.calibration}"]
        reasons = collections.Counter(self.kept.values())
        lines += [f"{counted(count, 'weight')} not quantized: {reason}" for reason, count in reasons.items()]
        if not self.losses:
            return [*lines, "the loss was not measured"]
        lines.append(f"against the original model, on {self.measured_on}:")
        lines += [f"  {loss}" for loss in self.losses[:_SHOWN_LOSSES]]
        return lines + [f"  and {len(self.losses) - _SHOWN_LOSSES} more"] * (len(self.losses) > _SHOWN_LOSSES)

    def to_dict(self) -> dict[str, object]:
        widths = {str(bits): count for bits, count in self.widths.items()}
        return dataclasses.asdict(self) | {"widths": widths, "losses": list(map(dataclasses.asdict, self.losses))}
