import http.server
import json
import shutil
import sys
import threading

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import exporter
from exporter.files.reading import read_model
from exporter.graph.origin import Origin
from exporter.hub.graphs.transformers_graphs import parts_of
from exporter.hub.parts import Choices, Part
from exporter.hub.sources.checkpoints import Checkpoint
from exporter.hub.sources.missing_weights import MissingWeights
from exporter.hub.sources.resolving import resolve
from models import architectures

TEXT = {0: "batch_size", 1: "sequence_length"}


def test_a_folder_exports_with_its_config_and_tokenizer(workspace, command, saved):
    printed = command("export", saved("bert"), "-o", "out")
    assert "BertForMaskedLM, fill-mask" in printed.err and "validating" in printed.err
    assert "input_ids" in printed.out and "logits" in printed.out
    inputs = transformers.AutoTokenizer.from_pretrained("out")(["w5 w6 w7", "w9"], padding=True, return_tensors="pt")
    expected = transformers.AutoModelForMaskedLM.from_pretrained(saved("bert"))(**inputs).logits
    torch.testing.assert_close(exporter.load("out/model.onnx")(**inputs)["logits"], expected)
    assert transformers.AutoConfig.from_pretrained("out").architectures == ["BertForMaskedLM"]


def test_half_precision_keeps_the_float32_modules_of_transformers(workspace, command, saved):
    command("export", saved("t5"), "-o", "out", "--dtype", "float16", "--target", "cuda", "--no-cache", "--no-verify")
    products = (node for node in read_model("out/model.onnx").graph if node.op_type in ("MatMul", "Gemm"))
    dtypes = {(Origin.of(node).module.rpartition(".")[2], node.inputs[1].dtype.name) for node in products}
    assert {("wi", "FLOAT16"), ("wo", "FLOAT")} <= dtypes and ("wo", "FLOAT16") not in dtypes
    assert transformers.AutoConfig.from_pretrained("out").dtype == torch.float16


def test_no_file_beside_the_model_is_ever_replaced(workspace, command, saved):
    (workspace / "config.json").write_text("mine")
    for name, folder in [("vit", "net.files"), ("vit", "net.files"), ("dinov2", "net.files.2")]:
        assert f"in {folder}," in command("export", saved(name), "-o", "net.onnx", "--no-verify").out
        assert transformers.AutoConfig.from_pretrained(folder).model_type == name
    assert (workspace / "config.json").read_text() == "mine"
    assert transformers.AutoConfig.from_pretrained("net.files").model_type == "vit"


def test_another_task_needs_its_weights(saved):
    with pytest.raises(exporter.InvalidInputError, match=r"no weights for .*'classifier.weight'"):
        resolve(saved("bert"), Choices(task="text-classification"))
    (part,) = resolve(saved("bert"), Choices(task="feature-extraction", dtype=torch.float16)).parts
    assert type(part.model) is transformers.BertModel and part.model.dtype == torch.float16
    assert list(part.model(**part.kwargs)) == ["last_hidden_state"]  # the checkpoint has no pooler
    with pytest.raises(exporter.InvalidInputError, match=r"cannot do object-detection; it can do .*fill-mask"):
        resolve(saved("bert"), Choices(task="object-detection"))


def with_weights(source, folder, change):
    file = shutil.copytree(source, folder) / "model.safetensors"
    safetensors.torch.save_file(change(safetensors.torch.load_file(file)), file)
    return folder


def test_weights_under_another_prefix_are_named(saved, tmp_path):
    folder = with_weights(saved("vit"), tmp_path / "a", lambda old: {f"module.{name}": old[name] for name in old})
    with pytest.raises(exporter.InvalidInputError, match=r"no weights for 'classifier.*holds 'module\."):
        resolve(folder)


def test_a_weight_of_another_shape_is_named(saved, tmp_path):
    folder = with_weights(saved("vit"), tmp_path / "a", lambda old: old | {"classifier.bias": torch.ones(7)})
    with pytest.raises(exporter.InvalidInputError, match=r"no weights for 'classifier.bias' of ViT"):
        resolve(folder)


def test_a_missing_expert_is_refused_though_the_example_does_not_reach_it():
    experts = torch.nn.ModuleList([torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)])
    missing = MissingWeights.of("checkpoint", experts, ["1.weight"], [])
    with pytest.raises(exporter.InvalidInputError, match=r"'1\.weight'"):
        missing.check_unused_by([Part(experts[0], (torch.ones(2),))])


def test_a_weight_that_only_training_reads_may_be_missing(saved, tmp_path):
    def without_mask(weights):
        return {name: weight for name, weight in weights.items() if not name.endswith("mask_token")}

    (part,) = resolve(with_weights(saved("dinov2"), tmp_path / "a", without_mask)).parts
    assert [name for name, weight in part.model.named_parameters() if weight.isnan().any()] != []
    torch.testing.assert_close(part.results(), resolve(saved("dinov2")).parts[0].results())


def test_choices_override_sizes_axes_and_inputs(saved):
    choices = Choices(sizes={"sequence_length": 7}, static=True, dynamic_axes={"input_ids": {0: "rows"}})
    (part,) = resolve(saved("bert"), choices).parts
    assert part.kwargs["input_ids"].shape == (2, 7)
    assert part.options["dynamic_axes"] == {"input_ids": {0: "rows"}}
    (part,) = resolve(saved("bert"), Choices(inputs={"input_ids": torch.tensor([[4, 5]])})).parts
    assert list(part.kwargs) == ["input_ids"] and part.options["dynamic_axes"] == {"input_ids": TEXT}


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        (Choices(sizes={"height": 3}), "axes are 'batch_size', 'sequence_length'"),
        (Choices(sizes={"sequence_length": 999}), r"on input_ids int64\[2, 999\].*\nGive an example"),
        (Choices(inputs={"ids": torch.ones(1)}), "has no input 'ids'"),
    ],
)
def test_choices_that_do_not_fit(saved, choices, message):
    with pytest.raises(exporter.InvalidInputError, match=message):
        resolve(saved("bert"), choices)


def test_image_axes_are_dynamic_if_the_processor_varies_them():
    (part,) = parts_of(architectures.build("detr"), transformers.DetrImageProcessor())
    assert part.options["dynamic_axes"] == {
        "pixel_values": {0: "batch_size", 2: "height", 3: "width"},
        "pixel_mask": {0: "batch_size", 1: "height", 2: "width"},
    }
    (part,) = parts_of(architectures.build("resnet"), transformers.ViTImageProcessor(size={"height": 40, "width": 48}))
    assert part.kwargs["pixel_values"].shape == (2, 3, 40, 48)
    assert part.options["dynamic_axes"] == {"pixel_values": {0: "batch_size"}}


def test_a_folder_of_timm_loads_as_a_classifier(tmp_path):
    import timm

    model = timm.create_model("test_resnet", num_classes=5).eval()
    timm.models.save_for_hf(model, tmp_path, safe_serialization=True)
    (part,) = resolve(tmp_path).parts
    torch.testing.assert_close(part.model(**part.kwargs).logits, model(part.kwargs["pixel_values"]))
    with pytest.raises(exporter.InvalidInputError, match=r"no weights named 'resnet18\.absent'.*'resnet18\."):
        resolve("resnet18.absent")


def test_a_repositorys_code_runs_only_with_the_flag(workspace, command, saved, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(workspace / "modules"))
    folder = shutil.copytree(saved("vit"), workspace / "repository")
    (folder / "own.py").write_text(
        "import transformers\n"
        "open('ran', 'w').close()\n"
        "class OwnConfig(transformers.ViTConfig): model_type = 'own'\n"
        "class Own(transformers.ViTForImageClassification): config_class = OwnConfig\n"
    )
    own = {"AutoConfig": "own.OwnConfig", "AutoModelForImageClassification": "own.Own"}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"model_type": "own", "architectures": ["Own"], "auto_map": own})
    )
    assert "--trust-remote-code" in command("export", folder, "-o", "net.onnx", status=1).err
    assert not (workspace / "ran").exists()
    command("export", folder, "-o", "net.onnx", "--trust-remote-code", "--no-verify")
    assert (workspace / "ran").exists()
    assert exporter.load("net.onnx")(np.zeros((1, 3, 32, 32), np.float32))["logits"].shape == (1, 2)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "generation_config.json", "tokenizer.json"])
def test_a_truncated_file_in_a_folder(tmp_path, saved, file):
    folder = shutil.copytree(saved("gpt2"), tmp_path / "copy")
    (folder / file).write_bytes((folder / file).read_bytes()[:100])
    with pytest.raises(exporter.ModelFileError, match="cannot load"):
        resolve(folder)


@pytest.mark.parametrize(
    ("change", "cause"), [({"hidden_act": "GELU"}, "unknown name 'GELU'"), ({"hidden_size": "32"}, "expected int")]
)
def test_a_wrong_value_in_a_config_is_named(tmp_path, saved, change, cause):
    config = shutil.copytree(saved("vit"), tmp_path / "copy") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(exporter.ModelFileError, match=cause):
        resolve(config.parent)


class HubWithoutModels(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()

    def log_message(self, *_):
        pass


def test_an_unknown_name(monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), HubWithoutModels) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        download, endpoint = huggingface_hub.hf_hub_download, f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(
            huggingface_hub,
            "hf_hub_download",
            lambda *names, **rest: download(*names, **rest, endpoint=endpoint, token=False),
        )
        try:
            with pytest.raises(exporter.InvalidInputError, match="no folder, timm model or Hugging Face model named"):
                resolve("nobody/nothing")
        finally:
            server.shutdown()


@pytest.mark.parametrize("failing", ["snapshot_download", "list_repo_files", "hf_hub_download"])
def test_a_failed_download_is_not_taken_for_a_missing_file(monkeypatch, tmp_path, failing):
    def fail(*_, **__):
        raise ConnectionResetError("the line went dead")

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: ["modules.json"])
    monkeypatch.setattr(huggingface_hub, failing, fail)
    with pytest.raises(exporter.ModelFileError, match=r"cannot download .* the line went dead"):
        Checkpoint("nobody/nothing", None, tmp_path).fetch(["modules.json"])


def test_no_network(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(exporter.ModelFileError, match="cannot reach the Hugging Face Hub"):
        resolve("nobody/nothing")


def test_the_hub_extra_is_named_when_it_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(exporter.InvalidInputError, match=r"onnx-ops\[hub\]"):
        resolve("nobody/nothing")


def test_a_classifier_on_an_encoder_decoder_takes_no_decoder_input():
    (part,) = parts_of(architectures.build("plbart"))
    assert part.options["dynamic_axes"] == {"input_ids": TEXT, "attention_mask": TEXT}
