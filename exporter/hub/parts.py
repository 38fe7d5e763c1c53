"""What a source resolves to."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import torch

from exporter.interface.pytree import PyTree

if TYPE_CHECKING:
    from diffusers import ModelMixin
    from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel


class Sidecar(Protocol):
    """What writes files beside the graphs: a config, a tokenizer and so on."""

    def save_pretrained(self, folder: Path, /) -> object: ...


@dataclasses.dataclass(frozen=True)
class Choices:
    """What the user decided. The rest is worked out."""

    task: str | None = None
    dtype: torch.dtype | None = None
    narrowed_to: torch.dtype | None = None  # by the export, from `dtype`
    inputs: Mapping[str, torch.Tensor] | None = None  # replaces the example
    more_inputs: Sequence[Mapping[str, torch.Tensor]] = ()  # further examples, to validate on
    sizes: Mapping[str, int] = dataclasses.field(default_factory=dict)  # of the example's axes, by name
    static: bool = False  # drops the dynamic axes that the source brings
    dynamic_axes: Mapping[str, Mapping[int, str]] = dataclasses.field(default_factory=dict)  # adds to them
    cache: bool = True
    revision: str | None = None
    trust_remote_code: bool = False
    weights: str | None = None  # a file with a state dict for the user's own model
    hub_layout: bool = False  # the graphs as the Hub's ONNX repositories have them


@dataclasses.dataclass(frozen=True)
class Part:
    """One graph: `exporter.export(part.model, part.args, kwargs=part.kwargs, **part.options)`."""

    model: Any
    args: tuple[object, ...] = ()
    kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    role: str = "model"  # names its file
    optional: Mapping[str, torch.Tensor] = dataclasses.field(default_factory=dict)  # inputs, with their defaults
    is_needed: bool = True  # whether the main graph is of no use without this one
    more_inputs: tuple[object, ...] = ()  # as `exporter.export` takes them
    branches: tuple[Part, ...] = ()  # of a merged decoder: these are exported, and `model` is only compared with
    free_cache_axes: tuple[int, ...] = ()  # of a merged decoder: those that a client gets wrong in the first step

    def results(self) -> list[torch.Tensor]:
        """Of eager PyTorch at the example. Every call draws the same random numbers."""
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            results = PyTree.of(self.model(*self.args, **self.kwargs))
        return [leaf for _, leaf in results.leaves() if isinstance(leaf, torch.Tensor)]


@dataclasses.dataclass(frozen=True)
class Source:
    description: str
    parts: tuple[Part, ...]  # the main one comes last
    sidecars: tuple[Sidecar, ...] = ()
    folder: Path | None = None  # where those came from, if not from a hub
    generation: tuple[PreTrainedConfig, GenerationConfig] | None = None  # of a model that generates
    checkpoints: tuple[Path, ...] = ()  # the folders that it was loaded from

    @property
    def traced_parts(self) -> list[Part]:
        return [traced for part in self.parts for traced in part.branches or (part,)]


class Wrapper(torch.nn.Module):
    """One graph of a library's model, in evaluation mode."""

    def __init__(self, model: PreTrainedModel | ModelMixin) -> None:
        super().__init__()
        self.model = model
        self.train(False)


def in_precision(tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor
