"""Each operator, in each column, must get the verdict that the table of gaps gives it: ok unless it is listed."""

import contextlib
import zlib

import pytest

from tests.conformance.gaps import gap_of
from tests.conformance.isolation import IsolatedJudge
from tests.conformance.judging import OWN_COLUMNS, TABLE, dtype_of
from tests.conformance.samples import operators, supports

QUICK_ONE_IN = 120
PROVIDERS = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def cells(*, quick):
    """The quick slice goes by a hash, so that it stays the same when PyTorch adds an operator."""
    every = [
        (name, column) for column in (*OWN_COLUMNS, TABLE) for name in operators() if supports(name, dtype_of(column))
    ]
    return [cell for cell in every if not quick or zlib.crc32(" ".join(cell).encode()) % QUICK_ONE_IN == 0]


@pytest.fixture(scope="module", params=PROVIDERS)
def judge(request):
    with contextlib.closing(IsolatedJudge(request.param)) as isolated:
        yield isolated


def check(judge, name, column):
    outcome, gap = judge(name, column), gap_of(name, column)
    if outcome is None:
        pytest.skip("no sample in this dtype can be captured")
    if gap is None or judge.provider != "cpu":  # the table is of the CPU, and a GPU rounds differently
        assert outcome.verdict in ("ok", gap and gap.verdict), f"{name} in {column}: {outcome}"
    else:
        assert outcome.verdict == gap.verdict, f"{name} in {column} is no longer {gap.verdict}: update gaps.py"


@pytest.mark.parametrize(("name", "column"), cells(quick=True))
def test_slice(judge, name, column):
    check(judge, name, column)


@pytest.mark.sweep
@pytest.mark.parametrize(("name", "column"), cells(quick=False))
def test_all(judge, name, column):
    check(judge, name, column)
