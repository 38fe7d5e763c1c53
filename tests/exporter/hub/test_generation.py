import re
import shutil
import wave
from pathlib import Path

import numpy as np
import onnx
import PIL.Image
import pytest
import torch
import transformers

import exporter
from exporter.cli import main
from exporter.generation.decoding import Generator
from exporter.generation.media import read_wav
from exporter.hub.graphs import parts_of
from models import architectures

PROMPTS = ["w10 w20 w30 w40", "w50 w60"]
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
            model.generation_config.update(repetition_penalty=1.5, suppress_tokens=[0, 1])
            model.save_pretrained(folder)
            assert main(["export", str(folder), "-o", str(folder / "onnx"), "--no-verify", *flags]) == 0
        return folder / "onnx", loader.from_pretrained(folder)

    return export


def eager_texts(folder, model, prompts, count):
    side = "right" if model.config.is_encoder_decoder else "left"
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side=side)
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=count, do_sample=False)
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
    ],
)
def test_greedy_decoding_writes_what_eager_does(exported, command, name, loader, flags):
    folder, model = exported(name, loader, *flags)
    (alone,), batch = eager_texts(folder, model, PROMPTS[:1], 20), eager_texts(folder, model, PROMPTS, 20)
    assert command("generate", folder, PROMPTS[0], "-n", 20).out == f"{alone}\n"
    assert command("generate", folder, *PROMPTS, "-n", 20).out == f"[1] {batch[0]}\n[2] {batch[1]}\n"


def test_rows_end_on_their_own(exported):
    folder, _ = exported("mistral", transformers.AutoModelForCausalLM)
    script = iter(torch.tensor([[2, 7], [8, 9], [8, 2], [8, 8]]))
    steps = Generator(folder / "model.onnx").tokens(
        torch.full((2, 3), 5), 9, choose=lambda *_: next(script), end_tokens=[2]
    )
    assert [step.tolist() for step in steps] == [[2, 7], [2, 9], [2, 2]]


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
        (["--chat", "w5"], "no chat template"),
        (["w5", "-n", "0"], "must be at least 1"),
        (["w5 " * 130], "130 tokens, and the model has 128 positions"),
    ],
)
def test_bad_requests(exported, command, arguments, message):
    folder, _ = exported("mistral", transformers.AutoModelForCausalLM)
    assert message in command("generate", folder, *arguments, status=1).err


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


@pytest.mark.parametrize(("width", "rate"), [(1, 16000), (2, 16000), (3, 44100), (4, 8000)])
def test_wav_files_of_any_depth_and_rate(tmp_path, width, rate):
    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 100 * np.arange(rate) / rate)

    numbers = np.round(tone(rate) * 2 ** (8 * width - 1)).astype("<i8") + 128 * (width == 1)
    with wave.open(str(tmp_path / "tone.wav"), "wb") as file:
        file.setparams((2, width, rate, 0, "NONE", ""))
        file.writeframes(numbers.repeat(2).view(np.uint8).reshape(-1, 8)[:, :width].tobytes())
    np.testing.assert_allclose(
        read_wav(str(tmp_path / "tone.wav"), 16000), tone(16000), atol=max(256.0**-width * 2, 1e-6)
    )


@pytest.mark.parametrize("content", [b"", b"RIFF", b"ID3 not a wave at all"])
def test_a_file_that_is_no_wav(tmp_path, content):
    (tmp_path / "bad.wav").write_bytes(content)
    with pytest.raises(exporter.ModelFileError, match=r"as a PCM \.wav file"):
        read_wav(str(tmp_path / "bad.wav"), 16000)


def test_the_examples_in_the_docs(exported, workspace):
    page = Path(__file__).parents[3] / "docs/generation.md"
    folder, model = exported("mistral", transformers.AutoModelForCausalLM)
    shutil.copytree(folder, "smollm2")
    loop, cache_objects = ({"code": code} for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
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
    assert "as an image" in command("generate", "reader.onnx", "--image", "config.json", status=1).err
