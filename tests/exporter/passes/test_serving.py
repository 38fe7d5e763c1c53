import pytest
import torch

import exporter
from exporter.generation.decoding import Generator
from exporter.passes.attention.masks import MaskProver
from tests.exporter.decoders import VOCABULARY, decoder, export_step


def attentions(exported):
    return [node for node in exported.model.graph if node.op_type == "GroupQueryAttention"]


def greedy(model, prompt, count):
    tokens = torch.tensor([prompt])
    for _ in range(count):
        tokens = torch.cat([tokens, model(tokens).logits[:, -1:].argmax(-1)], 1)
    return tokens[0, len(prompt) :].tolist()


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    model, path = decoder("llama", tie_word_embeddings=True), tmp_path_factory.mktemp("serving") / "model.onnx"
    return model, export_step(model, path, target="cpu", serving=True), path


def run(path, mask, cached=0):
    mask = torch.tensor(mask)
    cache = {
        f"past_key_values.{layer}.{kind}": torch.zeros(len(mask), 2, cached, 16)
        for layer in range(2)
        for kind in ("key", "value")
    }
    tokens = torch.full_like(mask[:, cached:], 5)
    return exporter.load(path, "cpu")(input_ids=tokens, attention_mask=mask, **cache)


def test_the_file_has_the_inputs_that_a_server_feeds_and_the_last_logits(llama):
    _, exported, path = llama
    names = [value.name for value in exported.model.graph.inputs]
    assert names[:3] == ["input_ids", "attention_mask", "past_key_values.0.key"]
    assert run(path, [[1, 1, 1]])["logits"].shape == (1, 1, VOCABULARY)
    for node in attentions(exported):
        assert node.inputs[1:3] == (None, None)
        assert len(node.inputs) == 9


@pytest.mark.parametrize("prompts", [[[5, 9, 17]], [[5, 9, 17, 33, 8], [7], [40, 41, 42]]])
@pytest.mark.parametrize("side", ["left", "right"])
def test_greedy_decoding_gives_eagers_tokens(llama, prompts, side):
    model, _, path = llama
    padded = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, prompts)), batch_first=True, padding_side=side)
    tokens = torch.stack(list(Generator(path, "cpu").tokens(padded, 12, mask=(padded > 0).long())), 1)
    assert tokens.tolist() == [greedy(model, prompt, 12) for prompt in prompts]


@pytest.mark.parametrize(
    ("mask", "cached", "condition"),
    [
        ([[1, 0, 1]], 0, "padding only"),
        ([[1, 1], [0, 0]], 0, "padding only"),
        ([[1, 2, 1]], 0, "padding only"),
        ([[1, 1, 1, 0]], 2, "padding only"),
        ([[1, 1, 0]], 2, "padding only"),
        ([[1, 1, 1], [1, 1, 1]], 1, "one row or one new token"),
        ([[1] * 65], 0, "at most 64 tokens"),
    ],
)
def test_what_the_file_gives_up_is_refused(llama, mask, cached, condition):
    with pytest.raises(exporter.OnnxOpsError, match=condition):
        run(llama[2], mask, cached)


WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
SCALED_ROPE = {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "rope_theta": 1e4}}


@pytest.mark.parametrize(
    ("kind", "target", "settings", "products"),
    [
        ("qwen3", "cuda", SCALED_ROPE, 5),
        ("gemma3_text", "cuda", WINDOWS, 5),
        ("phi", "cpu", {"head_dim": 32, "hidden_size": 128}, 4),
        pytest.param("gemma2", "cpu", WINDOWS | {"attn_logit_softcapping": 0.5}, 4, marks=pytest.mark.sweep),
        pytest.param("phi3", "cuda", {}, 4, marks=pytest.mark.sweep),
        ("gemma", "cpu", {}, 4),
        pytest.param("qwen2", "cpu", {}, 4, marks=pytest.mark.sweep),
        pytest.param("mistral", "cpu", {"sliding_window": 5}, 4, marks=pytest.mark.sweep),
    ],
)
def test_other_decoders_get_the_same_forms(kind, target, settings, products):
    model = decoder(kind, torch.float16 if target == "cuda" else torch.float32, **settings)
    exported = export_step(model, target=target, serving=True)
    assert exported.report.validation.passed
    assert [node.attributes.get_int("do_rotary") for node in attentions(exported)] == [1, 1]
    assert sum(node.op_type == "MatMul" for node in exported.model.graph) == 2 * products + 1
    assert target == "cpu" or not exported.report.placement.copies


@pytest.mark.parametrize("kind", ["gpt2", pytest.param("cohere", marks=pytest.mark.sweep)])
def test_positions_that_the_op_cannot_apply_come_from_the_lengths(kind):
    exported = export_step(decoder(kind, num_hidden_layers=1), target="cpu", serving=True)
    assert exported.report.validation.passed
    assert "position_ids" not in [value.name for value in exported.model.graph.inputs]


def test_validation_catches_a_wrong_window(monkeypatch):
    monkeypatch.setattr(MaskProver, "window_of", lambda *_: 6)
    with pytest.raises(exporter.ValidationError, match="logits"):
        export_step(decoder("mistral", sliding_window=5, num_hidden_layers=1), target="cpu", serving=True)


def test_an_attention_with_a_bias_of_its_own_is_refused():
    with pytest.raises(exporter.UnsupportedError, match="export it without serving"):
        export_step(decoder("bloom", num_hidden_layers=1), target="cpu", serving=True)


def test_a_model_that_is_no_decoder_is_refused():
    with pytest.raises(exporter.UnsupportedError, match="it takes a decoder"):
        exporter.export(torch.nn.Linear(2, 2).eval(), (torch.ones(2),), target="cpu", serving=True)


def test_the_portable_target_is_refused():
    with pytest.raises(exporter.InvalidInputError, match="cpu or cuda"):
        exporter.export(torch.nn.Linear(2, 2).eval(), (torch.ones(2),), serving=True)


def test_a_step_on_cuda_costs_13_launches_a_layer_and_no_copy(dry_run, tmp_path):
    launches = []
    for layers in (1, 2):
        model, path = decoder("llama", torch.float16, num_hidden_layers=layers), tmp_path / f"{layers}.onnx"
        graph = export_step(model, path, target="cuda", serving=True, verify=False).model.graph
        feed = {value.name: torch.ones(1, 2, 7, 16, dtype=torch.float16) for value in graph.inputs[2:]}
        feed |= {"input_ids": torch.tensor([[5]]), "attention_mask": torch.ones(1, 8, dtype=torch.long)}
        outcome = dry_run(path, feed, feed)
        assert not outcome.fault and not outcome.copies
        launches.append(len(outcome.launches))
    assert launches[1] - launches[0] <= 13
