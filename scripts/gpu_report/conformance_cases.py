"""PyTorch's operator samples. The file runs on the provider, and eager on the CPU."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from scripts.gpu_report.case import Case, Figures, require
from tests.conformance.gaps import gap_of
from tests.conformance.judging import OWN_COLUMNS, judge
from tests.conformance.samples import operators


def cases() -> Iterator[Case]:
    for column in OWN_COLUMNS:
        for name in operators():
            yield Case(f"conformance {column.replace('/', ' ')}", name, functools.partial(_operator, name, column))


def _operator(name: str, column: str, provider: str) -> Figures:
    outcome = judge(name, column, provider)
    if outcome is None:
        return {"skipped": "it has no sample in this dtype"}
    known = " (a known gap of the CPU)" if gap_of(name, column) else ""
    require(outcome.verdict == "ok", f"{outcome.verdict}{known}: {outcome.detail}")
    return {}
