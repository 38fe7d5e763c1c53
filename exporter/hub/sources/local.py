"""Sources that are the user's own: `file.py:name`, `package.module:name`, `.pt2`, TorchScript. Each runs code."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import importlib.util
import inspect
import logging
import sys
import sysconfig
import traceback
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from exporter.errors import InvalidInputError, ModelFileError
from exporter.files.tensors import check_exists
from exporter.hub.parts import Choices, Part, Source
from exporter.hub.sources.dtypes import cast_model
from exporter.hub.sources.weights import load_weights
from exporter.interface.pytree import PyTree
from exporter.torch_internals import READS_TORCHSCRIPT

_OPTIONS = ("dynamic_shapes", "dynamic_axes", "input_names", "output_names", "custom_translation_table")
_FORMS = "(model, args), (model, kwargs), (model, args, kwargs), or a dict of the arguments of exporter.export"


def from_code(location: str, attribute: str, choices: Choices) -> Source:
    """`attribute` is a model, or a class or a function that makes one, with or without its inputs."""
    name = f"{location}:{attribute}"
    if is_file := location.endswith(".py"):
        check_exists(location)
    _refuse_hub_choices(name, choices)
    with _users_errors(name):
        module = _import_file(Path(location).resolve()) if is_file else _import_module(location)
        found: object = module
        for member in attribute.split("."):
            found = getattr(found, member, None)
        if not callable(found):
            raise InvalidInputError(f"{location} has no function {attribute!r}, and no class or model of that name")
        result = found if isinstance(found, torch.nn.Module) else _called(found, name)
    part = _bare_model(result, name, choices) if isinstance(result, torch.nn.Module) else _part_from(result, name)
    if choices.weights:
        load_weights(part.model, choices.weights)
    return Source(name, (_adjusted(part, choices),))


def from_program(file: str, choices: Choices) -> Source:
    check_exists(file)
    _refuse_hub_choices(file, choices)
    if choices.weights:
        raise InvalidInputError("--weights cannot change a saved program; save it again as you want it")
    if not zipfile.is_zipfile(file):
        raise ModelFileError(f"cannot read {file}: it is empty, truncated, or not a file from torch.export.save")
    logger = logging.getLogger("torch.export")  # it logs a traceback before it raises
    was_disabled, logger.disabled = logger.disabled, True
    try:
        program = torch.export.load(Path(file))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        if "warnings above" in cause:  # which we held back
            cause = "it holds something else, or an incompatible version of PyTorch wrote it"
        raise ModelFileError(f"cannot read {file} as a program from torch.export.save: {cause}") from error
    finally:
        logger.disabled = was_disabled
    args, kwargs = program.example_inputs or ((), {})
    return Source(file, (_adjusted(Part(program, tuple(args), dict(kwargs)), choices),))


def from_torchscript(file: str, choices: Choices) -> Source:
    _refuse_hub_choices(file, choices)
    if choices.inputs is None:
        raise InvalidInputError(f"{file} is a TorchScript archive, which holds no example; give one with --inputs")
    if not READS_TORCHSCRIPT:
        raise ModelFileError(f"{file} is a TorchScript archive, which torch {torch.__version__} cannot read; use 2.14")
    try:
        model = torch.jit.load(file, map_location="cpu").eval()
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        raise ModelFileError(f"cannot read {file} as a TorchScript archive: {cause}") from error
    part = _bare_model(model, file, choices)
    if choices.weights:
        load_weights(model, choices.weights)
    return Source(file, (_adjusted(part, choices),))


def _refuse_hub_choices(name: str, choices: Choices) -> None:
    given = {"--task": choices.task, "--size": choices.sizes, "--revision": choices.revision}
    for flag in filter(given.get, given):
        raise InvalidInputError(f"{flag} applies to models from a hub, and {name} is not one")


@contextlib.contextmanager
def _users_errors(name: str) -> Iterator[None]:
    try:
        yield
    except InvalidInputError:
        raise
    except (Exception, SystemExit) as error:
        theirs = [frame for frame in traceback.extract_tb(error.__traceback__) if not _is_library(frame.filename)]
        where = f"\n    at {_shortened(Path(theirs[-1].filename))}:{theirs[-1].lineno}" if theirs else ""
        raise InvalidInputError(f"{name} raised {type(error).__name__}: {error}{where}") from error


def _is_library(file: str) -> bool:
    return file.startswith(("<", str(Path(__file__).parents[2]), *map(sysconfig.get_path, ("stdlib", "purelib"))))


def _shortened(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def _search_first(*folders: Path) -> None:
    """For good, since a model may import more in its `forward`."""
    sys.path[:0] = [folder for folder in dict.fromkeys(map(str, folders)) if folder not in sys.path]
    importlib.invalidate_caches()


def _import_module(name: str) -> ModuleType:
    _search_first(Path.cwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise InvalidInputError(f"there is no module {error.name!r}, installed or in the working folder") from None
        raise


def _import_file(path: Path) -> ModuleType:
    """As a member of its package if it has one, so that relative imports work."""
    root = _package_root(path)
    names = path.relative_to(root).with_suffix("").parts
    if len(names) > 1 and all(map(str.isidentifier, names)) and _is_free(names[0], root):
        _search_first(root, Path.cwd())
        sys.path.append(str(path.parent))  # last, as a package's modules often have common names
        return importlib.import_module(".".join(names).removesuffix(".__init__"))
    _search_first(path.parent, Path.cwd())
    name = path.stem
    while name in sys.modules:  # a file named like a loaded module must not take its place
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _package_root(path: Path) -> Path:
    """Above as many folders as its relative imports climb. Without any, the file runs as a script."""
    imports = (node for node in ast.walk(ast.parse(path.read_bytes(), path)) if isinstance(node, ast.ImportFrom))
    depth = min(max((node.level for node in imports), default=0), len(path.parents) - 1)
    while depth and (path.parents[depth] / "__init__.py").is_file():
        depth += 1
    return path.parents[depth]


def _is_free(package: str, root: Path) -> bool:
    loaded = sys.modules.get(package)
    return loaded is None or str(root / package) in getattr(loaded, "__path__", ())


def _called(maker: Callable[..., object], name: str) -> object:
    try:
        inspect.signature(maker).bind()
    except TypeError as error:
        raise InvalidInputError(f"{name} is {error}; name a function that takes none and returns the model") from None
    return maker()


def _bare_model(model: torch.nn.Module, name: str, choices: Choices) -> Part:
    if choices.inputs is None:
        raise InvalidInputError(
            f"{name} returned a {type(model).__name__}; it must return its example inputs too, or --inputs FILE "
            f"must give them. It may return {_FORMS}"
        )
    return Part(model.eval())  # nobody chose the training mode that a new module is in


def _part_from(result: object, name: str) -> Part:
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
    raise InvalidInputError(f"{name} returned a {type(result).__name__}; it must return a model, {_FORMS}")


def _as_args(args: Any) -> tuple[object, ...]:
    return tuple(args) if type(args) in (tuple, list) else (args,)


def _adjusted(part: Part, choices: Choices) -> Part:
    if choices.inputs is not None:
        positional, named = arguments_from(_in_precision_of(part.model, choices.inputs))
        part = dataclasses.replace(part, args=positional, kwargs=named)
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
    cast_model(part.model, choices.dtype)
    return dataclasses.replace(part, args=args, kwargs=kwargs)


def arguments_from(tensors: Mapping[str, torch.Tensor]) -> tuple[tuple[torch.Tensor, ...], dict[str, torch.Tensor]]:
    named, args = dict(tensors), list[torch.Tensor]()
    while (unnamed := f"arr_{len(args)}") in named:  # what np.savez calls arrays that were passed without a name
        args.append(named.pop(unnamed))
    return tuple(args), named


def _in_precision_of(model: object, tensors: Mapping[str, torch.Tensor]) -> Mapping[str, torch.Tensor]:
    """float64 is what NumPy and JSON give by default, so it stands for the precision of the model's weights."""
    weights = model.parameters() if isinstance(model, torch.nn.Module | torch.export.ExportedProgram) else ()
    dtypes = [weight.dtype for weight in weights if weight.is_floating_point()]
    if not dtypes or torch.float64 in dtypes:
        return tensors
    return {name: tensor.to(dtypes[0]) if tensor.dtype == torch.float64 else tensor for name, tensor in tensors.items()}
