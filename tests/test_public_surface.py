"""What programs and stored files may rely on. Additions are welcome here; a removal or a change breaks users."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import exporter
import onnx_ops
from exporter.cli import build_parser

CAPTURE = "kwargs=None, dynamic_shapes=None, dynamic_axes=None, input_names=None, output_names=None"
LOWERING = "opset_version=None, custom_translation_table=None"
FUNCTIONS = {
    "export": f"(model, args=(), f=None, *, {CAPTURE}, {LOWERING}, "
    "external_data=None, optimize=True, verify=True, target='portable', "
    "outputs=None, serving=False, precision=None, quantize=None, calibration=None, max_loss=None, keep_float32=(), "
    "more_inputs=(), guards=True, source_metadata=None, **others)",
    "coverage": f"(model, args=(), *, {CAPTURE}, {LOWERING}, target='portable')",
    "generate": "(model, prompts=(), *, chat=False, system=None, messages=None, audio=(), image=(), language=None, "
    "translate=False, timestamps=False, max_new_tokens=None, stop=(), num_beams=None, temperature=None, top_k=None, "
    "top_p=None, seed=None, checkpoint_sampling=False, on_text=None, provider='auto', trust_remote_code=False)",
    "load": "(path, provider='auto')",
    "placement": "(path)",
    "profile": "(files, inputs=None, *, sizes=None, against=None, threads=None, provider='auto', seconds=2.0)",
    "validate": "(model, path, args=(), provider='auto', *, kwargs=None, rtol=None, atol=None, more_inputs=())",
}
ERRORS = ["CaptureError", "InvalidInputError", "ModelFileError", "ProviderError", "UnsupportedError", "ValidationError"]
SOURCE = "source --task --dtype --inputs --size --static --dynamic --no-cache --revision --trust-remote-code --weights"
FLAGS = {
    "export": f"{SOURCE} -o --output --layout --target --serving --opset --external-data --no-optimize --no-verify "
    "--no-guards --source-metadata --no-source-metadata --quantize --calibration --outputs "
    "-v --verbose --precision --max-loss --keep-float32",
    "validate": f"{SOURCE} model --provider --rtol --atol --text --image",
    "run": "model inputs -o --output --provider --text --image --trust-remote-code",
    "generate": "model prompts -p --prompt --chat --audio --language --image -n --max-new-tokens "
    "--temperature --top-k --top-p --seed --trust-remote-code --provider "
    "--system --messages --translate --timestamps --stop --num-beams --checkpoint-sampling",
    "coverage": f"{SOURCE} -o --output --format -k --target --opset",
    "placement": "model",
    "profile": "files --inputs --size --text --image --trust-remote-code --against --threads --seconds --provider "
    "-o --output",
}


def test_the_names():
    assert set(exporter.__all__) == {*FUNCTIONS, *ERRORS, "OnnxOpsError", "ExportedModel"}
    assert all(issubclass(getattr(exporter, name), exporter.OnnxOpsError) for name in ERRORS)
    assert re.fullmatch(r"\d+\.\d+\.\d+", exporter.__version__)
    assert onnx_ops.__all__ == ["translation_table"]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_signatures(name):
    parameters = inspect.signature(getattr(exporter, name)).parameters.values()
    assert str(inspect.Signature([one.replace(annotation=one.empty) for one in parameters])) == FUNCTIONS[name]


def test_the_attributes_of_results(tmp_path):
    model, args, path = torch.nn.Linear(2, 2).eval(), (torch.ones(2, 2),), tmp_path / "model.onnx"
    exported = exporter.export(model, args, path)
    for result, attributes in [
        (exported, "initialize_inference_session model model_proto optimize release report reset save"),
        (
            exported.report,
            "dropped notes placement program quantization seconds size summary target to_dict validation",
        ),
        (exporter.load(path), "provider reset run state"),
        (exporter.validate(model, path, args), "blame largest_error notes passed provider status summary to_dict"),
        (exporter.coverage(model, args), "complete ops problems render save summary to_dict"),
        (profile := exporter.profile(path, seconds=0), "eager files notes save summary to_dict"),
        (profile.files[0], "by latency peak_bytes"),
        (exporter.placement(path), "copies findings loads summary to_dict"),
    ]:
        assert set(attributes.split()) <= set(dir(result))
    options = ["f", "external_data", "include_initializers", "keep_initializers_as_inputs"]
    assert list(inspect.signature(exported.save).parameters) == options


def test_the_commands():
    commands = build_parser()._subparsers._group_actions[0].choices
    found = {
        name: {flag for action in parser._actions for flag in action.option_strings or [action.dest]} - {"-h", "--help"}
        for name, parser in commands.items()
    }
    assert found == {name: {*flags.split(), "--json", "-q", "--quiet"} for name, flags in FLAGS.items()}


def test_a_model_stored_in_format_1_still_runs():
    """It was exported from `total += x.add_(1).sum(0); return {"total": total * scale, "rows": x.shape[0]}`."""
    model, x = exporter.load(Path(__file__).with_name("stored") / "format_1.onnx"), torch.zeros(3, 2)
    results = [model(x, scale=2.0) for _ in range(2)]
    assert [(result["total"].tolist(), result["rows"]) for result in results] == [([6, 6], 3), ([18, 18], 3)]
    assert x.unique().tolist() == [2]


def test_the_op_library_stands_alone():
    check = "import sys, onnx_ops; onnx_ops.translation_table(); sys.exit('exporter' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], cwd=Path(__file__).parents[1]).returncode == 0
