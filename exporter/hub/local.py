"""Sources that are the user's own files: `file.py:function` and `.pt2`. Loading either one runs code."""

from __future__ import annotations

import dataclasses
import importlib.util
import logging
import sys
import traceback
import zipfile
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from exporter.errors import InvalidInputError, ModelFileError
from exporter.hub.parts import Choices, Part, Source
from exporter.pytree import PyTree

_OPTIONS = ("dynamic_shapes", "dynamic_axes", "input_names", "output_names", "custom_translation_table")
_FORMS = "(model, args), (model, kwargs), (model, args, kwargs), or a dict of the arguments of exporter.export"


def from_function(file: str, function_name: str, choices: Choices) -> Source:
    name, path = f"{file}:{function_name}", _existing(file).resolve()
    _refuse_hub_choices(name, choices)
    try:
        module = _import(path)
        if not callable(function := getattr(module, function_name, None)):
            raise InvalidInputError(f"{file} has no function {function_name!r}")
        result = function()
    except InvalidInputError:
        raise
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f"\n    at {file}:{lines[-1]}" if lines else ""
        raise InvalidInputError(f"{name} raised {type(error).__name__}: {error}{where}") from error
    return Source(name, (_adjusted(_part_from(result, name), choices),))


def from_program(file: str, choices: Choices) -> Source:
    path = _existing(file)
    _refuse_hub_choices(file, choices)
    if not zipfile.is_zipfile(path):
        raise ModelFileError(f"cannot read {file}: it is empty, truncated, or not a file from torch.export.save")
    logger = logging.getLogger("torch.export")  # it logs a traceback before it raises
    was_disabled, logger.disabled = logger.disabled, True
    try:
        program = torch.export.load(path)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        if "warnings above" in cause:  # which we held back
            cause = "it holds something else, or an incompatible version of PyTorch wrote it"
        raise ModelFileError(f"cannot read {file} as a program from torch.export.save: {cause}") from error
    finally:
        logger.disabled = was_disabled
    args, kwargs = program.example_inputs or ((), {})
    return Source(file, (_adjusted(Part(program, tuple(args), dict(kwargs)), choices),))


def _existing(file: str) -> Path:
    if not Path(file).is_file():
        raise ModelFileError(f"cannot read {file}: there is no such file")
    return Path(file)


def _refuse_hub_choices(name: str, choices: Choices) -> None:
    given = {"--task": choices.task, "--size": choices.sizes, "--revision": choices.revision}
    for flag in filter(given.get, given):
        raise InvalidInputError(f"{flag} applies to models from a hub, and {name} is not one")


def _import(path: Path) -> ModuleType:
    """Import a file so that it finds the modules beside it and in the working folder, also later in `forward`."""
    sys.path[:0] = [folder for folder in dict.fromkeys((str(path.parent), str(Path.cwd()))) if folder not in sys.path]
    name = path.stem
    while name in sys.modules:  # a file named like a loaded module must not take its place
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _part_from(result: Any, name: str) -> Part:
    match result:
        case torch.export.ExportedProgram():
            return Part(result)
        case {"model": model, **rest}:
            options: dict[Any, Any] = rest
            if unknown := [key for key in options if key not in ("args", "kwargs", *_OPTIONS)]:
                raise InvalidInputError(f"{name} returned the key {unknown[0]!r}; it may return {list(_OPTIONS)}")
            return Part(model, _as_args(options.pop("args", ())), dict(options.pop("kwargs", None) or {}), options)
        case [model, Mapping() as kwargs]:
            return Part(model, (), dict(kwargs))
        case [model, args]:
            return Part(model, _as_args(args))
        case [model, args, Mapping() as kwargs]:
            return Part(model, _as_args(args), dict(kwargs))
    raise InvalidInputError(f"{name} returned a {type(result).__name__}; it must return {_FORMS}")


def _as_args(args: Any) -> tuple[Any, ...]:
    return tuple(args) if type(args) in (tuple, list) else (args,)


def _adjusted(part: Part, choices: Choices) -> Part:
    if choices.inputs is not None:
        part = dataclasses.replace(part, **_arguments_from(choices.inputs))
    if isinstance(part.model, torch.export.ExportedProgram) and (choices.dtype or choices.static):
        raise InvalidInputError("--dtype and --static cannot change a saved program; save it again as you want it")
    if choices.dtype is None:
        return part
    if not isinstance(part.model, torch.nn.Module):
        raise InvalidInputError("--dtype needs an nn.Module; set the dtype in the function that builds the model")
    pytree = PyTree.of((part.args, part.kwargs))
    tensors = {path: leaf for path, leaf in pytree.leaves() if isinstance(leaf, torch.Tensor)}
    args, kwargs = pytree.filled(
        {path: leaf.to(choices.dtype) for path, leaf in tensors.items() if leaf.is_floating_point()}
    )
    return dataclasses.replace(part, model=part.model.to(choices.dtype), args=args, kwargs=kwargs)


def _arguments_from(tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    named, args = dict(tensors), list[torch.Tensor]()
    while (unnamed := f"arr_{len(args)}") in named:  # what np.savez calls arrays that were passed without a name
        args.append(named.pop(unnamed))
    return {"args": tuple(args), "kwargs": named}
