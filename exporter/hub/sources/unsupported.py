"""Naming a file or a folder that is no source for what it is, with the way to export it."""

from __future__ import annotations

import zipfile
from pathlib import Path

KINDS = "a Hugging Face id or folder, a timm name, a .pt2 or TorchScript file, file.py:name or package.module:name"

_WEIGHTS = (
    "weights without the model's code; name the class that they belong to, "
    "as in `onnx-ops export net.py:Net --weights {} --inputs example.npz`"
)
_NOT_PYTORCH = "; only PyTorch models can be exported, so name the PyTorch checkpoint of the same model"
_BY_SUFFIX = {
    ".onnx": "an ONNX model already; `onnx-ops run`, `validate` and `placement` take it",
    ".gguf": "a GGUF model for llama.cpp; name the Hugging Face checkpoint that it was made from",
    ".ipynb": "a notebook; move the model's class to a .py file, and name it as in net.py:Net",
    ".py": "Python code; name the function or the class that makes the model, as in {}:build",
    **dict.fromkeys((".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".pkl"), _WEIGHTS),
    **dict.fromkeys((".h5", ".keras", ".pb", ".tflite"), "a TensorFlow or Keras model" + _NOT_PYTORCH),
    ".msgpack": "a Flax model" + _NOT_PYTORCH,
}
_TORCHSCRIPT = "a TorchScript archive; name it as the source, with --inputs"
_IN_A_CHECKPOINT = "a part of a checkpoint; name its folder, {}"
SUFFIXES = tuple(_BY_SUFFIX)


def describe_file(path: Path) -> str:
    if path.suffix in (".json", ".safetensors", ".bin") and any(
        path.with_name(name).is_file() for name in ("config.json", "adapter_config.json", "model_index.json")
    ):
        return f"it is {_IN_A_CHECKPOINT.format(path.parent)}"
    if path.suffix in _BY_SUFFIX:
        return f"it is {_BY_SUFFIX[path.suffix].format(path)}"
    return f"the source must be {KINDS}"


def describe_folder(folder: Path) -> str:
    if inner := sorted(folder.glob("*/config.json")):
        return f"it holds checkpoints in folders of their own; name one, such as {inner[-1].parent}"
    for suffix, kind in sorted(_BY_SUFFIX.items(), key=lambda item: item[0] in (".py", ".ipynb")):
        if file := min(folder.glob(f"*{suffix}"), default=None):
            return f"it holds {file.name}, which is {_TORCHSCRIPT if is_torchscript(file) else kind.format(file)}"
    return f"the source must be {KINDS}"


def is_torchscript(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())
