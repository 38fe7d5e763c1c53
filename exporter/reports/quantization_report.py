"""What quantizing did to a model, and what it cost."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Mapping

from exporter.passes.quantize.quantizing import Quantization
from exporter.reports.precision_report import LossReport
from exporter.text import counted


@dataclasses.dataclass(frozen=True, kw_only=True)
class QuantizationReport(LossReport):
    name: str  # "int4" or "int8"
    widths: Mapping[int, int]  # the number of weights, by their bits
    kept: Mapping[str, str]  # by name, why a weight stays as it is
    calibration: str

    @classmethod
    def of(cls, done: Quantization, loss: LossReport | None) -> QuantizationReport:
        measured = vars(loss or LossReport())
        return cls(**measured, name=done.name, widths=done.widths(), kept=done.kept, calibration=done.calibration)

    def lines(self) -> list[str]:
        widths = " and ".join(f"{counted(count, 'weight')} in {bits} bits" for bits, count in self.widths.items())
        lines = [f"{self.name}: {widths or 'no weight'}; calibration: {self.calibration}"]
        reasons = collections.Counter(self.kept.values())
        lines += [f"{counted(count, 'weight')} not quantized: {reason}" for reason, count in reasons.items()]
        return lines + self.loss_lines()

    def to_dict(self) -> dict[str, object]:
        return super().to_dict() | {"widths": {str(bits): count for bits, count in self.widths.items()}}
