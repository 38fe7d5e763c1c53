"""`--weights`: a state dict for the user's own model. Reading one runs no code."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

import torch

from exporter.errors import InvalidInputError
from exporter.hub.input_files import read_saved
from exporter.runtime.signature import listed

# Where training scripts put the state dict in a checkpoint, and what their wrappers put before each name.
_ENTRIES = ("state_dict", "model_state_dict", "model_state", "model", "net")
_WRAPPERS = re.compile(r"^((module|_orig_mod|model)\.)+")


def load_weights(model: object, file: str) -> None:
    if not isinstance(model, torch.nn.Module):
        raise InvalidInputError(f"--weights needs an nn.Module, not a {type(model).__name__}")
    own, weights = model.state_dict(keep_vars=True), _state_dict_in(read_saved(Path(file)), file)
    by_bare_name = {_WRAPPERS.sub("", name): name for name in own}
    weights = {
        name if name in own else by_bare_name.get(_WRAPPERS.sub("", name), name): weight
        for name, weight in weights.items()
    }
    supplied = {id(own[name]) for name in weights if name in own}  # a file may hold tied weights once
    missing = [
        name for name, weight in own.items() if id(weight) not in supplied and not name.endswith("num_batches_tracked")
    ]
    unexpected = [name for name in weights if name not in own]
    faults = {"it lacks": missing, "the model has no use for": unexpected}
    if told := [f"{fault} {listed(names, 4)}" for fault, names in faults.items() if names]:
        raise InvalidInputError(f"{file} does not fit {type(model).__name__}: {', and '.join(told)}")
    try:
        model.load_state_dict(weights, strict=False)
    except RuntimeError as error:
        cause = str(error).splitlines()[1:2] or [str(error)]
        raise InvalidInputError(f"{file} does not fit {type(model).__name__}: {cause[0].strip()}") from error


def _state_dict_in(content: object, file: str) -> Mapping[str, object]:
    if isinstance(content, Mapping):
        for entry in _ENTRIES:
            if isinstance(content.get(entry), Mapping):
                return _state_dict_in(content[entry], file)
        if all(isinstance(name, str) for name in content):
            return content
    raise InvalidInputError(f"{file} holds a {type(content).__name__}, not a state dict")
