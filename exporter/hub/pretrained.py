"""Loading a model of transformers or timm, from the Hugging Face Hub or from a folder."""

from __future__ import annotations

import contextlib
import copy
import importlib.util
import json
import types
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from huggingface_hub import errors as hub_errors

from exporter.errors import InvalidInputError, ModelFileError, OnnxOpsError
from exporter.hub.graphs import parts_of
from exporter.hub.parts import Choices, Source
from exporter.hub.tasks import TASKS
from exporter.runtime.signature import listed


def from_pretrained(name: str, choices: Choices) -> Source:
    folder = Path(name) if Path(name).is_dir() else None
    if folder is None:
        name = _repository_of(name)
    _check_code_is_allowed(name, _raw_config(name, folder, choices.revision), choices)
    options = {"revision": choices.revision or "main", "trust_remote_code": choices.trust_remote_code}
    with quiet_transformers():
        with loading_errors(name):
            config = transformers.AutoConfig.from_pretrained(name, **options)
            config.architectures = config.architectures or []
            (getattr(config, "model_args", None) or {}).pop("num_classes", None)  # timm would be given it twice
            model, found = _model_class(config, choices.task).from_pretrained(
                name, config=config, dtype=choices.dtype or torch.float32, output_loading_info=True, **options
            )
        if missing := sorted(found["missing_keys"]):
            effect = "they are random, which is harmless only if inference never reads them"
            warnings.warn(f"{name} has no weights for {listed(missing, 4)}; {effect}", stacklevel=2)
        processor = load_processor(name, **options)
        config = copy.deepcopy(model.config)
        config.architectures = [type(model).__name__]
        companions = config, processor, model.generation_config if model.can_generate() else None
        parts = parts_of(model, processor, choices)
    description = f"{name} ({', '.join(filter(None, [type(model).__name__, choices.task or _task_of(model)]))})"
    return Source(description, parts, tuple(one for one in companions if one is not None), folder)


def load_processor(name: str, **options: Any) -> Any:
    """The processor, or the tokenizer, image processor or feature extractor if that is all there is; else None."""
    try:
        processor = transformers.AutoProcessor.from_pretrained(name, **options)
    except Exception as error:
        if "Unrecognized processing class" not in str(error):
            warnings.warn(f"cannot load the tokenizer or processor of {name}: {first_line(error)}", stacklevel=2)
        return None
    if not isinstance(processor, transformers.PreTrainedTokenizerBase):
        return processor
    # Where a tokenizer's files are missing, transformers makes up one that knows next to nothing.
    found = {"tokenizer": processor} if len(processor) > len(processor.all_special_ids) + 1 else {}
    for kind, loader in (("image_processor", "AutoImageProcessor"), ("feature_extractor", "AutoFeatureExtractor")):
        with contextlib.suppress(Exception):  # most repositories with a tokenizer have neither
            found[kind] = getattr(transformers, loader).from_pretrained(name, **options)
    return _Bundle(**found) if found else None


class _Bundle(types.SimpleNamespace):
    """The members of a processor, for a repository that names no class to hold them."""

    def save_pretrained(self, folder: Path) -> None:
        for member in vars(self).values():
            member.save_pretrained(folder)


@contextlib.contextmanager
def quiet_transformers() -> Iterator[None]:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


@contextlib.contextmanager
def loading_errors(name: object) -> Iterator[None]:
    try:
        yield
    except OnnxOpsError:
        raise
    except Exception as error:  # transformers, timm, safetensors and the hub's client share no base
        raise ModelFileError(f"cannot load {name}: {first_line(error)}") from error


def first_line(error: Exception) -> str:
    if isinstance(error, KeyError):  # its text is the key alone
        return f"unknown name {error}"[:400]
    first, *rest = map(str.strip, str(error).strip().split("\n"))
    return " ".join([first, *rest[: first.endswith(":")]])[:400] or type(error).__name__


def _repository_of(name: str) -> str:
    """timm's models live on the Hub too, and transformers loads them from there."""
    name = name.removeprefix("hf-hub:").removeprefix("hf_hub:")
    bare = name.removeprefix("timm/")
    if "/" in bare or not importlib.util.find_spec("timm"):
        return name
    import timm

    if not timm.is_model(bare):
        return name
    try:
        repository = getattr(timm.models.get_pretrained_cfg(bare), "hf_hub_id", None)
    except RuntimeError:
        repository = None
    if not repository:
        known = timm.list_pretrained(bare.partition(".")[0] + ".*")
        raise InvalidInputError(f"timm has no weights named {bare!r}; for this architecture it has {listed(known)}")
    return repository


def _raw_config(name: str, folder: Path | None, revision: str | None) -> dict[str, Any]:
    path = folder / "config.json" if folder else _download_config(name, revision)
    if not path.is_file():
        raise ModelFileError(f"the folder {name} has no config.json, so it holds no model of transformers or timm")
    with loading_errors(path):
        return dict(json.loads(path.read_bytes()))


def _download_config(name: str, revision: str | None) -> Path:
    """Asked for directly, because the client's errors tell apart what transformers reports as one."""
    try:
        return Path(huggingface_hub.hf_hub_download(name, "config.json", revision=revision))
    except hub_errors.HFValidationError:
        raise InvalidInputError(f"{name!r} is not a folder, a timm name or a valid Hugging Face id") from None
    except hub_errors.GatedRepoError as error:
        raise InvalidInputError(f"{name} is gated; ask for access on its page, then run `hf auth login`") from error
    except hub_errors.RevisionNotFoundError as error:
        raise InvalidInputError(f"{name} has no revision {revision!r}") from error
    except hub_errors.RemoteEntryNotFoundError as error:
        raise InvalidInputError(f"{name} has no config.json, so it holds no model of transformers or timm") from error
    except Exception as error:
        responses = (getattr(one, "response", None) for one in (error, error.__cause__))
        if any(getattr(response, "status_code", None) in (401, 403, 404) for response in responses):
            raise InvalidInputError(
                f"there is no folder, timm model or Hugging Face model named {name!r}; "
                "check the spelling, or run `hf auth login` if it is private"
            ) from error
        cause = error.__cause__ if isinstance(error.__cause__, Exception) else error
        raise ModelFileError(
            f"cannot reach the Hugging Face Hub, and {name} is not in the local cache: {first_line(cause)}"
        ) from error


def _check_code_is_allowed(name: str, config: dict[str, Any], choices: Choices) -> None:
    if (
        "auto_map" in config
        and config.get("model_type") not in transformers.CONFIG_MAPPING
        and not choices.trust_remote_code
    ):
        raise InvalidInputError(f"{name} brings its own Python code; read it, then pass --trust-remote-code to run it")


def _model_class(config: Any, task: str | None) -> Any:
    if task is not None:
        if task not in TASKS:
            raise InvalidInputError(f"there is no task {task!r}; the tasks are {', '.join(TASKS)}")
        if task not in (possible := _tasks_for(config)):
            raise InvalidInputError(f"a {config.model_type} model cannot do {task}; it can do {', '.join(possible)}")
        return getattr(transformers, TASKS[task])
    for architecture in config.architectures:
        for loader, reference in getattr(config, "auto_map", {}).items():
            if str(reference).endswith(f".{architecture}") and hasattr(transformers, loader):
                return getattr(transformers, loader)
        if hasattr(transformers, architecture):
            return getattr(transformers, architecture)
    # No class is named, as in timm's configs, or one that transformers no longer has.
    likely = ["text2text-generation", "image-classification" if config.num_labels else None, "feature-extraction"]
    possible = _tasks_for(config)
    return getattr(
        transformers, TASKS[next((task for task in likely if task and task in possible), "feature-extraction")]
    )


def _tasks_for(config: Any) -> list[str]:
    own = getattr(config, "auto_map", {})
    return [task for task, loader in TASKS.items() if loader in own or _classes_for(config, loader)]


def _task_of(model: Any) -> str | None:
    return next((task for task, loader in TASKS.items() if type(model) in _classes_for(model.config, loader)), None)


def _classes_for(config: Any, loader: str) -> tuple[type, ...]:
    classes = getattr(transformers, loader)._model_mapping.get(type(config), ())
    return tuple(classes) if isinstance(classes, list | tuple) else (classes,)
