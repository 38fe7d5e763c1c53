"""The suite itself: it must be able to fail, survive a crash, and keep its records straight."""

import contextlib
import json
import os
import sys

import numpy as np
import onnx
import pytest
import torch

import exporter
from tests.conformance import isolation
from tests.conformance.__main__ import RESULTS, main
from tests.conformance.gaps import GAPS, gap_of
from tests.conformance.judging import COLUMNS, PEER, VERDICTS, Outcome, judge

forks = pytest.mark.skipif(sys.platform != "linux", reason="only a forked child sees the patches")


def export_instead(monkeypatch, function):
    export = exporter.export
    monkeypatch.setattr(exporter, "export", lambda model, *args, **options: export(function, *args, **options))


@pytest.mark.parametrize("fault", [torch.neg, lambda x: x.abs().double(), lambda x: x.abs()[None], lambda x: x.abs_()])
def test_a_wrong_value_dtype_shape_or_mutation_is_caught(monkeypatch, fault):
    export_instead(monkeypatch, fault)
    assert judge("abs", "float32").verdict == "WRONG"


def test_a_file_whose_sizes_are_fixed_fails_the_dynamic_column(monkeypatch):
    def export_for_one_size(model, inputs, path, **_):
        export(model, inputs, path, verify=False)
        saved = onnx.load(path)
        saved.graph.node[0].op_type = "Reshape"
        saved.graph.initializer.append(onnx.numpy_helper.from_array(np.array(inputs[0].shape, np.int64), "sizes"))
        saved.graph.node[0].input.append("sizes")
        for dim in saved.graph.input[0].type.tensor_type.shape.dim:
            dim.dim_param = f"of_{dim.dim_value}"
        onnx.save(saved, path)

    export = exporter.export
    monkeypatch.setattr(exporter, "export", export_for_one_size)
    assert [judge("clone", column).verdict for column in ("float32", "float32/dynamic")] == ["ok", "unrunnable"]


@forks
def test_a_crash_costs_one_verdict(monkeypatch):
    monkeypatch.setattr(isolation, "judge", lambda name, *_, **__: os._exit(1) if name == "abs" else Outcome("ok"))
    with contextlib.closing(isolation.IsolatedJudge()) as isolated:
        assert [isolated(name, "float32").verdict for name in ("abs", "neg")] == ["unrunnable", "ok"]


@forks
def test_the_command_merges_resumes_and_keeps_other_runs_apart(monkeypatch, tmp_path):
    path = tmp_path / "results.json"

    def run(verdict, *arguments):
        monkeypatch.setattr(isolation, "judge", lambda *_, **__: Outcome(verdict))
        status = main([*arguments, "-k", "^abs$", "-o", str(path)])
        return status, json.loads(path.read_text())["operators"]["abs"]

    assert run("ok", "float32") == (0, {"float32": "ok"})
    assert run("WRONG", "float32", "int64", "--resume") == (1, {"float32": "ok", "int64": "WRONG"})
    with pytest.raises(SystemExit, match="other seed"):
        run("ok", "float32", "--seed", "1")
    assert run("ok", "int64") == (0, {"float32": "ok", "int64": "ok"})


def test_the_recorded_results_agree_with_the_table_of_gaps():
    recorded = json.loads(RESULTS.read_text())
    assert recorded["gaps"] == [gap.to_dict() for gap in GAPS]
    for gap in GAPS:
        assert gap.verdict in VERDICTS[1:] and set(gap.columns.split()) <= set(COLUMNS)
        assert set(gap.operators.split()) <= recorded["operators"].keys()
    for name, row in recorded["operators"].items():
        for column in row.keys() - {PEER}:
            assert row[column] == getattr(gap_of(name, column), "verdict", "ok"), f"{name} in {column}"
