import importlib.metadata
import json

import onnx_ir as ir
import pytest

import exporter
from exporter.cli import main
from tests.exporter.graphs import ORIGIN, apply, constant, graph_of, model_of, placeholder

T = ir.DataType


def between(op, dtype=T.FLOAT, *extra, result=None, opset=21, shape=(2, 2, 4, 4), **attributes):
    """One op, with a node that CUDA runs on either side."""
    x = placeholder("x", dtype, shape)
    inputs = [apply("Neg", [x], dtype, "before"), *(constant(f"c{at}", one) for at, one in enumerate(extra))]
    return model_of(
        [x], [apply("Abs", [apply(op, inputs, result or dtype, "middle", **attributes)], result or dtype)], opset
    )


def with_sizes(reader, shape=("n", 4)):
    x = placeholder("x", T.INT64, shape)
    size = apply("ReduceProd", [apply("Shape", [x], T.INT64, "shape")], T.INT64, "size")
    return model_of([x], [apply(reader, [x, size], T.INT64)])


def sized_by_data():
    x, sizes = placeholder("x", T.FLOAT, [4]), placeholder("sizes", T.INT64, [2])
    return model_of([x, sizes], [apply("Reshape", [x, apply("Abs", [sizes], T.INT64, "shape")], T.FLOAT)])


def alone_on_the_cpu():
    x = placeholder("x", T.FLOAT, [4])
    return model_of([x], [apply("Tan", [x], T.FLOAT)])


def folded():
    x = placeholder("x", T.DOUBLE, [1])
    return model_of([x], [apply("Add", [x, apply("DFT", [constant("c", [[[1.0]]])], T.DOUBLE, "dft")], T.DOUBLE)])


def in_a_branch():
    flag, x = placeholder("flag", T.BOOL, []), placeholder("x", T.FLOAT, [4])
    then = graph_of([], [apply("Tan", [apply("Neg", [x], T.FLOAT, "a")], T.FLOAT, "b")])
    otherwise = graph_of([], [apply("Neg", [x], T.FLOAT, "c")])
    return model_of([flag, x], [apply("If", [flag], T.FLOAT, then_branch=then, else_branch=otherwise)])


# The graph, its copies (None if it does not load), and the kind and some of the remedy of its one finding.
CASES = {
    "kernel": (lambda: between("Relu"), 0, None),
    "function": (lambda: between("Mish"), 0, None),
    "op": (lambda: between("Tan"), 2, ("op", 'target="cuda"')),
    "opset": (lambda: between("MaxPool", opset=22, kernel_shape=[2, 2]), 2, ("opset", "opset_version=21")),
    "dtype": (lambda: between("Pad", T.INT32, [0, 0, 0, 1] * 2), 2, ("dtype", "cast to float64")),
    "attribute": (lambda: between("ArgMax", result=T.INT64, select_last_index=1), 2, ("attribute", "without select")),
    "no kernel": (lambda: between("Relu", T.INT64), None, ("dtype", "cast to float64")),
    "mixed dtypes": (lambda: between("Div", T.FLOAT, 2), None, ("dtype", "one dtype")),
    "shape arithmetic": (lambda: with_sizes("Reshape"), 0, None),
    "size as data": (lambda: with_sizes("Max"), 1, ("transfer", 'target="cuda"')),
    "static size": (lambda: with_sizes("Add", (3, 4)), 0, None),
    "data as size": (sized_by_data, 1, ("transfer", "shapes or constants")),
    "alone": (alone_on_the_cpu, 0, ("op", 'target="cuda"')),
    "folded": (folded, 0, None),
    "branch": (in_a_branch, 1, ("op", 'target="cuda"')),
}


@pytest.mark.parametrize("case", CASES)
def test_findings_name_the_cause_the_cost_the_line_and_a_remedy(case):
    build, copies, expected = CASES[case]
    result = exporter.placement(build())
    assert (result.copies if result.loads else None) == copies
    assert len(result.findings) == (expected is not None)
    for finding in result.findings:
        assert (finding.kind, finding.source) == (expected[0], ORIGIN.source)
        assert expected[1] in finding.remedy
        assert finding.op in result.summary()


def test_the_real_partitioner_agrees(real_placements, tmp_path):
    for case, (build, _, _) in CASES.items():
        ir.save(build(), tmp_path / f"{case}.onnx")
    real = {path.stem: result.get("copies") for path, result in real_placements(tmp_path.iterdir()).items()}
    assert real == {case: copies for case, (_, copies, _) in CASES.items()}


def test_a_foreign_file_needs_no_types_and_gives_its_own_source_lines(tmp_path):
    model = between("Pad", T.INT32, [0, 0, 0, 1] * 2)
    trace = 'File "net.py", line 3, in forward\n    y = pad(x)\n  File "/lib/torch/nn/f.py", line 9, in pad\n    go()\n'
    for node in model.graph[:-1]:
        node.metadata_props.clear()
        node.metadata_props["pkg.torch.onnx.stack_trace"], node.outputs[0].type = trace, None
    ir.save(model, tmp_path / "model.onnx")
    for source in (tmp_path / "model.onnx", model):
        (finding,) = exporter.placement(source).findings
        assert (finding.kind, finding.source) == ("dtype", "net.py:3: y = pad(x)")
    assert model.graph[0].outputs[0].type is None


def test_an_op_of_an_unknown_domain_does_not_load():
    model = between("Relu")
    model.graph[1].domain, model.opset_imports["mine"] = "mine", 1
    result = exporter.placement(model)
    assert not result.loads
    assert "mine" in result.findings[0].reason


def test_another_installed_version_is_mentioned(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "9.9.9")
    assert "9.9.9 is installed" in exporter.placement(between("Relu")).summary()


def test_the_command(tmp_path, capsys):
    for op in ("Relu", "Tan"):
        ir.save(between(op), tmp_path / op)
    assert main(["placement", str(tmp_path / "Relu")]) == 0
    assert main(["placement", str(tmp_path / "Tan")]) == 1
    assert ORIGIN.source in capsys.readouterr().out
    assert main(["placement", str(tmp_path / "Tan"), "--json"]) == 1
    assert json.loads(capsys.readouterr().out) == exporter.placement(tmp_path / "Tan").to_dict()
    assert main(["placement", str(tmp_path / "missing")]) == 1
    assert "no such file" in capsys.readouterr().err
