"""Every known gap, with its reason. The tests expect exactly these, and the coverage pages list them."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Gap:
    operators: str  # separated by spaces
    columns: str  # likewise
    verdict: str
    reason: str

    def to_dict(self):
        return dataclasses.asdict(self) | {"operators": self.operators.split(), "columns": self.columns.split()}


GAPS = []


def gap_of(name, column):
    return next((gap for gap in GAPS if name in gap.operators.split() and column in gap.columns.split()), None)
