"""How a trace says that it has to be made again, and what the next one should do differently."""

from __future__ import annotations

import dataclasses
from types import CodeType
from typing import NamedTuple

import torch

from exporter.program.tensors import TensorType

Place = tuple[str, int, int]  # a `Site` as converted code gives it


class Site(NamedTuple):
    """A branch or a loop in the source."""

    file: str
    line: int
    column: int


class Signal(BaseException):
    """Not an `Exception`, so that the model's own handlers let it pass. The tracer notices those that do not."""


class Retrace(Signal):
    pass


class Refusal(Signal):
    """The model does something that a trace cannot follow. Eager has no such error, so no handler may take it."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause)
        self.remedy = remedy


class Grows(Signal):
    """A list changes in a block in a way that only a TensorList can, so it has to be one before that block starts."""

    def __init__(self, items: list[object], filler: TensorType | type | None = None) -> None:
        """`filler` is the type of the item that is to replace a None."""
        self.items, self.filler = items, filler


class Internal(BaseException):
    """Passes between parts of the tracer, and is no error of the model's."""


def is_failure(error: BaseException) -> bool:
    """Whether the model has raised it, or cannot be traced on."""
    return isinstance(error, Refusal) or not isinstance(error, (Signal, Internal, KeyboardInterrupt, GeneratorExit))


@dataclasses.dataclass
class GraphBreak:
    """Why a site could not be converted."""

    reason: str
    safe_answer: bool | None = None  # the side that can be traced, if the other raised
    count: int = 1
    is_caught: bool = False  # whether the model might go on after what the other side raised


@dataclasses.dataclass
class Plan:
    """What earlier traces of the model found."""

    converted: set[CodeType] = dataclasses.field(default_factory=set)  # nothing more can be done for these
    to_convert: dict[CodeType, dict[str, object]] = dataclasses.field(default_factory=dict)  # with their globals
    graph_breaks: dict[Site, GraphBreak] = dataclasses.field(default_factory=dict)
    without_source: set[CodeType] = dataclasses.field(default_factory=set)
    parts: set[Site] = dataclasses.field(default_factory=set)  # those that may have to run again; see `forks`
    live_loops: set[Site] = dataclasses.field(default_factory=set)  # their bodies change the lists that they go over
    mutable: set[int] = dataclasses.field(default_factory=set)  # storages of weights whose values are not known
    has_text: bool = False  # made from dynamic numbers, and for more than a message
    differentiates: bool = False
    differentiates_twice: bool = False
    trains: bool = False
    draws_in_python: bool = False  # the program reads a number from `random` or NumPy
    gradients: dict[torch.Tensor, torch.Tensor] = dataclasses.field(default_factory=dict)  # zeros, for None
    # By optimizer, id of the parameter and key: the parameter, and the value that the first step starts from.
    optimizer_state: dict[tuple[torch.optim.Optimizer, int, str], tuple[torch.Tensor, object]] = dataclasses.field(
        default_factory=dict
    )
