import json

import numpy as np
import pytest
import transformers
from PIL import Image

from models import zoo


def quantization(command, source, *options):
    printed = command("export", source, "-o", "out", "--target", "cpu", "--json", "--no-verify", *options)
    return json.loads(printed.out)["graphs"][-1]["quantization"]


@pytest.mark.parametrize(("name", "samples"), [("llama", "1 given sample"), ("bert", "1 given sample")])
def test_text_goes_through_the_models_tokenizer(command, saved, workspace, name, samples):
    (workspace / "typical.txt").write_bytes("\ufeffw3 w4 w5\r\n\r\nw6 w7\r\n".encode())
    facts = quantization(command, saved(name), "--quantize", "int4", "--calibration", "typical.txt")
    assert facts["calibration"] == samples
    assert facts["widths"]["4"] > 0


def test_tensors_are_split_into_batches(command, saved, workspace):
    np.savez("typical.npz", input_ids=np.arange(60).reshape(6, 10))
    facts = quantization(command, saved("llama"), "--serving", "--quantize", "int8", "--calibration", "typical.npz")
    assert facts["calibration"] == "2 given samples"
    assert (workspace / "out/genai_config.json").is_file()


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"\n", "the file is empty"), ("w3".encode("utf-16"), "as UTF-8 text"), (None, "cannot read")],
)
def test_text_that_cannot_be_read_is_refused(command, saved, workspace, content, message):
    if content is not None:
        (workspace / "typical.txt").write_bytes(content)
    options = "--quantize", "int4", "--calibration", "typical.txt"
    assert message in command("export", saved("llama"), "-o", "out", *options, status=1).err
    assert not (workspace / "out").exists()


@pytest.fixture
def resnet(workspace):
    zoo.load("resnet50", tiny=True).model.save_pretrained("resnet")
    transformers.ConvNextImageProcessor(size={"shortest_edge": 32}).save_pretrained("resnet")
    (workspace / "photos/more").mkdir(parents=True)
    return "resnet"


def test_a_folder_of_images_goes_through_the_models_processor(command, resnet, workspace):
    pixels = np.random.default_rng(0).integers(256, size=(8, 40, 50, 3), dtype=np.uint8)
    for place, (mode, name) in enumerate(
        [("RGB", "a.JPG"), ("L", "b.png"), ("RGBA", "more/c.png"), ("P", "d.gif")] * 2
    ):
        Image.fromarray(pixels[place]).convert(mode).save(workspace / "photos" / name.replace(".", f"{place}."))
    for stray in ("labels.txt", "._a0.JPG"):
        (workspace / "photos" / stray).write_text("no image")
    options = "--quantize", "int8", "--calibration", "photos", "--max-loss", "0.01", "--json"
    facts = json.loads(command("export", resnet, "-o", "out", *options).out)["graphs"][0]["quantization"]
    assert facts["calibration"] == "3 given samples"  # of two images each
    assert (facts["measured_on"], facts["budget"]) == ("1 calibration sample held back from the fit", 0.01)


def test_a_folder_without_good_images_is_refused(command, resnet, workspace):
    arguments = "export", resnet, "-o", "out", "--quantize", "int8", "--calibration", "photos"
    assert "holds no images" in command(*arguments, status=1).err
    (workspace / "photos/cut.png").write_bytes(b"\x89PNG\r\n")
    assert "cut.png as an image" in command(*arguments, status=1).err
    assert not (workspace / "out").exists()


def test_a_budget_is_not_measured_on_the_commands_own_example(command, resnet):
    printed = command("export", resnet, "-o", "out", "--precision", "float16", "--max-loss", "0.01", status=1)
    assert "needs real inputs" in printed.err


def test_a_half_dtype_is_mixed_precision_with_half_ports(command, saved, workspace):
    options = "--dtype", "float16", "--target", "cuda", "--keep-float32", "lm_head", "--json", "--no-verify"
    (graph,) = json.loads(command("export", saved("llama"), "-o", "out", *options).out)["graphs"]
    assert {port["dtype"] for port in graph["inputs"] + graph["outputs"]} == {"int64", "float16"}
    assert "model.lm_head" in graph["precision"]["kept"]["named in keep_float32"]
