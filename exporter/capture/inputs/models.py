"""The function to trace, for each kind of model that users hand in."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from exporter.capture.inputs import programs
from exporter.errors import InvalidInputError
from exporter.torch_internals import uncompiled


def function_of(model: Any) -> Callable[..., Any]:
    if isinstance(model, torch.export.ExportedProgram):
        return programs.Replay(model)
    parts = model.modules() if isinstance(model, torch.nn.Module) else [model]
    if any(isinstance(part, (torch.jit.ScriptModule, torch.jit.ScriptFunction)) for part in parts):
        raise InvalidInputError("TorchScript cannot be captured; use the nn.Module that it was made from")
    if isinstance(model, type) or not callable(model):
        given = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise InvalidInputError(f"the model must be an nn.Module, a function or an ExportedProgram, not {given}")
    if isinstance(model, (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)):
        return model.module
    return uncompiled(model)
