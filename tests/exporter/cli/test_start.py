"""What a command imports, and the time that it reports."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from exporter.cli import main
from exporter.hub.sources.checkpoints import Checkpoint
from exporter.reports.stopwatch import Stopwatch, describe_stages
from models import zoo
from tests.checkpoints import word_tokenizer

ROOT = Path(__file__).parents[3]


def test_stages_that_were_timed_elsewhere_are_not_counted_twice(monkeypatch):
    monkeypatch.setattr("time.perf_counter", iter([0, 2, 9]).__next__)
    stopwatch = Stopwatch()
    stopwatch.finish("loading")
    stopwatch.include({"capturing": 0.01, "saving": 1, "validating": 4})
    stopwatch.finish("saving")
    monkeypatch.undo()
    assert describe_stages(stopwatch.stages) == "9.0 s: loading 2.0, saving 3.0, validating 4.0"


def test_the_summary_ends_with_the_time_and_is_longer_if_verbose(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("moving.py").write_text(
        "import torch\ndef build():\n    return lambda x: -x.to('cpu', copy=True), (torch.ones(2),)"
    )
    for flags in ([], ["--verbose"]):
        assert main(["export", "moving.py:build", "-o", "m.onnx", *flags]) == 0
        titles = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
        assert (titles[-1], "Time" in titles) == ("Took", False)
        assert ("Dropped" in titles) == ("Placement" in titles) == bool(flags)


@pytest.mark.parametrize(
    ("files", "runs_own_code", "unused"),
    [
        ({"config.json": {}}, False, "peft torchao"),
        ({"config.json": {}, "modules.json": []}, False, "peft torchao timm"),
        ({"config.json": {"vision_config": {}}, "modules.json": []}, False, "peft torchao"),
        ({"config.json": {}}, True, ""),
        ({"config.json": {"text_config": {"quantization_config": {}}}}, False, ""),
        ({"config.json": {}, "adapter_config.json": {}}, False, ""),
        ({"model_index.json": {}}, False, ""),
    ],
)
def test_only_what_a_checkpoint_cannot_need_is_hidden(files, runs_own_code, unused, tmp_path):
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    assert list(Checkpoint.open(str(tmp_path)).unused_packages(runs_own_code)) == unused.split()


def test_placement_does_not_import_torch():
    code = "import sys; from exporter.cli import main; main(); sys.exit('torch' in sys.modules)"
    command = [sys.executable, "-c", code, "placement", "tests/stored/format_1.onnx"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stdout[:5]) == (0, "CUDA:")


def test_an_embedder_exports_in_a_process_that_hides_packages(tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    zoo.load("minilm", tiny=True).model.save_pretrained(tmp_path / "bert")
    word_tokenizer().save_pretrained(tmp_path / "bert")
    model = SentenceTransformer(
        modules=[modules.Transformer(str(tmp_path / "bert")), modules.Pooling(32)], device="cpu"
    )
    model.save(str(tmp_path / "source"), create_model_card=False)
    command = [sys.executable, "-m", "exporter", "export", tmp_path / "source", "-o", tmp_path / "out"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, "sentence_embedding: float32" in result.stdout) == (0, True), result.stderr
