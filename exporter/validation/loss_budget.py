"""How much a lossy file may lose."""

from __future__ import annotations

import dataclasses
import math

from exporter.errors import InvalidInputError
from exporter.validation.loss import Loss
from exporter.validation.loss_meter import Measurement

# One minus the cosine, and the KL divergence of a language model. Sound files are well within these.
_DEFAULTS = {"float16": (5e-5, 0.005), "bfloat16": (3e-3, 0.05), "int8": (0.03, 0.3), "int4": (0.15, 1.0)}


@dataclasses.dataclass(frozen=True)
class LossBudget:
    max_loss: float | None = None  # else the default of each lossy pass
    example_is_made_up: bool = False  # as the command's own are

    @classmethod
    def of(cls, max_loss: object) -> LossBudget:
        """From the argument of `exporter.export`."""
        if isinstance(max_loss, LossBudget):
            return dataclasses.replace(max_loss, max_loss=cls.of(max_loss.max_loss).max_loss)
        if max_loss is None:
            return cls()
        if isinstance(max_loss, bool) or not isinstance(max_loss, int | float) or not 0 < max_loss < math.inf:
            raise InvalidInputError(f"max_loss must be a finite number above zero, not {max_loss!r}")
        return cls(float(max_loss))

    def limit(self, kind: str, loss: Loss) -> float:
        """`kind` is "float16", "int8" and so on."""
        return _DEFAULTS[kind][loss.is_over_tokens] if self.max_loss is None else self.max_loss

    def share_spent(self, kind: str, measurement: Measurement) -> float:
        return max((loss.spent / self.limit(kind, loss) for loss in measurement.losses), default=0)
