"""Finding the model that a SOURCE on the command line names."""

from __future__ import annotations

import dataclasses
import importlib.util
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from exporter.errors import InvalidInputError, ModelFileError
from exporter.hub.parts import Choices, Part, Source
from exporter.hub.sources import local, unsupported
from exporter.hub.sources.file_names import ADAPTER_CONFIG, CONFIG, PIPELINE_CONFIG
from exporter.hub.sources.unsupported import KINDS
from exporter.isolation.imports import hide_packages, importing
from exporter.runtime.signature import listed

_OWN_CODE = re.compile(r"(.+\.py|(?!hf_hub:)\w+(?:\.\w+)*):([^:/\\]*)")


def resolve(source: str | os.PathLike[str], choices: Choices | None = None) -> Source:
    """Load a model, with example inputs and dynamic axes."""
    name, choices = os.fspath(source), choices or Choices()
    if (code := _OWN_CODE.fullmatch(name)) and not os.path.isdir(name):
        found = local.from_code(code[1], code[2], choices)
    elif name.endswith(".pt2"):
        found = local.from_program(name, choices)
    elif os.path.isfile(name) and unsupported.is_torchscript(Path(name)):
        found = local.from_torchscript(name, choices)
    else:
        _check_could_be_checkpoint(name, choices)
        found = _from_checkpoint(name, choices)
    if choices.more_inputs:
        first, *others = found.parts
        more = tuple(_like_the_example(tensors, first) for tensors in choices.more_inputs)
        found = dataclasses.replace(found, parts=(dataclasses.replace(first, more_inputs=more), *others))
    if not choices.static and not choices.dynamic_axes:
        return found
    known = {name for part in found.parts for name in part.kwargs}
    return dataclasses.replace(found, parts=tuple(_with_chosen_axes(part, known, choices) for part in found.parts))


def require_hub_extra(purpose: str, package: str = "transformers") -> None:
    if not importlib.util.find_spec(package):
        raise InvalidInputError(f"{purpose} needs {package}; install the hub extra: pip install 'onnx-ops[hub]'")


def _from_checkpoint(name: str, choices: Choices) -> Source:
    require_hub_extra(f"loading {name!r}")
    with importing():
        from exporter.hub.sources.checkpoints import Checkpoint, repository_of

    checkpoint = Checkpoint.open(name if os.path.isdir(name) else repository_of(name), choices.revision)
    hide_packages(checkpoint.unused_packages(choices.trust_remote_code))
    with importing():
        from exporter.hub.sources.adapters import Adapter
        from exporter.hub.sources.pretrained import from_pretrained

    if checkpoint.has(ADAPTER_CONFIG):
        require_hub_extra(f"merging the adapter {name!r}", "peft")
        return from_pretrained(checkpoint, choices, Adapter(checkpoint))
    if checkpoint.has(PIPELINE_CONFIG) or "_diffusers_version" in checkpoint.read(CONFIG):
        require_hub_extra(f"loading {name!r}", "diffusers")
        from exporter.hub.sources.diffusion import from_diffusers

        return from_diffusers(checkpoint, choices)
    if checkpoint.is_local and not any(map(_has_weights, checkpoint.folder.iterdir())):
        raise ModelFileError(f"the folder {name} has no PyTorch weights; {unsupported.describe_folder(Path(name))}")
    return from_pretrained(checkpoint, choices)


def _has_weights(file: Path) -> bool:
    return file.suffix in (".safetensors", ".bin")


def _check_could_be_checkpoint(name: str, choices: Choices) -> None:
    if not name:
        raise InvalidInputError(f"the source is empty; it must be {KINDS}")
    if not os.path.isdir(name):
        if os.path.exists(name) or name.endswith(unsupported.SUFFIXES):
            raise InvalidInputError(
                f"cannot build a model from the file {name}: {unsupported.describe_file(Path(name))}"
            )
        if os.path.isabs(name) or name.startswith((".", "~")) or name.endswith("/") or name.count("/") > 1:
            raise ModelFileError(f"there is no folder {name}; the source must be {KINDS}")
    if choices.weights:
        raise InvalidInputError(f"--weights applies to your own code, as in net.py:Net; {name} brings its own")


def _like_the_example(tensors: Mapping[str, torch.Tensor], part: Part) -> object:
    """Further inputs, in the example's precision and with the settings that stand beside it."""
    positional, given = local.arguments_from(tensors)
    named = {name: tensor for name, tensor in given.items() if not name.startswith("decoder_") or name in part.kwargs}
    expected = {name for name, value in part.kwargs.items() if isinstance(value, torch.Tensor)}
    if len(positional) != len(part.args) or named.keys() != expected:
        raise InvalidInputError(
            f"each --inputs file must hold the same tensors as the first; one has {listed(tensors)}"
        )

    def cast(tensor: torch.Tensor, example: Any) -> torch.Tensor:
        return tensor.to(example.dtype) if tensor.is_floating_point() and example.is_floating_point() else tensor

    args = tuple(map(cast, positional, part.args))
    kwargs = part.kwargs | {name: cast(tensor, part.kwargs[name]) for name, tensor in named.items()}
    return (args, kwargs) if args and kwargs else args or kwargs


def _with_chosen_axes(part: Part, known: set[str], choices: Choices) -> Part:
    axes = {} if choices.static else dict(part.options.get("dynamic_axes") or {})
    for name, chosen in choices.dynamic_axes.items():
        if name in part.kwargs or name not in known:  # the export reports a name that nothing has
            own = axes.get(name, {})
            axes[name] = {**(own if isinstance(own, dict) else dict.fromkeys(own)), **chosen}
    options = part.options | {"dynamic_shapes": None, "dynamic_axes": axes}
    branches = tuple(_with_chosen_axes(branch, known, choices) for branch in part.branches)
    return dataclasses.replace(part, options=options, branches=branches)
