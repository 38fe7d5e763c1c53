"""The exceptions that the product raises. The command prints these without a traceback."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

from exporter.text import printable


class OnnxOpsError(Exception):
    """The base of every exception raised on purpose. Its text quotes the user's, and so shows control characters."""

    def __str__(self) -> str:
        return printable(super().__str__())


class InvalidInputError(OnnxOpsError, ValueError):
    """An argument, an input tensor or a model's name is not what the call needs."""


class ModelFileError(OnnxOpsError, OSError):
    """A file cannot be read or written, or is not what it should be."""


class CaptureError(OnnxOpsError):
    """PyTorch cannot turn the model into a graph with the requested dynamic axes."""


class ProviderError(OnnxOpsError):
    """ONNX Runtime cannot start a provider, or cannot load or run a model on it."""


class ValidationError(OnnxOpsError):
    """The ONNX model and eager PyTorch disagree. `report` has the details."""

    def __init__(self, message: str, report: Any = None) -> None:
        super().__init__(message)
        self.report = report


@dataclasses.dataclass(frozen=True)
class Problem:
    """One op that cannot be exported: its name, the cause, and the user's source line."""

    op: str
    cause: str
    source: str = ""

    def __str__(self) -> str:
        return printable(f"{self.op}: {self.cause}" + (f"\n    at {self.source}" if self.source else ""))


class UnsupportedError(OnnxOpsError):
    """The model holds something that cannot be exported exactly. `problems` lists all of it."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = tuple(dict.fromkeys(problems))
        super().__init__(self.problems)

    def __str__(self) -> str:
        return "\n  ".join(["cannot export this model:", *map(str, self.problems)])
