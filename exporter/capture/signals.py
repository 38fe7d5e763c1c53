"""How a trace says that it has to be made again, and what the next one should do differently."""

from __future__ import annotations

import dataclasses
from types import CodeType
from typing import NamedTuple

import torch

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


@dataclasses.dataclass
class GraphBreak:
    """Why a site could not be converted."""

    reason: str
    safe_answer: bool | None = None  # the side that can be traced, if the other raised
    count: int = 1


@dataclasses.dataclass
class Plan:
    """What earlier traces of the model found."""

    converted: set[CodeType] = dataclasses.field(default_factory=set)  # nothing more can be done for these
    to_convert: dict[CodeType, dict[str, object]] = dataclasses.field(default_factory=dict)  # with their globals
    graph_breaks: dict[Site, GraphBreak] = dataclasses.field(default_factory=dict)
    mutable: set[int] = dataclasses.field(default_factory=set)  # storages of weights whose values are not known
    differentiates: bool = False
    differentiates_twice: bool = False
    trains: bool = False
    has_counter: bool = False  # the next trace looks for its line
    gradients: dict[torch.Tensor, torch.Tensor] = dataclasses.field(default_factory=dict)  # zeros, for None
    # By optimizer, id of the parameter and key: the parameter, and the value that the first step starts from.
    optimizer_state: dict[tuple[torch.optim.Optimizer, int, str], tuple[torch.Tensor, object]] = dataclasses.field(
        default_factory=dict
    )
