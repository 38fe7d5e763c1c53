"""What a case of the report is."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

import exporter
from exporter.torch_internals import pytree

Figures = Mapping[str, float | str]
Nest = TypeVar("Nest")


@dataclasses.dataclass(frozen=True)
class Case:
    """`run` is given the provider, "cuda" or "cpu". It returns what it measured, or raises.

    A case is pickled on its way to a worker, so `run` holds no lambda.
    """

    section: str
    name: str
    run: Callable[[str], Figures]
    is_timed: bool = False  # so it runs alone

    @property
    def key(self) -> str:
        return f"{self.section}/{self.name}"


class Failure(Exception):
    """The case ran, and its result is not the right one."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Failure(otherwise)


def moved(nest: Nest, device: str) -> Nest:
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), nest)


def validated(exported: exporter.ExportedModel, provider: str) -> Figures:
    """A validation that fell back to the CPU is a failure here."""
    validation = exported.report.validation
    require(validation.status == "passed" and validation.provider == provider, validation.summary())
    return {"largest error": validation.largest_error}
