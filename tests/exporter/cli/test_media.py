import json

import pytest
import torch
import transformers
from PIL import Image

from exporter.cli import main
from tests.checkpoints import word_tokenizer

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
LABELS = {"id2label": {0: "cat", 1: "dog", 2: "eel"}, "initializer_range": 0.5}


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def export(capsys):
    def run(model, processor, *options):
        model.eval().save_pretrained("checkpoint")
        processor.save_pretrained("checkpoint")
        assert main(["export", "checkpoint", "-o", "out", "--no-verify", "-q", *options]) == 0
        capsys.readouterr()

    return run


def assert_labels(data, logits):
    for row, scores in zip(data["labels"], logits.softmax(-1), strict=True):
        assert [entry["label"] for entry in row] == [
            LABELS["id2label"][at] for at in scores.argsort(descending=True).tolist()
        ]
        assert [entry["score"] for entry in row] == pytest.approx(sorted(scores.tolist(), reverse=True), abs=1e-4)


@pytest.mark.parametrize("options", [[], ["--static"]])
def test_texts_get_the_labels_of_the_model(options, export, capsys):
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=128, **SIZES, **LABELS))
    export(model, tokenizer := word_tokenizer(), *options)
    texts = ["w5 w6 w7", "w9"]
    assert main(["run", "out", "--text", texts[0], "--text", texts[1], "--json"]) == 0
    assert_labels(
        json.loads(capsys.readouterr().out), model(**tokenizer(texts, padding=True, return_tensors="pt")).logits
    )


def test_an_image_gets_its_labels_and_is_profiled(export, capsys):
    model = transformers.ViTForImageClassification(
        transformers.ViTConfig(image_size=16, patch_size=8, **SIZES, **LABELS)
    )
    export(model, processor := transformers.ViTImageProcessor(size={"height": 16, "width": 16}))
    (image := Image.effect_noise((30, 20), 60).convert("RGB")).save("photo.png")
    assert main(["run", "out", "--image", "photo.png", "--json"]) == 0
    assert_labels(json.loads(capsys.readouterr().out), model(**processor(image, return_tensors="pt")).logits)
    assert main(["profile", "out", "--image", "photo.png", "--image", "photo.png", "--seconds", "0"]) == 0
    assert "pixel_values float32[2, 3, 16, 16]" in capsys.readouterr().out
    assert main(["run", "out", "--image", "out/config.json"]) == 1
    assert "as an image" in capsys.readouterr().err


def test_a_decoder_starts_from_an_empty_cache(export, capsys):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=128, **SIZES))
    export(model, tokenizer := word_tokenizer())
    assert main(["run", "out", "--text", "w5 w6", "--json"]) == 0
    data = json.loads(capsys.readouterr().out)
    expected = model(tokenizer("w5 w6", return_tensors="pt")["input_ids"]).logits
    torch.testing.assert_close(torch.tensor(data["outputs"][0]["values"]), expected)
    assert "labels" not in data
    sizes = ["--size", "past_sequence_length=9", "--size", "sequence_length=1"]
    assert main(["profile", "out", *sizes, "--seconds", "0", "--against", "checkpoint"]) == 0
    assert "attention_mask int64[1, 10]" in capsys.readouterr().out
