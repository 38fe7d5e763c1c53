"""What a profile attributes to whom. No test depends on how long anything takes."""

import json
import tempfile

import numpy as np
import onnx_ir as ir
import pytest
import torch

import exporter
from exporter.files.saving import save_model
from exporter.profiling.events import read_runs
from exporter.profiling.modules import common_module, module_of
from models import zoo
from tests.onnx_files import model_from


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def profiled(path="m.onnx", inputs=None, **options):
    return exporter.profile(path, inputs, provider="cpu", seconds=0, **options).files[0]


def flops_by_module(file):
    return {name: cost.flops for name, cost in file.by("module").items()}


def from_text(text, **weights):
    save_model(model_from(text, **weights), "m.onnx")


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = torch.nn.Sequential(torch.nn.Conv2d(16, 32, 3, padding=1), torch.nn.ReLU())
        self.block = torch.nn.Conv2d(32, 32, 1)
        self.head = torch.nn.Linear(8, 5)

    def forward(self, x):
        y = self.stem(x)
        return self.head((self.block(y) + y).relu())


def test_fused_nodes_count_for_the_module_that_does_their_work():
    exporter.export(Net().eval(), (torch.randn(1, 16, 8, 8),), "m.onnx", verify=False)
    file = profiled()
    products = {kernel.module: kernel for kernel in file.kernels if kernel.cost.flops > 32 * 64}
    assert {module: kernel.cost.flops for module, kernel in products.items()} == {
        "stem.0": 2 * 32 * 64 * 16 * 9,
        "block": 2 * 32 * 64 * 32,
        "head": 2 * 32 * 8 * 5 * 8,
    }
    assert [name.partition("_")[0] for name in products["stem.0"].nodes] == ["Conv", "Relu"]
    assert (
        products["block"].source
        == products["head"].source
        == f"test_profiles.py:{Net.forward.__code__.co_firstlineno + 2}"
    )
    assert file.attributed == 1
    assert sum(cost.seconds for cost in file.by("operator").values()) == pytest.approx(file.total.seconds)


class Steps(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.large, self.small = (torch.nn.Linear(4, 4, bias=False) for _ in range(3))

    def forward(self, x):
        y = x[:1]
        for _ in range(x.shape[0]):
            y = self.cell(y)
        return self.large(y) if x.sum() > 0 else self.small(y)


@pytest.mark.parametrize(("sign", "taken", "other"), [(1, "large", "small"), (-1, "small", "large")])
def test_it_follows_loops_and_branches(sign, taken, other):
    exporter.export(Steps().eval(), (torch.ones(3, 4),), "m.onnx", dynamic_shapes=[{0: "rows"}], verify=False)
    file = profiled(inputs={"x": sign * torch.ones(6, 4)})
    calls = {kernel.module: kernel.calls for kernel in file.kernels if kernel.operator in ("Gemm", "MatMul")}
    assert calls == {"cell": 6, taken: 1, other: 0}
    assert (flops_by_module(file)["cell"], other in file.by("module")) == (6 * 32, False)


def test_a_loop_is_not_charged_for_its_body(tmp_path):
    graph, spans = "SequentialExecutor::Execute", [("a", 1, 2), ("b", 6, 3), (None, 5, 5), ("b", 12, 4), (None, 11, 6)]
    spans += [("loop", 4, 15), (None, 0, 20)]
    events = [{"name": f"{name}_kernel_time" if name else graph, "ts": ts, "dur": dur} for name, ts, dur in spans]
    lines = (json.dumps(event | {"args": {}}) for event in [*events, {"name": "model_run", "ts": 0, "dur": 21}])
    (tmp_path / "events.json").write_text("[\n" + ",\n".join(lines) + "\n]\n")
    (run,) = read_runs(tmp_path / "events.json")
    found = [(inner.node, round(inner.seconds * 1e6)) for call in run for inner in call.within()]
    assert found == [("a", 2), ("b", 3), ("b", 4), ("loop", 15 - 5 - 6)]


@pytest.mark.parametrize("target", ["portable", "cpu"])
def test_an_encoder_has_its_arithmetic_in_the_right_modules(target):
    example = zoo.load("minilm", tiny=True)
    options = {"kwargs": example.kwargs, "dynamic_shapes": example.dynamic_shapes, "target": target, "verify": False}
    exporter.export(example.model, (), "m.onnx", **options)
    file = profiled(sizes={"sequence_length": 20})
    assert file.inputs == dict.fromkeys(example.kwargs, "int64[1, 20]")
    assert file.attributed > 0.95
    assert flops_by_module(file)["encoder.layer.1.intermediate.dense"] == pytest.approx(2 * 20 * 32 * 64, rel=0.04)
    assert flops_by_module(file)["encoder.layer.0.attention.self"] == pytest.approx(4 * 20 * 20 * 32, rel=0.25)


@pytest.mark.parametrize(
    ("name", "metadata", "weight", "module"),
    [
        ("node_linear", {"pkg.torch.onnx.name_scopes": "['', 'a', 'a.b', 'linear']"}, "w", "a.b"),
        ("node_add", {"pkg.torch.onnx.name_scopes": "['', 'add']"}, "w", ""),
        ("/layer1/layer1.0/conv/Conv", {}, "w", "layer1.0.conv"),
        ("model/dense/MatMul", {"pkg.torch.onnx.name_scopes": "[["}, "w", "model.dense"),
        ("MatMul_3", {}, "head.fc.weight", "head.fc"),
        ("", {}, "w", None),
    ],
)
def test_the_names_of_other_exporters(name, metadata, weight, module):
    model = model_from("g (float[2] x) => (float[2] y) { y = Mul(x, w) }", w=np.ones(2, np.float32))
    model.graph.initializers["w"].name = weight
    model.graph[0].name = name
    model.graph[0].metadata_props.update(metadata)
    assert module_of(model.graph[0]) == module


def test_the_module_that_holds_several():
    assert [common_module(names) for names in (["a.q", "a.qk"], ["a.b", "a"], ["a", "b"])] == ["a", "a", ""]


def test_a_file_without_names_and_with_a_function():
    body = '<domain: "local", opset_import: ["": 21]> twice (a) => (b) { c = Exp(a)  b = Add(c, a) }'
    model = model_from("g (float[n, 500] x) => (float[n, 500] y) { y = local.twice(x) }\n" + body)
    model.graph.outputs[0].name = 'y"\\@7@'
    ir.save(model, "m.onnx")
    file = profiled(sizes={"n": 100})
    assert {name: (cost.flops, cost.bytes) for name, cost in file.by("operator").items()} == {
        "Exp": (50_000, 400_000),
        "Add": (50_000, 600_000),
    }
    assert (file.attributed, file.weight_bytes) == (0, 0)
    assert 200_000 <= file.working_bytes <= 410_000


@pytest.mark.parametrize(
    ("signature", "expected"),
    [
        ("float[b, c, h, w] x", {"x": "float32[1, 3, 224, 224]"}),
        ("float[?, ?] x, int64 n, bool[b] keep", {"x": "float32[1, 128]", "n": "int64[]", "keep": "bool[1]"}),
        (
            "float[b, sequence_length] x, float[b, 2, past_sequence_length, 4] past, "
            "int64[b, total_sequence_length] mask",
            {"x": "float32[1, 128]", "past": "float32[1, 2, 0, 4]", "mask": "int64[1, 128]"},
        ),
    ],
)
def test_inputs_are_made(signature, expected):
    from_text(f"g ({signature}) => (float y) {{ y = ReduceSum<keepdims = 0>(x) }}")
    assert profiled().inputs == expected


def test_made_inputs_shrink_until_the_file_takes_them_and_given_ones_do_not():
    table = torch.ones(20)
    exporter.export(lambda x: x + table[: x.shape[1]], (torch.ones(1, 3),), "m.onnx", dynamic_shapes=[{1: "n"}])
    assert profiled().inputs == {"x": "float32[1, 16]"}
    with pytest.raises(exporter.OnnxOpsError, match=r"x float32\[1, 21\]"):
        profiled(sizes={"n": 21})


def test_files_share_their_inputs_and_eager_is_left_as_it_was(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    model, x = torch.nn.BatchNorm1d(3).eval(), torch.randn(4, 3)
    exporter.export(model, (x,), "a.onnx", dynamic_shapes=[{0: "batch"}], verify=False)
    exporter.export(model, (x,), "b.onnx", dynamic_shapes=[{0: "rows"}], input_names=["other"], verify=False)
    model.calls = []
    model.register_forward_hook(lambda module, *_: module.calls.append(1))
    threads = torch.get_num_threads()
    report = exporter.profile(["a.onnx", "b.onnx"], {"input": x}, against=model.train(), threads=threads + 1, seconds=0)
    assert [list(file.inputs.values()) for file in report.files] == [["float32[4, 3]"]] * 2
    assert (report.threads, torch.get_num_threads(), report.eager.runs) == (threads + 1, threads, 7)
    assert (model.running_mean.tolist(), model.num_batches_tracked.item()) == ([0, 0, 0], 0)
    assert model.calls == []
    assert "eager PyTorch" in str(report)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.onnx", "b.onnx"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sizes": {"m": 2}}, "there is no axis 'm'; the dynamic axes are 'n'"),
        ({"sizes": {"n": -1}}, "must be a whole number"),
        ({"sizes": {"n": 10**15}}, "cannot make input 'x'"),
        ({"inputs": {"z": torch.ones(1)}}, "no input 'z'"),
        ({"inputs": {"x": torch.ones(1, 1)}}, "wrong shape"),
        ({"inputs": {"x": torch.ones(1)}, "sizes": {"n": 2}}, "axis 'n' has size 1 in input 'x'"),
        ({"inputs": (torch.ones(1),)}, "a dict of tensors"),
        ({"threads": 0}, "threads must be"),
        ({"against": torch.nn.Linear(5, 5)}, "the model raises RuntimeError"),
    ],
)
def test_bad_arguments(options, message):
    from_text("g (float[n] x) => (float[n] y) { y = Exp(x) }")
    with pytest.raises(exporter.InvalidInputError, match=message):
        profiled(**options)
