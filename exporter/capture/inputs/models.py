"""The function to trace, for each kind of model that users hand in."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from exporter.capture.inputs import programs
from exporter.capture.overrides.torch_internals import SCRIPTS, Script
from exporter.errors import InvalidInputError
from exporter.torch_internals import uncompiled

_PARALLEL = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)
_SPECS = (Mapping, list, tuple, type(None))


def function_of(model: object) -> Callable[..., object]:
    if isinstance(model, torch.export.ExportedProgram):
        return programs.Replay(model)
    script = getattr(model, "forward", None) if isinstance(model, torch.jit.ScriptModule) else model
    if isinstance(script, SCRIPTS):
        return _Script(model, script)
    if isinstance(model, type) or not callable(model):
        given = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise InvalidInputError(f"the model must be an nn.Module, a function or an ExportedProgram, not {given}")
    if isinstance(model, _PARALLEL):
        return model.module
    return uncompiled(model)


def shapes_for(model: object, args: Sequence[object], spec: object) -> object:
    """`torch.export` wants those of a DataParallel nested for its `*inputs`. Those of the module inside do too."""
    if not isinstance(model, _PARALLEL):
        return spec
    if isinstance(spec, Mapping) and spec.keys() == {"inputs"} and isinstance(spec["inputs"], (list, tuple)):
        spec = [spec["inputs"]]
    match spec:
        case [[*entries]] if len(entries) == len(args) and all(isinstance(entry, _SPECS) for entry in entries):
            is_for_list = isinstance(args[0], (list, tuple)) and len(args) == 1 and isinstance(entries[0], Mapping)
            return spec if is_for_list else entries
    return spec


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
