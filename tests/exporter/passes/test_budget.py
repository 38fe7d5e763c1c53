import pytest
import torch
from torch import nn

import exporter
from exporter.api.budget_search import layers_to_restore
from exporter.validation.loss import losses_of
from tests.exporter.decoders import decoder, export_step


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def with_a_fragile_pair(count=6, width=64, decades=4):
    """Layers 2 and 3 undo each other, and so magnify any rounding."""
    layers = [nn.Linear(width, width, bias=False) for _ in range(count)]
    for layer in layers:
        nn.init.orthogonal_(layer.weight)
    fragile = layers[2].weight.data @ torch.diag(torch.logspace(0, -decades, width)) @ layers[3].weight.data
    layers[2].weight.data, layers[3].weight.data = fragile, torch.linalg.inv(fragile).contiguous()
    return nn.Sequential(*layers).eval()


def cosine(exported, model, x):
    return torch.cosine_similarity(exported(x), model(x), -1).mean().item()


@pytest.mark.parametrize("options", [{"quantize": "int8", "max_loss": 0.005}, {"quantize": "int4"}], ids=str)
def test_the_layers_that_cost_the_most_are_restored(options):
    model, (example, unseen) = with_a_fragile_pair(), torch.randn(2, 32, 64)
    exported = exporter.export(model, (example,), target="cpu", **options)
    report = exported.report.quantization
    assert report.kept == {"2.weight": "restored to meet the budget", "3.weight": "restored to meet the budget"}
    assert 1 - cosine(exported, model, unseen) < report.budget


def test_float16_has_a_budget_too():
    exported = exporter.export(with_a_fragile_pair(), (torch.randn(32, 64),), target="cuda", precision="float16")
    report = exported.report.precision
    assert report.kept == {"restored to meet the budget": {"2": ["Gemm"], "3": ["Gemm"]}}
    assert 0 < report.losses[0].error < 0.002


@pytest.mark.parametrize("options", [{"quantize": "int8"}, {"precision": "float16"}], ids=str)
def test_a_budget_that_cannot_be_met_fails_and_keeps_the_old_file(tmp_path, options):
    (path := tmp_path / "m.onnx").write_bytes(b"old")
    with pytest.raises(exporter.ValidationError, match="where 1e-12 is allowed") as caught:
        exporter.export(with_a_fragile_pair(4, decades=0), (torch.randn(4, 64),), path, max_loss=1e-12, **options)
    assert path.read_bytes() == b"old" and caught.value.report.status == "failed"


def test_the_loss_is_measured_on_the_users_inputs_and_not_on_the_fit():
    model = nn.Sequential(nn.Conv2d(16, 16, 3), nn.Flatten()).eval()
    quiet = torch.randn(9, 1, 16, 8, 8) * 0.02
    options = {"target": "cpu", "quantize": "int8", "calibration": list(quiet[1:])}
    assert exporter.export(model, (quiet[0],), **options).report.quantization.losses[0].cosine > 0.999
    with pytest.raises(exporter.ValidationError, match="calibrate on inputs like these"):
        exporter.export(model, (quiet[0],), more_inputs=[(quiet[0] * 2000,)], **options)


def test_held_back_samples_are_not_fitted_to():
    model, samples = nn.Sequential(nn.Conv2d(16, 16, 3), nn.Flatten()).eval(), torch.randn(4, 1, 16, 8, 8)
    samples[2] *= 100
    with pytest.raises(exporter.ValidationError, match="1 calibration sample held back"):
        exporter.export(model, (samples[0],), target="cpu", quantize="int8", calibration=list(samples))


def test_named_modules_stay_in_float32():
    model, x = with_a_fragile_pair(), torch.randn(32, 64)
    exported = exporter.export(model, (x,), quantize="int8", keep_float32=["2", "3"], verify=False)
    assert exported.report.quantization.widths == {8: 4} and cosine(exported, model, x) > 0.999


def test_a_named_module_stays_though_serving_joins_it_to_others():
    options = {"quantize": "int8", "keep_float32": ["*.v_proj"], "verify": False}
    report = export_step(decoder("llama", num_hidden_layers=1), target="cpu", serving=True, **options).report
    assert list(report.quantization.kept.values()) == ["named in keep_float32"]


def test_the_worst_of_many_layers_are_found_in_few_trials():
    layers, trials = {f"layer {at}": 10**6 for at in range(300)}, []

    def spent(restored):
        trials.append(restored)
        return sum(5 if name == "layer 211" else 0.001 for name in layers.keys() - restored)

    restored = layers_to_restore(layers, spent)
    assert "layer 211" in restored and len(restored) <= 5 and len(trials) < 24


def test_a_loss_sees_a_wrong_scale_and_a_value_that_is_not_finite():
    x = torch.randn(4, 8)
    scaled, broken = losses_of([("a", x, x * 2), ("b", x, x.index_fill(0, torch.tensor(0), torch.nan))], ())
    assert scaled.cosine == pytest.approx(1) and scaled.spent == pytest.approx(0.5)
    assert broken.spent == torch.inf
