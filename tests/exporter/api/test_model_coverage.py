import json

import pytest
import torch
from onnxscript import opset21 as op

import exporter
from exporter.reports.coverage_report import merged
from exporter.reports.remedies import table_entry
from tests.exporter.reports.examples import TABLE, gate, with_gaps

GATE = "coverage_test.gate.default"


@pytest.fixture(scope="module")
def report():
    return exporter.coverage(with_gaps, (torch.ones(3),), custom_translation_table=TABLE)


def by_name(report):
    return {entry.op.split(".")[1]: entry for entry in report.ops}


def test_every_gap_is_found_and_comes_first(report):
    assert not report.complete
    assert [problem.source.partition(": ")[2] for problem in report.problems] == [
        "y = gate(x.relu(), 2.0)",
        "return gate(torch.ops.coverage_test.composite(y))",
    ]
    first = report.ops[0]
    assert (first.op, first.routes, first.dtypes) == (GATE, {"missing": 2}, ("float32", "float64"))
    assert first.sources == tuple(problem.source for problem in report.problems)
    assert report.summary() == "Does not export: 1 of 6 ops missing."


def test_the_ops_around_a_gap_are_described(report):
    ops = by_name(report)
    assert (ops["relu"].calls, ops["relu"].routes, ops["relu"].onnx_ops["Relu"]) == (2, {"library": 2}, 2)
    assert (ops["twice"].routes, ops["twice"].onnx_ops) == ({"custom": 1}, {"Add": 1})
    assert (ops["composite"].routes, ops["composite"].onnx_ops) == ({"decomposition": 1}, {"Exp": 1, "Neg": 1})
    assert [ops[name].stays_on_cuda for name in ("twice", "tan", "gate")] == [True, False, None]
    assert "no kernel for Tan" in ops["tan"].cuda_reasons[0]


def test_the_problems_are_those_of_an_export(report):
    with pytest.raises(exporter.UnsupportedError) as caught:
        exporter.export(with_gaps, (torch.ones(3),), custom_translation_table=TABLE)
    assert caught.value.problems == report.problems


@pytest.mark.parametrize("target", ["portable", "cpu", "cuda"])
def test_the_nodes_are_those_of_the_file(target):
    model, args = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), (torch.randn(2, 3, 8),)
    report = exporter.coverage(model, args, target=target)
    nodes = exporter.export(model, args, target=target, verify=False).model.graph
    assert report.complete
    assert sum(sum(entry.onnx_ops.values()) for entry in report.ops) == len(nodes)


def test_the_opset_decides_what_stays_on_cuda():
    pool, x = torch.nn.MaxPool2d(2), torch.ones(1, 1, 4, 4)
    assert [exporter.coverage(pool, (x,), opset_version=opset).summary() for opset in (21, 22)] == [
        "Exports: 1 op, none missing.",
        "Exports: 1 op, none missing; 1 would leave the GPU.",
    ]


def test_an_op_that_lowers_but_has_no_kernel_is_missing():
    table = {torch.ops.coverage_test.gate.default: lambda x: op.RandomUniformLike(x)}
    report = exporter.coverage(
        lambda x: gate(x).relu(), torch.ones(2), opset_version=22, custom_translation_table=table
    )
    assert [entry.routes for entry in report.ops] == [{"missing": 1}, {"library": 1}]
    assert "no kernel for RandomUniformLike" in report.problems[0].cause


def test_a_gap_inside_a_branch():
    def model(x):
        return torch.cond(x.sum() > 0, lambda x: gate(x.exp()), lambda x: x.cos(), (x,))

    ops = by_name(exporter.coverage(model, (torch.ones(2),)))
    assert ops["gate"].is_missing
    assert ops["cos"].onnx_ops["Cos"] == 1


def test_a_problem_that_is_no_op():
    report = exporter.coverage(lambda x: None, (torch.ones(2),))
    assert report.summary() == "Does not export: 1 problem, though no op is missing."
    assert "returns no tensor" in report.render("html")
    assert "own lowering" not in str(report)


def test_the_suggested_code_works_once_its_body_is_filled_in():
    code = table_entry(GATE).replace("...", "op.Add(op.Mul(x, gain), shift)")
    exec(code, scope := {"torch": torch, "exporter": exporter, "model": lambda x: gate(x, 3.0), "args": torch.ones(2)})
    assert scope["op"] is op
    assert exporter.coverage(scope["model"], scope["args"], custom_translation_table=scope["table"]).complete


def test_reports_of_several_graphs_add_up(report):
    both = merged("pair", [report, exporter.coverage(torch.relu, (torch.ones(2, dtype=torch.float16),))])
    assert (by_name(both)["relu"].calls, by_name(both)["relu"].dtypes) == (3, ("float16", "float32", "float64"))
    assert (both.model, both.problems, both.ops[0]) == ("pair", report.problems, report.ops[0])


def test_the_json_format(report):
    data = json.loads(report.render("json"))
    assert data == report.to_dict()
    assert (data["format_version"], data["complete"], data["model"]) == (1, False, "with_gaps")
    assert set(data) == {"format_version", "complete", "model", "target", "opset", "ops", "problems", "notes"}
    assert set(data["problems"][0]) == {"op", "cause", "source"}
    assert " ".join(data["ops"][0]) == "op calls dtypes routes onnx_ops stays_on_cuda cuda_reasons sources"
