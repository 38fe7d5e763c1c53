"""The zoo and a slice of the conformance suite, through the CUDA provider's host code. Nothing is computed."""

import zlib
from pathlib import Path

import onnx_ir as ir
import pytest
import torch

import exporter
from exporter.hub.graphs.cached_graphs import decoder_only_part
from exporter.hub.parts import Choices
from models import zoo
from scripts.dry_run_sweep import DTYPES, judge
from tests.conformance.samples import operators
from tests.exporter.graphs import one_node

DOCS = Path(__file__).parents[3] / "docs" / "cuda.md"  # lists the operators that are not accepted
QUICK_ONE_IN = 150
SLOW = pytest.mark.sweep
SETTINGS = [
    ("cuda", torch.float16),
    pytest.param("cuda", torch.bfloat16, marks=SLOW),
    pytest.param("cuda", torch.float32, marks=SLOW),
    pytest.param("portable", torch.float32, marks=SLOW),
]


@pytest.mark.parametrize("name", zoo.ZOO)
@pytest.mark.parametrize(("target", "dtype"), SETTINGS)
def test_the_zoo(dry_run, tmp_path, name, target, dtype):
    example, path = zoo.load(name, tiny=True, dtype=dtype), tmp_path / "model.onnx"
    options = {"kwargs": example.kwargs, "dynamic_shapes": example.dynamic_shapes, "target": target}
    exporter.export(example.model, (), path, verify=False, **options)
    outcome = dry_run(path, example.kwargs, zoo.inputs_for(example.model, 1, 1), zoo.inputs_for(example.model, 3, 77))
    assert (outcome.fault, outcome.read_device) == ("", False)
    assert outcome.launches
    assert outcome.shapes[0][0] == 3


@pytest.mark.parametrize("name", ["gpt2", pytest.param("smollm2", marks=SLOW)])
@pytest.mark.parametrize(("target", "dtype"), SETTINGS)
@torch.no_grad()
def test_16_tokens_after_301(dry_run, tmp_path, name, target, dtype):
    part, path = decoder_only_part(zoo.load(name, tiny=True, dtype=dtype).model, Choices()), tmp_path / "model.onnx"
    exporter.export(part.model, (), path, kwargs=part.kwargs, **part.options, target=target, verify=False)

    def step(new, past):
        sizes = {key: (2, one.shape[1], past, one.shape[3]) for key, one in part.kwargs.items() if one.ndim == 4}
        sizes["attention_mask"] = (2, past + new)
        return {key: one.new_ones(sizes.get(key, (2, new))) for key, one in part.kwargs.items()}

    outcome = dry_run(path, step(8, 0), step(1, 8), step(16, 301))
    assert (outcome.fault, outcome.read_device, outcome.shapes[-1][2]) == ("", False, 317)


def cells():
    """The quick slice goes by a hash, so that it stays the same when PyTorch adds an operator."""
    every = [(name, dtype) for name in operators() for dtype in DTYPES]
    return [cell for cell in every if zlib.crc32(" ".join(cell).encode()) % QUICK_ONE_IN == 0]


@pytest.mark.parametrize(("name", "dtype"), cells())
def test_operators(dry_run, name, dtype):
    verdict = judge(dry_run, name, dtype, "cuda", count=1)
    if verdict is None:
        pytest.skip("no sample in this dtype is exported")
    assert verdict.kind == "accepted" or f"`{name}`" in DOCS.read_text(), verdict


X = torch.ones(2, 3)
FLAWED = {
    "rank": (("Transpose", [torch.ones([2] * 9)], X.dtype), {}, "TArray size", "raises on 9 axes"),
    "empty axis": (("ReduceSum", [X[:0]], X.dtype, [0]), {"keepdims": 0}, "Can't reduce on dim", "an empty axis"),
    "empty launch": (("Trilu", [X[None][:0]], X.dtype), {}, "a launch is empty", "an empty tensor"),
    "crash": (("Compress", [X[:0, 0], X[:0, 0].bool()], X.dtype), {}, "the process ended", "crashes"),
    "float8": (("Cast", [X.double()], ir.DataType.FLOAT8E4M3FN), {"to": 17}, "saturate", "float8"),
}


@pytest.mark.parametrize("name", FLAWED)
def test_a_flawed_file_is_rejected_and_placement_foresees_it(dry_run, tmp_path, name):
    (node, attributes, fault, reason), path = FLAWED[name], tmp_path / "model.onnx"
    ir.save(one_node(*node, **attributes), path)
    assert fault in dry_run(path, {f"x{index}": x for index, x in enumerate(node[1])}).fault
    placement = exporter.placement(path)
    assert [finding.kind for finding in placement.findings] == ["limit"]
    assert reason in placement.summary()
    assert "net.py:7" in placement.summary()


def test_an_export_for_the_cpu_says_what_cuda_would_get_wrong():
    def best(x):
        return x.topk(2)

    summary = exporter.export(best, (X,), target="cpu").report.summary()
    assert "TopK misplaces NaN" in summary
    assert "return x.topk(2)" in summary
