import json
import os
import time

from scripts.gpu_report.__main__ import main
from scripts.gpu_report.case import Case, require
from scripts.gpu_report.workers import Limits, run_cases


def answers(provider):
    return {"provider": provider}


def fails(_):
    require(False, "not so")


def crashes(_):
    os._exit(7)


def hangs(_):
    time.sleep(600)


def test_a_crash_costs_one_case():
    cases = [Case("s", run.__name__, run) for run in (crashes, fails, answers)]
    results = [result for _, result in run_cases(cases, "cpu", Limits(1, 300, 300))]
    assert [(result.status, result.detail, result.figures) for result in results] == [
        ("crashed", "exit code 7", {}),
        ("failed", "not so", {}),
        ("ok", "", {"provider": "cpu"}),
    ]


def test_a_hang_is_a_result_and_a_case_that_the_time_limit_cuts_short_has_none():
    cases = [Case("s", "hangs", hangs)]
    assert [result.status for _, result in run_cases(cases, "cpu", Limits(1, 300, 0.1))] == ["timed out"]
    assert list(run_cases(cases, "cpu", Limits(1, 0.1, 300))) == []


def test_a_slice_of_the_rehearsal_goes_on_where_it_stopped(tmp_path):
    def rehearse(pattern, *more):
        status = main(["-o", str(tmp_path), "--provider", "cpu", "--jobs", "1", "-k", pattern, *more])
        return status, json.loads((tmp_path / "report.json").read_text())["results"]

    chosen = "memory.*unaligned|features.(a guard|a loop|.*small table)|float32/add$"
    assert rehearse(chosen, "--minutes", "0") == (1, {})
    status, results = rehearse(chosen, "--minutes", "60")
    assert (status, len(results)) == (0, 13)
    assert rehearse(chosen, "--minutes", "0") == (0, results)
    assert "| memory | 8 | 0 |" in (tmp_path / "report.md").read_text()
