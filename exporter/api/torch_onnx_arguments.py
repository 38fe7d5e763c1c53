"""The arguments of `torch.onnx.export` that `export` does not have itself, and its ways of passing the others."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from exporter.errors import InvalidInputError

# These choose among ways of exporting or of telling about it, and change nothing that the model computes.
_IGNORED = {"autograd_inlining", "do_constant_folding", "dynamo", "fallback", "verbose"}

# The values that mean what we do anyway, and why another cannot be had.
_RESTRICTED: dict[str, tuple[tuple[object, ...], str]] = {
    "operator_export_type": (("ONNX", "ONNX_FALLTHROUGH", None), "ATen fallback ops do not run on ONNX Runtime"),
    "export_modules_as_functions": ((False, None), "the graph is flat; each node names its module in its metadata"),
    "profile": ((False,), "run the export under a profiler of your own"),
    "dump_exported_program": ((False,), "use torch.export.export and torch.export.save"),
}
_MODES = {"EVAL": False, False: False, "TRAINING": True, True: True, "PRESERVE": None, None: None}


@dataclasses.dataclass(frozen=True, kw_only=True)
class TorchOnnxArguments:
    training: object = None
    export_params: bool = True
    keep_initializers_as_inputs: bool | None = False
    custom_opsets: Mapping[str, int] | None = None
    report: bool = False
    artifacts_dir: str | Path = "."

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> TorchOnnxArguments:
        honoured = {field.name for field in dataclasses.fields(cls)}
        for name, value in arguments.items():
            if name in _RESTRICTED:
                accepted, reason = _RESTRICTED[name]
                if getattr(value, "name", value) not in accepted:
                    raise InvalidInputError(f"{name}={value!r} is not supported: {reason}")
            elif name not in _IGNORED | honoured:
                raise InvalidInputError(f"export has no argument {name!r}")
        return cls(**{name: value for name, value in arguments.items() if name in honoured})

    def __post_init__(self) -> None:
        if getattr(self.training, "name", self.training) not in list(_MODES):
            raise InvalidInputError(f"training must be a torch.onnx.TrainingMode or a bool, not {self.training!r}")
        versions = self.custom_opsets or {}
        if not isinstance(versions, Mapping) or not all(
            type(version) is int and version > 0 for version in versions.values()
        ):
            raise InvalidInputError(f"custom_opsets must be a dict from domains to versions, not {versions!r}")

    @property
    def exposes_weights(self) -> bool:
        """If so, no pass may fold one weight into another."""
        return not self.export_params or bool(self.keep_initializers_as_inputs)

    @property
    def mode(self) -> bool | None:
        """Whether `training` asks for training mode; None if the model is to keep its own."""
        name = getattr(self.training, "name", self.training)
        return next(mode for spelling, mode in _MODES.items() if spelling == name)

    def report_path(self, f: object) -> Path:
        """Makes its folder."""
        Path(self.artifacts_dir).mkdir(parents=True, exist_ok=True)
        return Path(self.artifacts_dir, f"{Path(f).stem if isinstance(f, str | Path) else 'model'}.report.md")


def with_trailing_keywords(
    model: object, args: tuple[object, ...], kwargs: dict[str, object]
) -> tuple[tuple[object, ...], dict[str, object]]:
    """A dict at the end of `args` holds keyword arguments if its keys name parameters that are still unfilled."""
    function, last = getattr(model, "forward", model), args[-1] if args else None
    if kwargs or type(last) is not dict or not callable(function):
        return args, kwargs
    try:
        signature = inspect.signature(function)
        signature.bind(*args[:-1], **last)
    except (TypeError, ValueError):
        return args, kwargs
    try:
        slot = signature.parameters[list(signature.bind(*args).arguments)[-1]]
    except TypeError:
        return args[:-1], last
    names_parameters = bool(last.keys() & signature.parameters.keys())
    ends_a_dict = not last and len(args) > 1 and isinstance(args[-2], dict)  # which is so kept positional
    takes_dict = any(word in str(slot.annotation).lower() for word in ("dict", "mapping"))
    return (args[:-1], last) if (names_parameters or ends_a_dict) and not takes_dict else (args, kwargs)
