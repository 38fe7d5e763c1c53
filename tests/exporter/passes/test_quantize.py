import itertools
import json
import sys

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from torch import nn
from torchvision.models.resnet import BasicBlock

import exporter
from exporter.passes.quantize import writing
from exporter.passes.quantize.rounding import Compensation, Grid, round_matrix
from tests.exporter.decoders import decoder, export_step

ROWS = {"dynamic_shapes": ({0: "rows"},)}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Tied(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.table, self.hidden = nn.Embedding(200, width), nn.Linear(width, width)
        nn.init.normal_(self.table.weight, std=0.1)
        self.eval()

    def forward(self, tokens):
        return {"logits": self.hidden(self.table(tokens)).tanh() @ self.table.weight.T}


def mlp(*widths):
    layers = [nn.Sequential(nn.Linear(a, b), nn.Tanh()) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(*layers).eval()


def cnn():
    def unit(a, b):
        norm = nn.BatchNorm2d(b)
        nn.init.uniform_(norm.weight, -2, 2).data[0] = 0
        return nn.Sequential(nn.Conv2d(a, b, 3, padding=1), norm, nn.ReLU())

    return nn.Sequential(unit(8, 16), nn.MaxPool2d(2), unit(16, 16), nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval()


def ops(exported):
    return {node.op_type for node in exported.model.graph.all_nodes()}


def loaded_ops(exported, tmp_path):
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "loaded.onnx"), 3
    ort.InferenceSession(exported.model_proto.SerializeToString(), options, ["CPUExecutionProvider"])
    return [node.op_type for node in onnx.load(tmp_path / "loaded.onnx").graph.node]


def correlated(count):
    return torch.randn(count, 8) @ torch.linspace(-1, 1, 8 * 64).mul(40).sin().view(8, 64) + torch.randn(count, 64) / 10


@pytest.mark.parametrize("grid", [Grid(4, 32), Grid(4, 64, has_zero_points=True), Grid(8, 64)], ids=str)
def test_rounding_is_as_close_as_plain_rounding_or_closer(grid):
    matrix = torch.randn(50, 128).numpy()
    matrix[0], matrix[1], matrix[2] = 0, 3.5, matrix[2] * 1e-30
    blocks = matrix.reshape(50, -1, grid.block)
    step = np.abs(blocks).max(-1, keepdims=True) / (grid.middle - 1)
    plain = np.round(blocks / np.where(step, step, 1)) * step
    values = round_matrix(matrix, grid).values()
    assert np.square(values - matrix).sum() <= np.square(plain - blocks).sum() * (0.85 if grid.bits == 4 else 1.001)
    np.testing.assert_allclose(values[:2], matrix[:2], rtol=1e-6)


def test_compensation_shrinks_the_error_on_other_inputs_of_the_kind():
    matrix, seen, unseen = torch.randn(32, 64).numpy(), [correlated(500)], correlated(500).numpy()
    plain, compensated = (round_matrix(matrix, Grid(4, 32), one) for one in (None, Compensation.of(seen, seen)))
    assert np.linalg.norm(unseen @ (compensated.values() - matrix).T) < 0.5 * np.linalg.norm(
        unseen @ (plain.values() - matrix).T
    )


@pytest.mark.parametrize(
    ("quantize", "target", "dtype", "expected", "kl"),
    [
        ("int4", "cpu", torch.float32, {"MatMulNBits", "GatherBlockQuantized"}, 1e-4),
        ("int4", "cuda", torch.float16, {"MatMulNBits", "GatherBlockQuantized"}, 1e-4),
        ("int4", "portable", torch.float32, {"DequantizeLinear"}, 1e-4),
        ("int8", "cpu", torch.float32, {"MatMulInteger"}, 1e-6),
        ("int8", "cuda", torch.float32, {"MatMulNBits", "GatherBlockQuantized"}, 1e-6),
        ("int8", "portable", torch.float16, {"MatMulInteger"}, 1e-6),
    ],
)
def test_a_tied_embedding_is_stored_once(quantize, target, dtype, expected, kl):
    model, tokens = Tied().to(dtype), torch.arange(10, 60)
    before = model.table.weight.clone()
    exported = exporter.export(model, (tokens,), target=target, quantize=quantize, **ROWS)
    assert exported.report.validation.passed
    assert expected <= ops(exported)
    stored = sum(value.const_value.nbytes for value in exported.model.graph.initializers.values())
    assert stored < (200 + 64) * 64 * (0.7 if quantize == "int4" else 1.15)
    (loss,) = exported.report.quantization.losses
    original, got = (one(tokens)["logits"].double().log_softmax(-1) for one in (model, exported))
    assert loss.kl == pytest.approx((original.exp() * (original - got)).sum(-1).mean().item(), rel=0.01)
    assert 0 < loss.kl < 2 * kl
    assert torch.equal(model.table.weight, before)
    if target == "portable":
        onnx.checker.check_model(exported.model_proto, full_check=True)
        assert not any(node.domain for node in exported.model.graph)
    if target != "cuda":
        with pytest.raises(exporter.ProviderError, match="out of data bounds"):
            exported(torch.tensor([200]))


@pytest.mark.parametrize(("quantize", "target"), [("int4", "cpu"), ("int8", "portable")])
def test_validation_catches_wrong_scales(monkeypatch, quantize, target):
    constant = writing._Stored.constant

    def slightly_off(self, role, array, dtype):
        return constant(self, role, array * 1.002 if role == "scales" else array, dtype)

    monkeypatch.setattr(writing._Stored, "constant", slightly_off)
    with pytest.raises(exporter.ValidationError):
        exporter.export(mlp(64, 64), (torch.randn(5, 64),), target=target, quantize=quantize)


def test_calibration_lowers_the_loss():
    model, unseen = mlp(64, 64, 64), correlated(200)
    errors = []
    for calibration in (None, [correlated(100), (correlated(150),), {"input": correlated(50)}]):
        exported = exporter.export(model, (unseen,), target="cpu", quantize="int4", calibration=calibration, **ROWS)
        errors.append((exported(unseen) - model(unseen)).norm())
    assert errors[1] < 0.6 * errors[0]
    assert "calibration: 2 given samples" in exported.report.summary()
    assert "1 calibration sample held back" in exported.report.summary()


@pytest.mark.parametrize("is_calibrated", [False, True])
def test_convolutions_run_on_integers_where_there_is_calibration(tmp_path, is_calibrated):
    model, images = cnn(), torch.randn(6, 2, 8, 12, 12)
    calibration = list(images[1:]) if is_calibrated else None
    exported = exporter.export(model, (images[0],), quantize="int8", calibration=calibration)
    assert exported.report.quantization.widths == {8: 2}
    assert "unquantized" not in exported.report.validation.summary()
    assert exported.report.quantization.losses[0].cosine > 0.999
    assert loaded_ops(exported, tmp_path).count("QLinearConv") == 2 * is_calibrated


def test_a_residual_block_in_signed_int8_runs_on_integers(tmp_path):
    model, images = (
        nn.Sequential(BasicBlock(16, 16), BasicBlock(16, 16), nn.AdaptiveAvgPool2d(1)).eval(),
        torch.randn(3, 1, 16, 9, 9),
    )
    exported = exporter.export(model, (images[0],), quantize="int8", calibration=list(images))
    assert "Conv" not in loaded_ops(exported, tmp_path)


def test_a_kept_convolution_is_not_rounded_by_onnx_runtime_either(tmp_path):
    model, images = nn.Sequential(*(nn.Conv2d(16, 16, 3) for _ in range(3))).eval(), torch.randn(3, 1, 16, 9, 9)
    options = {"quantize": "int8", "calibration": list(images), "keep_float32": ["1"], "verify": False}
    assert loaded_ops(exporter.export(model, (images[0],), target="cpu", **options), tmp_path).count("QLinearConv") == 1


def test_the_errors_of_a_window_cancel():
    matrix = torch.randn(20, 8 * 9).numpy()
    rounded = round_matrix(matrix, Grid(8, 8 * 9, taps=9))
    errors = ((rounded.values() - matrix) / rounded.scales).reshape(-1, 9)
    assert np.abs(errors).max() < 1 and np.abs(errors.sum(1)).mean() < 0.3


def test_weights_that_cannot_be_quantized_stay_and_are_counted():
    class Awkward(nn.Module):
        def __init__(self):
            super().__init__()
            self.fine, self.broken, self.odd = nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(50, 64)
            self.broken.weight.data[3, 4] = torch.nan
            self.experts = nn.Parameter(torch.randn(2, 64, 64))
            self.register_buffer("memory", torch.eye(64))

        def forward(self, x):
            self.memory.mul_(0.5)
            return self.fine(x), self.broken(x), self.odd(x[:, :50]), x @ self.experts, x @ self.memory

    report = exporter.export(Awkward().eval(), (torch.randn(3, 64),), target="cpu", quantize="int4").report
    assert report.validation.passed
    facts = json.loads(json.dumps(report.to_dict(), allow_nan=False))["quantization"]
    assert facts["widths"] == {"4": 1}
    assert {name.split(".")[0] for name in facts["kept"]} >= {"broken", "odd", "experts"}
    assert "1 weight not quantized: NaN or infinite values" in report.summary()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int3"}, "must be 'int4' or 'int8'"),
        ({"calibration": [torch.ones(1, 64)]}, "calibration is for quantizing"),
        ({"quantize": "int4", "calibration": []}, "no sample"),
        ({"quantize": "int4", "calibration": torch.ones(4, 64)}, "a list of samples"),
        ({"quantize": "int4", "calibration": [torch.ones(1, 64), torch.ones(1, 63)]}, "sample 2 does not fit"),
        ({"quantize": "int4", "calibration": [{"x": torch.ones(1, 64)}]}, "sample 1 does not fit"),
        ({"quantize": "int4", "calibration": ["some text"]}, "sample 1 does not fit"),
        ({"quantize": "int4", "calibration": [torch.full((1, 64), torch.nan)]}, "holds NaN"),
        ({"quantize": "int4", "opset_version": 18}, "needs opset 21"),
    ],
)
def test_bad_requests_are_refused_and_write_nothing(tmp_path, options, message):
    with pytest.raises(exporter.InvalidInputError, match=message):
        exporter.export(mlp(64, 64), (torch.ones(1, 64),), tmp_path / "model.onnx", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("serving", [True, pytest.param(False, marks=pytest.mark.sweep)])
def test_a_language_model_calibrates_on_its_own_text(serving):
    model = decoder("llama", tie_word_embeddings=True, max_position_embeddings=24, num_hidden_layers=1)
    report = export_step(model, target="cpu", serving=serving, quantize="int4").report
    assert report.validation.passed
    assert not report.quantization.kept
    assert report.quantization.calibration == "1536 tokens that the model sampled"
    (loss,) = report.quantization.losses
    assert 0 < loss.kl < 0.03
    assert 0.5 < loss.same_top < 1


def test_an_int4_decoder_runs_on_cuda_without_copies(dry_run, tmp_path):
    model, path = decoder("llama", torch.float16, tie_word_embeddings=True, num_hidden_layers=1), tmp_path / "m.onnx"
    options = {"quantize": "int4", "calibration": [torch.arange(60).view(2, 30)], "verify": False}
    exported = export_step(model, path, target="cuda", serving=True, **options)
    assert not exported.report.placement.copies
    feed = {value.name: torch.ones(1, 2, 7, 16, dtype=torch.float16) for value in exported.model.graph.inputs[2:]}
    feed |= {"input_ids": torch.tensor([[5]]), "attention_mask": torch.ones(1, 8, dtype=torch.long)}
    outcome = dry_run(path, feed, feed)
    assert not outcome.fault and not outcome.copies


@pytest.mark.parametrize("target", ["cpu", "portable"])
def test_the_value_projection_is_kept_wider(target):
    model = decoder("llama", num_hidden_layers=1, num_key_value_heads=1)
    calibration = [torch.arange(40)[None]]
    graph = export_step(model, target=target, quantize="int4", calibration=calibration, verify=False).model.graph
    sizes = {name: value.const_value.nbytes for name, value in graph.initializers.items() if name.endswith(".codes")}
    key, value = (next(size for name, size in sizes.items() if part in name) for part in ("k_proj", "v_proj"))
    assert value == 2 * key


def test_a_decoder_for_the_cpu_has_the_fastest_blocks():
    model = decoder("llama", num_hidden_layers=1, intermediate_size=256)
    options = {"quantize": "int4", "calibration": [torch.arange(40)[None]], "verify": False}
    graph = export_step(model, target="cpu", serving=True, **options).model.graph
    products = [node for node in graph if node.op_type == "MatMulNBits"]
    blocks = {node.attributes["K"].as_int(): node.attributes["block_size"].as_int() for node in products}
    assert blocks == {64: 64, 256: 128}
    assert all(len(node.inputs) == 3 for node in products)  # no zero points


@pytest.mark.parametrize("taps", [1, 9])
@pytest.mark.parametrize("is_compensated", [False, True])
def test_no_two_neighbouring_products_pass_16_bits(taps, is_compensated):
    matrix, x = torch.rand(40, 5 * taps) * torch.randn(40, 1), torch.randn(20, 5 * taps)
    rounded = round_matrix(
        matrix.numpy(), Grid(8, 5 * taps, taps=taps), Compensation.of([x], [x]) if is_compensated else None
    )
    levels = (rounded.codes().astype(int) - 128).reshape(40, 5, taps).transpose(0, 2, 1).reshape(40, -1)
    assert 32_000 < np.abs(255 * (levels[:, :-1:2] + levels[:, 1::2])).max() < 2**15
    np.testing.assert_allclose(rounded.values(), matrix, atol=4 * rounded.scales.max())


@pytest.mark.parametrize(("quantize", "middle"), [("int4", 0x88), ("int8", 0x80)])
def test_a_lookup_for_cuda_always_has_zero_points(quantize, middle):
    """Rows of three blocks, so that the grid has none of its own."""
    model = decoder("llama", hidden_size=96, num_hidden_layers=1, tie_word_embeddings=True)
    exported = export_step(model, target="cuda", quantize=quantize)
    (lookup,) = (node for node in exported.model.graph if node.op_type == "GatherBlockQuantized")
    assert set(lookup.inputs[3].const_value.numpy().flat) == {middle}
    assert exported.report.validation.status == "passed"


@pytest.mark.parametrize("target", ["portable", "cpu"])
def test_a_row_in_int8_does_not_depend_on_the_others(target):
    model, x = mlp(64, 128, 64), torch.randn(2, 3, 64)
    exported = exporter.export(model, (x,), target=target, quantize="int8", **ROWS)
    alone = exported(x[:1])
    for factor in (1e4, 0, torch.inf, torch.nan):
        assert torch.equal(exported(torch.cat([x[:1], x[1:] * factor]))[:1], alone)
    x[1, 2, 7] = torch.nan
    assert torch.equal(exported(x).isnan(), model(x).isnan())
    assert exported(x[:0]).shape == (0, 3, 64)


@pytest.mark.parametrize("target", ["portable", "cuda"])
def test_static_int8_is_symmetric_and_signed_and_runs_in_openvino(monkeypatch, tmp_path, target):
    model, images = (
        nn.Sequential(cnn(), nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 32)).eval(),
        torch.randn(9, 2, 8, 12, 12),
    )
    path = tmp_path / "m.onnx"
    exported = exporter.export(model, (images[0],), path, target=target, quantize="int8", calibration=list(images[1:]))
    for node in exported.model.graph:
        assert not node.domain and "Integer" not in node.op_type
        if node.op_type in ("Conv", "MatMul"):
            sources = [value.producer() for value in node.inputs[:2]]
            assert [source.op_type for source in sources] == ["DequantizeLinear"] * 2
            zeros = [source.inputs[2].const_value.numpy() for source in sources]
            assert all(zero.dtype == np.int8 and not zero.any() for zero in zeros)
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)  # or the import would report itself
    openvino = pytest.importorskip("openvino")
    got = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(images[0].numpy())[0]
    assert torch.cosine_similarity(torch.from_numpy(got), model(images[0])).min() > 0.999
