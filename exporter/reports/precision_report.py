"""What a lossy pass cost, and what mixed precision did to a model."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping, Sequence

from exporter.passes.precision.analysis import HEADROOM
from exporter.passes.precision.narrowing import Narrowing
from exporter.text import counted
from exporter.validation.loss import Loss

_SHOWN_LOSSES, _SHOWN_MODULES = 4, 5


@dataclasses.dataclass(frozen=True)
class LossReport:
    measured_on: str = ""
    losses: Sequence[Loss] = ()
    budget: float | None = None

    def loss_lines(self) -> list[str]:
        if not self.losses:
            return ["the loss was not measured"]
        lines = [f"against the original model, within a budget of {self.budget:.3g}, on {self.measured_on}:"]
        lines += [f"  {loss}" for loss in self.losses[:_SHOWN_LOSSES]]
        return lines + [f"  and {len(self.losses) - _SHOWN_LOSSES} more"] * (len(self.losses) > _SHOWN_LOSSES)

    def to_dict(self) -> dict[str, object]:
        return dataclasses.asdict(self) | {"losses": list(map(dataclasses.asdict, self.losses))}


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrecisionReport(LossReport):
    name: str  # "float16" or "bfloat16"
    products: int  # with convolutions and attentions
    half_products: int
    rescaled: int  # of those, how many scale their operand to fit in each call
    assumed: int  # and how many have no proof against overflow
    kept: Mapping[str, Mapping[str, Sequence[str]]]  # what stays in float32: by reason, the ops of each module

    @classmethod
    def of(cls, done: Narrowing, loss: LossReport | None) -> PrecisionReport:
        return cls(**vars(loss or LossReport()), name=done.name, **vars(done.outcome))

    def lines(self) -> list[str]:
        first = f"{self.name}: {self.half_products} of {counted(self.products, 'product')}"
        lines = [first + (f", {self.rescaled} of them scaled to fit in each call" if self.rescaled else "")]
        if self.assumed:
            lines.append(f"{self.assumed} have no proved bound, and room for {HEADROOM} times the example's values")
        for reason, modules in self.kept.items():
            alike: dict[str, dict[str, None]] = {}
            for module, ops in modules.items():
                is_repeated = sum(_family(other) == _family(module) for other in modules) > 1
                alike.setdefault(_family(module) if is_repeated else module, {}).update(dict.fromkeys(ops))
            shown = [f"{module or 'the model'} ({', '.join(ops)})" for module, ops in alike.items()][:_SHOWN_MODULES]
            rest = f", and {len(alike) - len(shown)} more" if len(alike) > len(shown) else ""
            lines.append(f"in float32, {reason}: {', '.join(shown)}{rest}")
        return lines + self.loss_lines()


def _family(module: str) -> str:
    """As "layers.*.norm" for "layers.3.norm"."""
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", module)
