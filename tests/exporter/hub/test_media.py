import numpy as np
import PIL.Image
import pytest
import soundfile
import torch
import transformers

import exporter
from exporter.generation.media import read_audio, read_image
from models import architectures
from tests.checkpoints import word_tokenizer


def tone(rate, seconds=1.0, pitch=100):
    return 0.5 * np.sin(2 * np.pi * pitch * np.arange(int(rate * seconds)) / rate)


@pytest.mark.parametrize(
    ("container", "encoding", "rate", "error"),
    [
        ("WAV", "PCM_U8", 16000, 1e-2),
        ("WAV", "PCM_16", 8000, 1e-4),
        ("WAV", "FLOAT", 16000, 1e-6),
        ("WAVEX", "PCM_24", 44100, 1e-4),
        ("FLAC", "PCM_16", 22050, 1e-4),
        ("MP3", "MPEG_LAYER_III", 44100, 2e-2),
    ],
)
def test_audio_of_any_form(tmp_path, container, encoding, rate, error):
    soundfile.write(tmp_path / "tone", np.outer(tone(rate), [1.5, 0.5]), rate, encoding, format=container)
    inner = slice(400, -400)  # resampling rings at the ends
    np.testing.assert_allclose(read_audio(tmp_path / "tone", 16000)[inner], tone(16000)[inner], atol=error)


@pytest.mark.parametrize("content", [b"", b"RIFF", b"no sound at all"])
def test_a_file_that_is_no_audio(tmp_path, content):
    (tmp_path / "bad.wav").write_bytes(content)
    with pytest.raises(exporter.ModelFileError, match="as WAV, FLAC, MP3"):
        read_audio(tmp_path / "bad.wav", 16000)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_a_transparent_picture_lies_on_white(tmp_path, mode):
    picture = PIL.Image.new("RGBA", (2, 1))
    picture.putpixel((0, 0), (0, 0, 0, 255))
    picture.convert(mode).save(tmp_path / "ink.png")
    assert np.array(read_image(tmp_path / "ink.png")).tolist() == [[[0, 0, 0], [255, 255, 255]]]


def test_each_sound_gets_its_transcript_whatever_its_length(workspace, command):
    settings = architectures.TRANSFORMERS["automatic-speech-recognition"]["whisper"] | {"max_source_positions": 50}
    config = architectures.tiny_config(transformers.WhisperConfig, **settings, init_std=0.3, max_target_positions=24)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.generation_config = transformers.GenerationConfig(
        decoder_start_token_id=1,
        eos_token_id=2,
        pad_token_id=2,
        no_timestamps_token_id=76,
        lang_to_id={"<|en|>": 70, "<|de|>": 71},
        task_to_id={"transcribe": 72, "translate": 73},
        is_multilingual=True,
    )
    extractor = transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1)
    for one in (model, extractor, word_tokenizer()):
        one.save_pretrained("source")
    command("export", "source", "-o", "out", "--no-verify")
    sounds = {"short.wav": tone(16000, 0.7), "long.wav": tone(16000, 2.5, 900)}
    for name, samples in sounds.items():
        soundfile.write(name, samples, 16000, "FLOAT")
    results = exporter.generate("out", audio=list(sounds), timestamps=True, translate=True)
    for samples, result in zip(sounds.values(), results, strict=True):
        whole = {"truncation": False, "padding": "longest"} if len(samples) > 16000 else {}
        inputs = extractor(samples.astype("f"), sampling_rate=16000, return_tensors="pt", **whole)
        options = {"task": "translate", "return_timestamps": True, "return_segments": True, "max_new_tokens": 20}
        (segments,) = model.generate(**inputs, **options)["segments"]
        assert result.tokens == torch.cat([one["tokens"] for one in segments]).tolist()
        assert [one.end for one in result.segments] == pytest.approx([float(one["end"]) for one in segments])
    lines = command("generate", "--audio", "short.wav", "long.wav", "out", "--timestamps").out.splitlines()
    assert lines[0].startswith("[1] [00:00.") and lines[-1].startswith("[2] [00:0")


@pytest.mark.parametrize("suffix", ["png", "tiff", "pgm"])
def test_a_picture_of_16_bits_keeps_its_range(tmp_path, suffix):
    PIL.Image.fromarray(np.array([[0, 257, 32896, 65535]], np.uint16)).save(tmp_path / f"a.{suffix}")
    assert np.asarray(read_image(tmp_path / f"a.{suffix}")).tolist() == [[[level] * 3 for level in (0, 1, 128, 255)]]
    PIL.Image.fromarray(np.full((1, 1), 0.5, np.float32)).save(tmp_path / "float.tiff")
    with pytest.raises(exporter.ModelFileError, match="no known range"):
        read_image(tmp_path / "float.tiff")
