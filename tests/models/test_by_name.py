"""Real models through the command, as a user exports them. The first run downloads 3.5 GB."""

import wave

import numpy as np
import onnx
import pytest
import torch
import transformers

from exporter.cli import main
from exporter.generation.media import read_wav
from exporter.generation.text_generator import Request, TextGenerator
from models import zoo

pytestmark = pytest.mark.sweep

GPT2, SMOLLM2 = zoo.ZOO["gpt2"].repository, zoo.ZOO["smollm2"].repository
T5, WHISPER = "google-t5/t5-small", "openai/whisper-tiny"
OTHERS = [
    *(zoo.ZOO[name].repository for name in ("minilm", "bert", "resnet50", "vit")),
    "facebook/wav2vec2-base-960h",
    "facebook/detr-resnet-50",
    "facebook/dinov2-small",
    "FacebookAI/roberta-base",
    "timm/resnet18.a1_in1k",
]


def export(name, folder):
    assert main(["export", name, "-o", str(folder)]) == 0
    for path in folder.glob("*.onnx"):
        onnx.checker.check_model(path, full_check=True)


def assert_same_tokens(writer, request, expected, end):
    """Rows are compared up to their end token, since what pads a finished row is a matter of convention."""
    for ours, theirs in zip(torch.stack(list(writer.tokens(request)), 1).tolist(), expected.tolist(), strict=True):
        length = theirs.index(end) + 1 if end in theirs else 64
        assert ours[:length] == theirs[:length]
        print(f"{length} tokens agree: {writer.text_of(ours)!r}")


@pytest.mark.parametrize("name", OTHERS)
def test_exports_and_validates(name, tmp_path):
    export(name, tmp_path)
    assert (tmp_path / "config.json").is_file()


@pytest.mark.parametrize("name", [GPT2, SMOLLM2])
def test_a_decoder_gives_eagers_tokens(name, tmp_path):
    export(name, tmp_path)
    writer, model = (
        TextGenerator(tmp_path),
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    for prompts in (["The history of the bicycle begins"], ["Once", "A list of the planets, nearest the Sun first:"]):
        inputs = tokenizer(prompts, padding=True, return_tensors="pt")
        expected = model.generate(**inputs, max_new_tokens=64, do_sample=False)[:, inputs.input_ids.shape[1] :]
        assert_same_tokens(writer, Request(prompts), expected, tokenizer.eos_token_id)


def test_t5_gives_eagers_tokens(tmp_path):
    export(T5, tmp_path)
    prompts = [
        "translate English to German: The house is wonderful, and its garden is large.",
        "translate English to French: Thanks.",
    ]
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(T5),
        transformers.AutoModelForSeq2SeqLM.from_pretrained(T5),
    )
    expected = model.generate(**tokenizer(prompts, padding=True, return_tensors="pt"), max_new_tokens=64)
    assert_same_tokens(TextGenerator(tmp_path), Request(prompts), expected[:, 1:], tokenizer.eos_token_id)


def test_whisper_gives_eagers_tokens(tmp_path):
    export(WHISPER, tmp_path)
    time, path = np.arange(64000) / 16000, str(tmp_path / "siren.wav")
    with wave.open(path, "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes((9000 * np.sin(3000 * time + 200 * np.sin(9 * time))).astype("<i2").tobytes())
    processor = transformers.AutoProcessor.from_pretrained(WHISPER)
    inputs = processor(read_wav(path, 16000), sampling_rate=16000, return_tensors="pt")
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER)
    expected = model.generate(**inputs, max_new_tokens=64, return_dict_in_generate=True).sequences[:, 4:]
    assert_same_tokens(TextGenerator(tmp_path), Request(audio=path), expected, processor.tokenizer.eos_token_id)
