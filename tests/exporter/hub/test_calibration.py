import json

import numpy as np
import pytest


def quantization(command, source, *options):
    printed = command("export", source, "-o", "out", "--target", "cpu", "--json", "--no-verify", *options)
    return json.loads(printed.out)["graphs"][-1]["quantization"]


@pytest.mark.parametrize(("name", "samples"), [("llama", "1 given sample"), ("bert", "2 given samples")])
def test_text_goes_through_the_models_tokenizer(command, saved, workspace, name, samples):
    (workspace / "typical.txt").write_bytes("\ufeffw3 w4 w5\r\n\r\nw6 w7\r\n".encode())
    facts = quantization(command, saved(name), "--quantize", "int4", "--calibration", "typical.txt")
    assert facts["calibration"] == samples
    assert facts["widths"]["4"] > 0


def test_tensors_are_split_into_batches(command, saved, workspace):
    np.savez("typical.npz", input_ids=np.arange(60).reshape(6, 10))
    facts = quantization(command, saved("llama"), "--serving", "--quantize", "int8", "--calibration", "typical.npz")
    assert facts["calibration"] == "3 given samples"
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
