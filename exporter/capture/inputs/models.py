"""The function to trace, for each kind of model that users hand in."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from typing import Any

import torch

from exporter.capture.inputs import programs
from exporter.capture.overrides.torch_internals import SCRIPTS, Script
from exporter.errors import InvalidInputError
from exporter.torch_internals import uncompiled


def function_of(model: object) -> Callable[..., object]:
    if isinstance(model, torch.export.ExportedProgram):
        return programs.Replay(model)
    script = getattr(model, "forward", None) if isinstance(model, torch.jit.ScriptModule) else model
    if isinstance(script, SCRIPTS):
        return _Script(model, script)
    if isinstance(model, type) or not callable(model):
        given = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise InvalidInputError(f"the model must be an nn.Module, a function or an ExportedProgram, not {given}")
    if isinstance(model, (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)):
        return model.module
    return uncompiled(model)


class _Script:
    """TorchScript with a signature, which names the inputs."""

    def __init__(self, model: Any, script: Script) -> None:
        self.__self__ = model
        self.__signature__ = inspect.Signature(
            [
                inspect.Parameter(
                    re.sub(r"\W", "_", formal.name),
                    inspect.Parameter.POSITIONAL_OR_KEYWORD,
                    default=formal.default_value if formal.has_default_value() else inspect.Parameter.empty,
                )
                for formal in script.schema.arguments[isinstance(script, torch.ScriptMethod) :]
            ]
        )

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.__self__(*args, **kwargs)
