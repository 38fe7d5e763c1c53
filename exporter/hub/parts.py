"""What a source resolves to."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import torch

Role = Literal["model", "encoder", "decoder"]


@dataclasses.dataclass(frozen=True)
class Choices:
    """What the user decided. The rest is worked out."""

    task: str | None = None
    dtype: torch.dtype | None = None
    inputs: Mapping[str, torch.Tensor] | None = None  # replaces the example
    sizes: Mapping[str, int] = dataclasses.field(default_factory=dict)  # of the example's axes, by name
    static: bool = False  # drops the dynamic axes that the source brings
    dynamic_axes: Mapping[str, Mapping[int, str]] = dataclasses.field(default_factory=dict)  # adds to them
    cache: bool = True
    revision: str | None = None
    trust_remote_code: bool = False


@dataclasses.dataclass(frozen=True)
class Part:
    """One graph: `exporter.export(part.model, part.args, kwargs=part.kwargs, **part.options)`."""

    model: Any
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    role: Role = "model"


@dataclasses.dataclass(frozen=True)
class Source:
    description: str
    parts: tuple[Part, ...]  # an encoder and a decoder, or else one
    companions: tuple[Any, ...] = ()  # the config, the tokenizer and so on: each has `save_pretrained`
    folder: Path | None = None  # where those came from, if not from a hub
