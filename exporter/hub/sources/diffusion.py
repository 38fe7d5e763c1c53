"""A pipeline of diffusers, or one of its models, in the layout that optimum loads."""

from __future__ import annotations

import dataclasses
import json
import warnings
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from exporter.errors import InvalidInputError
from exporter.hub.folder.tokenizer_files import ProcessorFiles
from exporter.hub.graphs.diffusion_graphs import denoiser_part, text_encoder_part, vae_parts
from exporter.hub.graphs.examples import check_size_names
from exporter.hub.graphs.layouts import BATCH, Dim, parameters_of
from exporter.hub.parts import Choices, Part, Sidecar, Source
from exporter.hub.sources.checkpoints import Checkpoint, loading_errors
from exporter.hub.sources.file_names import CONFIG, PIPELINE_CONFIG
from exporter.hub.sources.missing_weights import MissingWeights
from exporter.hub.sources.pretrained import quiet_transformers
from exporter.runtime.signature import listed

_DENOISERS = ("unet", "transformer")
_SIZES = (BATCH, Dim(0, "height"), Dim(0, "width"), Dim(0, "sequence_length"))


@torch.no_grad()
def from_diffusers(checkpoint: Checkpoint, choices: Choices) -> Source:
    if choices.task:
        raise InvalidInputError(f"--task applies to models of transformers, and {checkpoint.name} is of diffusers")
    check_size_names(choices.sizes, [{"sample": _SIZES}])
    is_pipeline = checkpoint.has(PIPELINE_CONFIG)
    kind = checkpoint.read(PIPELINE_CONFIG if is_pipeline else CONFIG).get("_class_name")
    if not isinstance(kind, str) or not hasattr(diffusers, kind):
        raise InvalidInputError(f"{checkpoint.name} is a {kind}, which diffusers {diffusers.__version__} does not have")
    with quiet_transformers(), loading_errors(checkpoint.name):
        load = _load_pipeline if is_pipeline else _load_model
        loaded = load(getattr(diffusers, kind), checkpoint, choices.dtype or torch.float32)
    if is_pipeline:
        parts, sidecars = _of_pipeline(loaded, checkpoint, choices)
    elif _is_vae(loaded):
        parts = list(vae_parts(loaded, choices))
        sidecars = [_InFolder(part.role, _Config(loaded)) for part in parts]
    else:
        parts, sidecars = [denoiser_part(loaded, "model", choices)], [_Config(loaded)]
    folder = checkpoint.folder if checkpoint.is_local else None
    return Source(f"{checkpoint.name} ({kind})", tuple(parts), tuple(sidecars), folder, None, (checkpoint.folder,))


def _load_pipeline(kind: Any, checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    """Its models are loaded one by one, since a pipeline does not tell which weights they lack."""
    libraries, models = {"diffusers": diffusers, "transformers": transformers}, {}
    for name, entry in checkpoint.read(PIPELINE_CONFIG).items():
        if name.startswith((*_DENOISERS, "text_encoder", "vae")) and isinstance(entry, list) and entry[0] in libraries:
            models[name] = _load_model(getattr(libraries[entry[0]], entry[1]), checkpoint, dtype, name)
    return kind.from_pretrained(checkpoint.name, revision=checkpoint.revision, torch_dtype=dtype, **models)


def _load_model(kind: Any, checkpoint: Checkpoint, dtype: torch.dtype, subfolder: str = "") -> Any:
    options = {"revision": checkpoint.revision or "main", "subfolder": subfolder, "torch_dtype": dtype}
    model, found = kind.from_pretrained(checkpoint.name, output_loading_info=True, **options)
    name = f"{checkpoint.name}/{subfolder}".rstrip("/")
    if (missing := MissingWeights.of(name, model, found["missing_keys"], found["unexpected_keys"])).tensors:
        missing.refuse()
    return model


def _of_pipeline(
    pipeline: diffusers.DiffusionPipeline, checkpoint: Checkpoint, choices: Choices
) -> tuple[list[Part], list[Sidecar]]:
    if choices.inputs is not None:
        raise InvalidInputError(
            f"--inputs describes one model; name a component's folder, as in {checkpoint.name}/unet"
        )
    components = {name: component for name, component in pipeline.components.items() if component is not None}
    # A UNet accepts a mask too, but its pipelines give it none.
    is_masked = "transformer" in components and "encoder_attention_mask" in parameters_of(components["transformer"])
    parts: list[Part] = []
    sidecars: list[Sidecar] = []
    left_out = []
    for name, component in sorted(components.items(), key=lambda item: (_is_vae(item[1]), item[0])):
        own: tuple[Part, ...] = ()
        if name in _DENOISERS:
            own = (denoiser_part(component, name, choices),)
        elif name.startswith("text_encoder"):
            own = (text_encoder_part(component, name, is_masked, choices),)
        elif _is_vae(component):
            own = vae_parts(component, dataclasses.replace(choices, sizes={}))
        elif isinstance(component, torch.nn.Module):
            left_out.append(name)
        elif isinstance(component, transformers.PreTrainedTokenizerBase):
            sidecars.append(_InFolder(name, _Vocabulary(component)))
            sidecars.append(_InFolder(name, ProcessorFiles(component, checkpoint.folder / name)))
        else:
            sidecars.append(_InFolder(name, component))
        parts += own
        sidecars += [_InFolder(part.role, _Config(component)) for part in own]
    if not any(part.role in _DENOISERS for part in parts):
        raise InvalidInputError(
            f"{checkpoint.name} has no unet and no transformer; name the folder of one of its models"
        )
    if left_out:
        warnings.warn(f"the exported pipeline has no {listed(left_out)}", stacklevel=2)
    index = checkpoint.read(PIPELINE_CONFIG) | {name: [None, None] for name in left_out}
    return parts, [*sidecars, _Index(index)]


def _is_vae(model: object) -> bool:
    return isinstance(model, diffusers.ModelMixin) and hasattr(model, "encode") and hasattr(model, "decode")


@dataclasses.dataclass(frozen=True)
class _InFolder:
    name: str
    sidecar: Sidecar

    def save_pretrained(self, folder: Path) -> None:
        (folder / self.name).mkdir(exist_ok=True)
        self.sidecar.save_pretrained(folder / self.name)


@dataclasses.dataclass(frozen=True)
class _Config:
    model: diffusers.ModelMixin | transformers.PreTrainedModel

    def save_pretrained(self, folder: Path) -> None:
        if isinstance(self.model, diffusers.ModelMixin):
            self.model.save_config(folder)
        else:
            self.model.config.save_pretrained(folder)
        _write_config(folder / CONFIG, json.loads((folder / CONFIG).read_bytes()))


@dataclasses.dataclass(frozen=True)
class _Vocabulary:
    """optimum loads a pipeline's tokenizer as the slow class of transformers 4, which cannot read tokenizer.json."""

    tokenizer: transformers.PreTrainedTokenizerBase

    def save_pretrained(self, folder: Path) -> None:
        if backend := getattr(self.tokenizer, "backend_tokenizer", None):
            backend.model.save(str(folder))


@dataclasses.dataclass(frozen=True)
class _Index:
    fields: dict[str, object]

    def save_pretrained(self, folder: Path) -> None:
        _write_config(folder / PIPELINE_CONFIG, self.fields)


def _write_config(path: Path, fields: dict[str, object]) -> None:
    """Without the folder that it was loaded from."""
    kept = {name: value for name, value in fields.items() if name != "_name_or_path"}
    path.write_text(json.dumps(kept, indent=2) + "\n")
