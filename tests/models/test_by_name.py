"""Real models through the command, as a user exports them. The first run downloads 3.5 GB."""

import subprocess

import onnx
import pytest
import torch
import transformers

import exporter
from exporter.cli import main
from exporter.generation.media import read_audio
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


def export(name, folder, *flags):
    assert main(["export", name, "-o", str(folder), *flags]) == 0
    for path in folder.rglob("*.onnx"):
        onnx.checker.check_model(path, full_check=True)


def assert_same_tokens(results, expected, end):
    """Rows are compared up to their end token, since what pads a finished row is a matter of convention."""
    for ours, theirs in zip(results, expected.tolist(), strict=True):
        assert ours.tokens == theirs[: theirs.index(end) + 1 if end in theirs else None]
        print(f"{len(ours.tokens)} tokens agree: {ours.text!r}")


@pytest.mark.parametrize("name", OTHERS)
def test_exports_and_validates(name, tmp_path):
    export(name, tmp_path)
    assert (tmp_path / "config.json").is_file()


@pytest.mark.parametrize("name", [GPT2, SMOLLM2])
def test_a_decoder_gives_eagers_tokens(name, tmp_path):
    export(name, tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    for prompts in (["The history of the bicycle begins"], ["Once", "A list of the planets, nearest the Sun first:"]):
        inputs = tokenizer(prompts, padding=True, return_tensors="pt")
        for beams in (1, 4):
            expected = model.generate(**inputs, max_new_tokens=64, do_sample=False, num_beams=beams)
            results = exporter.generate(tmp_path, prompts, num_beams=beams)
            assert_same_tokens(results, expected[:, inputs.input_ids.shape[1] :], tokenizer.eos_token_id)


@pytest.mark.parametrize("layout", ["default", "hub"])
def test_t5_gives_eagers_tokens(tmp_path, layout):
    export(T5, tmp_path, "--layout", layout)
    prompts = [
        "translate English to German: The house is wonderful, and its garden is large.",
        "translate English to French: Thanks.",
    ]
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(T5),
        transformers.AutoModelForSeq2SeqLM.from_pretrained(T5),
    )
    for beams in (1, 4):
        inputs = tokenizer(prompts, padding=True, return_tensors="pt")
        expected = model.generate(**inputs, max_new_tokens=64, num_beams=beams)
        results = exporter.generate(tmp_path, prompts, num_beams=beams)
        assert_same_tokens(results, expected[:, 1:], tokenizer.eos_token_id)


@pytest.mark.parametrize("layout", ["default", "hub"])
def test_whisper_gives_eagers_tokens_and_timestamps(tmp_path, layout):
    """Needs espeak-ng."""
    export(WHISPER, tmp_path, "--layout", layout, *(["--no-verify"] if layout == "hub" else []))
    processor = transformers.AutoProcessor.from_pretrained(WHISPER)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER)

    def spoken(text, voice):
        subprocess.run(["espeak-ng", "-v", voice, "-w", path := tmp_path / f"{voice}.wav", text], check=True)
        samples = read_audio(path, 16000)
        whole = {"truncation": False, "padding": "longest"} if len(samples) > 30 * 16000 else {}
        return path, processor(samples, sampling_rate=16000, return_tensors="pt", **whole)

    path, inputs = spoken("Guten Morgen. Heute ist das Wetter sehr schön.", "de")
    for task, beams in [("transcribe", 1), ("translate", 1), ("transcribe", 3)]:
        expected = model.generate(**inputs, max_new_tokens=64, task=task, num_beams=beams)
        assert_same_tokens(
            exporter.generate(tmp_path, audio=path, translate=task == "translate", num_beams=beams), expected, None
        )
    path, inputs = spoken(
        " ".join(f"On day {day} the train leaves at {day + 3} in the evening." for day in range(1, 23)), "en"
    )
    assert inputs.input_features.shape[-1] > 6000  # a minute
    (expected,) = model.generate(**inputs, return_timestamps=True, return_segments=True)["segments"]
    (result,) = exporter.generate(tmp_path, audio=path, timestamps=True)
    assert result.tokens == [token for one in expected for token in one["tokens"].tolist()]
    times = [float(one[edge]) for one in expected for edge in ("start", "end")]
    assert [time for one in result.segments for time in (one.start, one.end)] == pytest.approx(times)
    print(f"{len(result.tokens)} tokens and {len(expected)} segments agree, to {times[-1]} s: {result.text!r}")
