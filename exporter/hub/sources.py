"""Finding the model that a SOURCE on the command line names."""

from __future__ import annotations

import dataclasses
import importlib.util
import os
from typing import Any

from exporter.errors import InvalidInputError, ModelFileError
from exporter.hub import local
from exporter.hub.parts import Choices, Part, Source

_KINDS = "a Hugging Face id or folder, a timm name, a .pt2 file, or file.py:function"
_FILE_SUFFIXES = (".onnx", ".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".gguf")


def resolve(source: str | os.PathLike[str], choices: Choices | None = None) -> Source:
    """Load a model, with example inputs and dynamic axes."""
    name, choices = os.fspath(source), choices or Choices()
    file, _, function = name.rpartition(":")
    if file.endswith(".py"):
        found = local.from_function(file, function, choices)
    elif name.endswith(".pt2"):
        found = local.from_program(name, choices)
    else:
        _check_could_be_pretrained(name)
        require_hub_extra(f"loading {name!r}")
        from exporter.hub.pretrained import from_pretrained

        found = from_pretrained(name, choices)
    return dataclasses.replace(found, parts=_with_chosen_axes(found.parts, choices))


def require_hub_extra(purpose: str) -> None:
    if not importlib.util.find_spec("transformers"):
        raise InvalidInputError(f"{purpose} needs transformers; install the hub extra: pip install 'onnx-ops[hub]'")


def _check_could_be_pretrained(name: str) -> None:
    if not name:
        raise InvalidInputError(f"the source is empty; it must be {_KINDS}")
    if os.path.isdir(name):
        return
    if name.endswith(".py"):
        raise InvalidInputError(f"name the function that returns the model and its inputs, as in {name}:build")
    if os.path.exists(name) or name.endswith(_FILE_SUFFIXES):
        raise InvalidInputError(f"cannot build a model from the file {name}; the source must be {_KINDS}")
    if os.path.isabs(name) or name.startswith((".", "~")) or name.endswith("/") or name.count("/") > 1:
        raise ModelFileError(f"there is no folder {name}; the source must be {_KINDS}")


def _with_chosen_axes(parts: tuple[Part, ...], choices: Choices) -> tuple[Part, ...]:
    if not choices.static and not choices.dynamic_axes:
        return parts
    known = {name for part in parts for name in part.kwargs}
    changed = []
    for part in parts:
        axes: dict[str, Any] = {} if choices.static else dict(part.options.get("dynamic_axes") or {})
        for name, chosen in choices.dynamic_axes.items():
            if name in part.kwargs or name not in known:  # the export reports a name that nothing has
                own = axes.get(name, {})
                axes[name] = {**(own if isinstance(own, dict) else dict.fromkeys(own)), **chosen}
        changed.append(dataclasses.replace(part, options=part.options | {"dynamic_shapes": None, "dynamic_axes": axes}))
    return tuple(changed)
