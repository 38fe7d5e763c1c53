import io
import json
import re
import shutil
import sys
from pathlib import Path

import onnx
import onnxruntime
import PIL.Image
import pytest
import torch
import transformers

import exporter
from exporter.cli import main
from exporter.generation.decoding import Generator
from exporter.hub.graphs.transformers_graphs import parts_of
from exporter.hub.parts import Choices
from exporter.hub.sources.resolving import resolve
from models import architectures
from tests.checkpoints import word_tokenizer

PROMPTS = ["w10 w20 w30 w40", "w50 w60"]
TEMPLATE = (
    "{% for one in messages %}{{ {'system': 'w3', 'user': 'w4', 'assistant': 'w5'}[one.role] }} {{ one.content }} "
    "{% endfor %}{% if add_generation_prompt %}w5{% endif %}"
)
CACHE = [f"{layer}.{part}" for layer in range(2) for part in ("key", "value")]


@pytest.fixture(scope="module")
def exported(saved, tmp_path_factory):
    """Weights are scaled up: with small ones, a tiny model repeats one token whatever its cache holds."""
    root = tmp_path_factory.mktemp("exported")

    def export(name, loader, *flags):
        folder = root / "".join((name, *flags))
        if not folder.exists():
            model = loader.from_pretrained(shutil.copytree(saved(name), folder))
            model.load_state_dict({key: one * (16 if one.ndim > 1 else 1) for key, one in model.state_dict().items()})
            model.generation_config.update(repetition_penalty=1.5, no_repeat_ngram_size=2, suppress_tokens=[0, 1])
            model.save_pretrained(folder)
            (folder / "chat_template.jinja").write_text(TEMPLATE if name == "mistral" else "")
            assert main(["export", str(folder), "-o", str(folder / "onnx"), "--no-verify", *flags]) == 0
        return folder / "onnx", loader.from_pretrained(folder)

    return export


def eager_texts(folder, model, prompts, count, **search):
    side = "right" if model.config.is_encoder_decoder else "left"
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side=side)
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=count, **{"do_sample": False} | search)
    start = 1 if model.config.is_encoder_decoder else inputs.input_ids.shape[1]
    texts = tokenizer.batch_decode(tokens[:, start:], skip_special_tokens=True)
    assert len(set(texts[0].split())) > 4
    return texts


def test_one_graph_has_the_names_of_the_ecosystem(exported):
    folder, _ = exported("mistral", transformers.AutoModelForCausalLM)
    (path,) = folder.glob("*.onnx")
    graph = onnx.load(path).graph
    inputs = ["input_ids", "attention_mask", "position_ids", *(f"past_key_values.{key}" for key in CACHE)]
    assert [one.name for one in graph.input] == inputs
    assert [one.name for one in graph.output] == ["logits", *(f"present.{key}" for key in CACHE)]


@pytest.mark.parametrize(
    ("name", "loader", "flags"),
    [
        ("mistral", transformers.AutoModelForCausalLM, ()),  # 20 tokens go well past its sliding window
        ("gpt2", transformers.AutoModelForCausalLM, ("--no-cache",)),
        ("bart", transformers.AutoModelForSeq2SeqLM, ()),
        ("bart", transformers.AutoModelForSeq2SeqLM, ("--layout", "hub")),
    ],
)
def test_greedy_and_beam_search_write_what_eager_does(exported, command, name, loader, flags):
    folder, model = exported(name, loader, *flags)
    (alone,), batch = eager_texts(folder, model, PROMPTS[:1], 20), eager_texts(folder, model, PROMPTS, 20)
    assert command("generate", folder, PROMPTS[0], "-n", 20).out == f"{alone}\n"
    assert command("generate", folder, *PROMPTS, "-n", 20).out == f"[1] {batch[0]}\n[2] {batch[1]}\n"
    found = exporter.generate(folder, PROMPTS, max_new_tokens=12, num_beams=3)
    assert [one.text for one in found] == eager_texts(folder, model, PROMPTS, 12, num_beams=3)


def test_each_row_ends_at_its_own_stop_string(exported, command):
    folder, model = exported("mistral", transformers.AutoModelForCausalLM)
    first, second = (text.split() for text in eager_texts(folder, model, PROMPTS, 20))
    stops = [first[2], next(word for word in second[5:] if word not in first[:3])]
    expected = [words[: next(at for at, word in enumerate(words) if word in stops) + 1] for words in (first, second)]
    printed = command("generate", folder, *PROMPTS, "-n", 20, "--stop", stops[0], "--stop", stops[1], "--json")
    assert [one["text"].split() for one in json.loads(printed.out)["results"]] == expected


def test_a_chat_of_several_turns(exported, command, tmp_path):
    folder, model = exported("mistral", transformers.AutoModelForCausalLM)
    turns = [{"role": "user", "content": "w20"}, {"role": "assistant", "content": "w30"}]
    (tmp_path / "chat.json").write_text(json.dumps(turns), encoding="utf-8-sig")
    printed = command("generate", folder, "w40", "--system", "w10", "--messages", tmp_path / "chat.json", "-n", 12)
    assert [printed.out.strip()] == eager_texts(folder, model, ["w3 w10 w4 w20 w5 w30 w4 w40 w5"], 12)
    (tmp_path / "chat.json").write_text('{"role": "user"}')
    assert "must be a list" in command("generate", folder, "--messages", tmp_path / "chat.json", status=1).err


@pytest.mark.parametrize("dash", [[], ["-"]])
def test_a_prompt_from_standard_input(exported, command, monkeypatch, dash):
    folder, model = exported("mistral", transformers.AutoModelForCausalLM)
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"\ufeff{PROMPTS[0]}\r\n"))
    printed = command("generate", folder, *dash, "-n", 12, "--quiet")
    assert [printed.out.strip(), printed.err] == [*eager_texts(folder, model, PROMPTS[:1], 12), ""]


def test_the_checkpoints_sampling_is_used_only_on_request(exported, command, tmp_path):
    folder, model = exported("mistral", transformers.AutoModelForCausalLM)
    folder, sampling = shutil.copytree(folder, tmp_path / "copy"), {"do_sample": True, "temperature": 9.0, "top_k": 7}
    config = folder / "generation_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | sampling))
    printed = command("generate", folder, PROMPTS[0], "-n", 12)
    assert [printed.out.strip()] == eager_texts(folder, model, PROMPTS[:1], 12)
    assert "ignored (do_sample=True, temperature=9.0, top_k=7)" in printed.err
    pieces = []
    exporter.generate(folder, PROMPTS[0], max_new_tokens=12, checkpoint_sampling=True, seed=5, on_text=pieces.append)
    torch.manual_seed(5)
    assert ["".join(pieces)] == eager_texts(folder, model, PROMPTS[:1], 12, **sampling) and len(pieces) > 4


def test_what_lasts_between_steps_is_put_on_the_device_once(exported):
    generator = Generator(exported("bart", transformers.AutoModelForSeq2SeqLM)[0] / "decoder_model.onnx")
    tokens = torch.tensor([[5, 6, 2]])
    cache = generator.start(1, generator.encode({"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}))
    addresses = {name: one.data_ptr() for name, one in cache.context.items()}
    generator.step(cache, tokens, None)
    assert {name: one.data_ptr() for name, one in cache.context.items()} == addresses
    generator.decoder._session.device = torch.device("meta")
    cache = generator.start(1, cache.context)
    assert {one.device.type for one in (cache.own | cache.context).values()} == {"meta"}


def test_sampling_follows_its_seed(exported, command):
    folder, _ = exported("mistral", transformers.AutoModelForCausalLM)
    flags = ["-n", 8, "--temperature", 3, "--top-p", 0.95, "--seed"]
    first, again, other = (command("generate", folder, "w5", *flags, seed).out for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "takes a prompt"),
        (["w5", "--audio", "x.wav"], "takes a prompt, and no other input"),
        ([""], "a prompt is empty"),
        (["w5", "--timestamps"], "writes no timestamps"),
        (["w5", "--translate"], "no languages for --translate"),
        (["w5", "--stop", ""], "string is empty"),
        (["w5", "-n", "0"], "must be at least 1"),
        (["w5 " * 130], "130 tokens, and the model has 128 positions"),
    ],
)
def test_bad_requests(exported, command, arguments, message):
    folder, _ = exported("mistral", transformers.AutoModelForCausalLM)
    assert message in command("generate", folder, *arguments, status=1).err


def test_a_chat_needs_a_template(exported, command):
    folder, _ = exported("bart", transformers.AutoModelForSeq2SeqLM)
    assert "no chat template" in command("generate", folder, "--chat", "w5", status=1).err


def test_a_merged_decoder_holds_its_weights_once_and_validates(exported, command):
    folder, _ = exported("bart", transformers.AutoModelForSeq2SeqLM, "--layout", "hub")
    assert sorted(path.name for path in (folder / "onnx").iterdir()) == [
        "decoder_model_merged.onnx",
        "encoder_model.onnx",
    ]
    merged = onnx.load(folder / "onnx/decoder_model_merged.onnx")
    onnx.checker.check_model(merged, full_check=True)
    weights = [one.raw_data for one in merged.graph.initializer]
    inner = [len(one.raw_data) for branch in merged.graph.node[0].attribute for one in branch.g.initializer]
    assert len(set(weights)) == len(weights) > 10 and max(inner) <= 1024
    assert command("validate", folder.parent, folder).out.count("passed") == 3


def test_a_decoder_refuses_an_empty_cross_attention_cache(exported):
    folder, _ = exported("bart", transformers.AutoModelForSeq2SeqLM)
    session = onnxruntime.InferenceSession(folder / "decoder_model.onnx", providers=["CPUExecutionProvider"])
    feeds = {one.name: torch.zeros(1, 4, 0, 8).numpy() for one in session.get_inputs()}
    feeds |= {
        "input_ids": [[5]],
        "encoder_attention_mask": [[1]],
        "encoder_hidden_states": torch.ones(1, 1, 32).numpy(),
    }
    with pytest.raises(Exception, match="must come from the encoder"):
        session.run(None, feeds)


def test_an_encoder_from_another_export_is_refused(exported, command, tmp_path):
    folder = shutil.copytree(exported("bart", transformers.AutoModelForSeq2SeqLM)[0], tmp_path / "copy")
    encoder = onnx.load(folder / "encoder_model.onnx")
    onnx.helper.set_model_props(encoder, {"onnx_ops.pair": "older"})
    onnx.save(encoder, folder / "encoder_model.onnx")
    assert "different exports" in command("generate", folder, "w5", status=1).err


def test_a_file_that_is_no_decoder(tmp_path):
    exporter.export(torch.nn.ReLU().eval(), (torch.ones(2),), tmp_path / "relu.onnx", verify=False)
    with pytest.raises(exporter.InvalidInputError, match="cannot generate"):
        Generator(tmp_path / "relu.onnx")


def test_a_cache_that_changes_the_logits_is_not_used():
    model = architectures.build("gpt2")

    def reverse_new_tokens(_, args, kwargs):
        return args, kwargs | {"input_ids": kwargs["input_ids"].flip(1)}

    model.register_forward_pre_hook(reverse_new_tokens, with_kwargs=True)
    with pytest.warns(UserWarning, match="without a cache.*other logits"):
        (part,) = parts_of(model)
    assert part.model is model


def test_the_examples_in_the_docs(exported, workspace):
    page = Path(__file__).parents[3] / "docs/generation.md"
    folder, model = exported("mistral", transformers.AutoModelForCausalLM)
    shutil.copytree(folder, "smollm2")
    call, loop, cache_objects = (
        {"code": code} for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    )
    exec(call["code"], call)
    assert [call["result"].text] == eager_texts(folder, model, ["w4 Why is the sky blue? w5"], 20)
    exec(loop["code"], loop)
    expected = model(torch.tensor([loop["tokens"][:-1]])).logits[0, 2:].argmax(-1)
    assert loop["tokens"][3:] == expected.tolist()
    exec(cache_objects["code"], cache_objects)
    expected = cache_objects["model"](torch.tensor([[5, 6, 7, 8, 9]])).logits[:, -1:]
    torch.testing.assert_close(cache_objects["result"]["logits"], expected)


def test_text_from_an_image(saved, workspace, command):
    decoder = architectures.tiny_config(transformers.TrOCRConfig, init_std=0.5)
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        architectures.build("vit").config, decoder
    )
    model = transformers.VisionEncoderDecoderModel(config).eval()
    model.generation_config.update(decoder_start_token_id=1, eos_token_id=2, pad_token_id=0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(saved("gpt2"))
    images = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    for one in (model, tokenizer, images):
        one.save_pretrained("source")
    picture = PIL.Image.radial_gradient("L").convert("RGB")
    picture.save("picture.png")
    command("export", "source", "-o", "reader.onnx", "--no-verify")
    (tokens,) = model.generate(**images(picture, return_tensors="pt"), max_new_tokens=8)
    expected = tokenizer.decode(tokens[1:], skip_special_tokens=True)
    assert command("generate", "reader.onnx", "--image", "picture.png", "-n", 8).out == f"{expected}\n" != "\n"
    both = command("generate", "reader.onnx", "--image", "picture.png", "--image", "picture.png", "-n", 8)
    assert both.out == f"[1] {expected}\n[2] {expected}\n"
    assert "as an image" in command("generate", "reader.onnx", "--image", "config.json", status=1).err


def test_longrope_starts_its_cache_again_where_eager_does(workspace, command):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    settings = {"original_max_position_embeddings": 8, "rope_parameters": rope, "initializer_range": 0.3}
    model = transformers.Phi3ForCausalLM(architectures.tiny_config(transformers.Phi3Config, **settings)).eval()
    model.generation_config.eos_token_id = None
    for saved in (model, word_tokenizer()):
        saved.save_pretrained("source")
    command("export", "source", "-o", "out", "--no-verify")
    for beams in (1, 2):
        expected = model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=14, num_beams=beams)[0, 3:].tolist()
        assert exporter.generate("out", "w5 w6 w7", max_new_tokens=14, num_beams=beams)[0].tokens == expected
    assert json.loads((workspace / "out/genai_config.json").read_text())["model"]["context_length"] == 8


def test_a_model_whose_generate_does_more_than_forward_cannot_generate(workspace):
    config = transformers.XLMConfig(vocab_size=128, emb_dim=16, n_layers=1, n_heads=2, causal=True)
    transformers.XLMWithLMHeadModel(config).save_pretrained("source")
    with pytest.warns(UserWarning, match="cannot generate"):
        assert resolve("source", Choices(cache=False)).generation is None


def test_a_merged_decoder_takes_optimums_empty_cache_of_another_head_size(workspace, command):
    config = transformers.T5Config(vocab_size=128, d_model=16, d_kv=4, d_ff=16, num_layers=1, num_heads=2)
    model = transformers.T5ForConditionalGeneration(config).eval()
    model.generation_config.decoder_start_token_id = 0
    for saved in (model, word_tokenizer()):
        saved.save_pretrained("source")
    command("export", "source", "-o", "out", "--layout", "hub", "--no-verify")
    decoder, states, token = (
        exporter.load("out/onnx/decoder_model_merged.onnx"),
        torch.randn(1, 3, 16),
        torch.tensor([[5]]),
    )
    feeds = {port.name: torch.zeros(1, 2, 3 * (".encoder." in port.name), 8) for port in decoder.interface.inputs}
    feeds |= {"input_ids": token, "encoder_hidden_states": states, "use_cache_branch": torch.tensor([False])}
    got = decoder.run(feeds | {"encoder_attention_mask": torch.ones(1, 3, dtype=torch.long)})["logits"]
    torch.testing.assert_close(got, model(encoder_outputs=(states,), decoder_input_ids=token).logits)
    expected = model.generate(token, max_new_tokens=4)[0, 1:].tolist()
    assert exporter.generate("out", "w5", max_new_tokens=4)[0].tokens == expected
    command("validate", "source", "out")
