import json
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import exporter
from exporter.passes.precision import analysis
from exporter.passes.precision.magnitudes import measure_magnitudes
from exporter.passes.precision.roles import float_outputs
from exporter.validation.precision import faithful_runner
from tests.exporter.decoders import decoder, export_step
from tests.exporter.passes.aimed_at_float16 import (
    AIMED,
    LARGEST_ERROR,
    LENGTH,
    Net,
    aimed_model,
    heads,
    normed,
    rms_norm,
    rows,
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def narrowed(model, *args, dynamic_shapes=LENGTH, **options):
    options = {"precision": "float16", "target": "cuda", "verify": False} | options
    return exporter.export(model, args, dynamic_shapes=dynamic_shapes, **options)


@torch.no_grad()
def error_of(exported, model, *args):
    got, wanted = faithful_runner(exported.model, "cpu")(*args), model(*args)
    assert got.dtype == wanted.dtype
    return ((got.double() - wanted).norm() / wanted.double().norm()).item()


def count(exported, *ops):
    return sum(node.op_type in ops for node in exported.model.graph.all_nodes())


@pytest.mark.parametrize("name", AIMED)
def test_it_holds_beyond_the_example(name):
    model, example, other = aimed_model(name)
    exported = narrowed(model, example)
    assert max(error_of(exported, model, x) for x in (example, other)) < LARGEST_ERROR
    assert exported.report.precision.half_products and not exported.report.precision.assumed


@pytest.mark.parametrize("layer", [nn.Conv2d, nn.ConvTranspose2d])
def test_each_image_is_scaled_to_fit_by_itself(layer):
    model = nn.Sequential(layer(4, 6, 3, groups=2), nn.ReLU(), layer(6, 8, 2, stride=2, bias=False)).eval()
    exported = narrowed(model, torch.randn(2, 4, 6, 6), dynamic_shapes=None)
    x = torch.randn(2, 4, 6, 6) * torch.tensor([1e12, 1]).view(2, 1, 1, 1)
    got = faithful_runner(exported.model, "cpu")(x)
    assert torch.cosine_similarity(got.flatten(1).double(), model(x).flatten(1).double()).min() > 0.99999
    assert exported.report.precision.rescaled == 2


def test_a_deep_chain_without_norms_says_what_it_assumes():
    model = nn.Sequential(*(x for _ in range(12) for x in (nn.Linear(32, 32), nn.ReLU()))).eval()
    exported = narrowed(model, rows(8, 1e4))
    assert count(exported, "Cast") == 2
    assert error_of(exported, model, rows(8, 1e7)) < 0.005
    assert "12 have no proved bound, and room for 1024 times" in exported.report.summary()


def test_a_stream_past_float16_fits_without_more_nodes():
    model = decoder("llama", tie_word_embeddings=True)
    model.model.layers[0].mlp.down_proj.weight.data *= 5e4
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.data *= 100
    model.model.embed_tokens.weight.data *= 1e3
    model.model.norm.weight.data /= 1e3
    exported = export_step(model, target="cuda", precision="float16", serving=True)
    report, ports = exported.report.precision, {x.name: x.dtype.short_name() for x in exported.model.graph.outputs}
    assert report.half_products == report.products and not report.assumed and not report.rescaled
    assert 0 < report.losses[0].kl < 1e-4
    assert ports["logits"] == "f32" and ports["present.0.key"] == "f16"
    plain = export_step(model.half(), target="cuda", serving=True, verify=False)
    assert len(exported.model.graph) <= len(plain.model.graph) + 3
    assert sum(value.const_value.size == 96 * 64 for value in exported.model.graph.initializers.values()) == 1


@pytest.mark.parametrize(("precision", "target"), [("float16", "cuda"), ("bfloat16", "cuda"), ("float16", "portable")])
def test_a_decoder_keeps_its_interface_at_half_the_size(tmp_path, precision, target):
    model = decoder("llama", num_hidden_layers=1, vocab_size=2000)
    exported = export_step(model, tmp_path / "m.onnx", target=target, precision=precision)
    graph = exported.model.graph
    assert {value.dtype.short_name() for value in (*graph.inputs, *graph.outputs)} == {"f32", "i64"}
    assert exported.report.size < 0.55 * 4 * sum(weight.numel() for weight in model.parameters())
    assert exported.report.validation.passed and not exported.report.placement.copies
    assert count(exported, "GroupQueryAttention") == (target == "cuda")
    facts = json.loads(json.dumps(exported.report.to_dict(), allow_nan=False))["precision"]
    assert facts["half_products"] == facts["products"] and facts["losses"][0]["value"] <= facts["budget"]


def test_it_combines_with_serving_and_int4(dry_run, tmp_path):
    model, path = decoder("llama", num_hidden_layers=1, max_position_embeddings=24), tmp_path / "m.onnx"
    calibration = list(torch.randint(96, (3, 2, 20)))
    options = {"precision": "float16", "quantize": "int4", "calibration": calibration}
    exported = export_step(model, path, target="cuda", serving=True, **options)
    assert 0 < exported.report.precision.losses[0].kl < exported.report.quantization.losses[0].kl < 0.1
    feed = {value.name: torch.ones(1, 2, 7, 16, dtype=torch.float16) for value in exported.model.graph.inputs[2:]}
    feed |= {"input_ids": torch.tensor([[5]]), "attention_mask": torch.ones(1, 8, dtype=torch.long)}
    outcome = dry_run(path, feed, feed)
    assert not outcome.fault and not outcome.copies


def test_the_summary_says_what_stayed_in_float32_and_why():
    model = Net(lambda net, x: net.third(net.second(net.first(x).exp())), third=nn.Sequential(nn.Linear(32, 32)))
    exported = narrowed(model, rows(8), keep_float32=["th*"])
    assert "in float32, as a later op would magnify its rounding: first (MatMul, Add)" in exported.report.summary()
    assert "in float32, named in keep_float32: third.0 (MatMul, Add)" in exported.report.summary()
    assert exported.report.precision.half_products == 1


def test_state_is_updated_in_float32():
    def code(net, x):
        net.first.bias.data += net.second(normed(x)).mean((0, 1)) * 1e-5
        return net.first(normed(x))

    model = Net(code)
    exported, before = narrowed(model, x := rows(8)), model.first.bias.detach().clone()
    runner = faithful_runner(exported.model, "cpu")
    runner(x), model(x)
    torch.testing.assert_close(runner.state["first.bias"] - before, model.first.bias - before, rtol=0.02, atol=2e-8)


@pytest.mark.parametrize(
    ("dtype", "options", "message"),
    [
        (torch.float32, {"precision": "half"}, "must be 'float16' or 'bfloat16'"),
        (torch.float16, {"precision": "float16"}, "takes a float32 model"),
        (torch.float32, {"precision": "float16", "keep_float32": "first"}, "a list of the names"),
        (torch.float32, {"precision": "float16", "keep_float32": ["frist"]}, "no such module"),
        (torch.float32, {"keep_float32": ["first"]}, "for a lossy file"),
        (torch.float32, {"precision": "float16", "max_loss": math.nan}, "above zero"),
        (torch.float32, {"precision": "bfloat16", "serving": True, "target": "cpu"}, "no attention op"),
    ],
)
def test_bad_requests_are_refused_and_write_nothing(tmp_path, dtype, options, message):
    with pytest.raises(exporter.InvalidInputError, match=message):
        exporter.export(Net(rms_norm).to(dtype), (rows(2).to(dtype),), tmp_path / "m.onnx", **options)
    assert not list(tmp_path.iterdir())


def many_ops(net, x):
    h = net.first(net.norm(x))
    image = F.interpolate(net.conv(h.mT.unflatten(1, (4, 8))), scale_factor=2, mode="bicubic")
    image = net.batch(F.avg_pool2d(F.pad(F.group_norm(image, 2), (1, 1), value=7.0), 2))
    pairs = torch.einsum("blc,bmc->blm", h, F.gelu(h)).softmax(-1) @ net.second(F.normalize(h, dim=-1))
    attended = F.scaled_dot_product_attention(heads(h), heads(h), heads(pairs))
    others = F.elu(h), F.leaky_relu(h, 3.0), F.softplus(h), F.mish(h), F.hardswish(h), F.selu(h), h.clamp(-1, 9)
    more = h.abs().sqrt(), (h * h + 1).log(), h / (1 + h.abs()), h**3, h.floor(), torch.maximum(h, -h), h.cumsum(-1)
    return image, attended, torch.cat([*others, *more], -1).sum(-1), F.rms_norm(h - h.amax(-1, keepdim=True), (32,))


def test_no_value_passes_its_bound():
    model = Net(many_ops, norm=nn.LayerNorm(32), conv=nn.Conv2d(4, 4, 3, padding=1), batch=nn.BatchNorm2d(4))
    for weight in model.parameters():
        weight.data.normal_()
    graph = exporter.export(model, (rows(8),), dynamic_shapes=LENGTH, target="cpu", verify=False).model
    bounds = analysis.Analysis(graph.graph, {})
    values = {value.name: bounds.range_of(value).peak for node in graph.graph for value in float_outputs(node)}
    assert sum(peak == math.inf for peak in values.values()) < 3
    along_the_weights = (model.first.weight * model.norm.weight).detach().expand(2, 32, 32)
    closest = 0
    for x in (rows(50, 1e6), torch.eye(32).expand(2, 32, 32), along_the_weights, -along_the_weights):
        seen = measure_magnitudes(graph, {"x": x})
        ratios = {name: seen[name].peak / peak for name, peak in values.items() if name in seen}
        assert len(ratios) > 40 and not [name for name, ratio in ratios.items() if ratio > 1.001]
        closest = max(closest, ratios["linear"])
    assert closest > 0.8  # so the bound of a product after a norm is close, too
