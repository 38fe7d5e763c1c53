"""Loading a model of transformers or timm, from the Hugging Face Hub or from a folder."""

from __future__ import annotations

import contextlib
import copy
import types
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers

from exporter.errors import InvalidInputError
from exporter.hub.folder.tokenizer_files import ProcessorFiles
from exporter.hub.graphs.layouts import Processor
from exporter.hub.graphs.transformers_graphs import parts_of, plain_part, predicts_otherwise
from exporter.hub.parts import Choices, Sidecar, Source
from exporter.hub.sources import sentence_embeddings
from exporter.hub.sources.adapters import Adapter
from exporter.hub.sources.checkpoints import Checkpoint, first_line, loading_errors
from exporter.hub.sources.dtypes import cast_model
from exporter.hub.sources.file_names import CONFIG, GENERATION_CONFIG, PROCESSOR_FILES
from exporter.hub.sources.missing_weights import MissingWeights
from exporter.hub.sources.tasks import TASKS

_PREPROCESSOR = "preprocessor_config.json"


def from_pretrained(checkpoint: Checkpoint, choices: Choices, adapter: Adapter | None = None) -> Source:
    base = adapter.base if adapter else checkpoint
    task = choices.task or (adapter.task if adapter else None)
    described = checkpoint if sentence_embeddings.is_embedder(checkpoint) else base
    is_embedder = task in (None, "feature-extraction") and sentence_embeddings.is_embedder(described)
    owner = checkpoint if checkpoint.has("tokenizer_config.json") or checkpoint.has(_PREPROCESSOR) else base
    with quiet_transformers():
        model, missing = _load_model(base, task, is_embedder, choices, adapter)
        processor = load_processor(owner, choices.trust_remote_code)
        if adapter:  # merged before the cast, or half precision would round much of it away
            model = adapter.merged_into(model, lambda model: plain_part(model, processor, choices))
            model.config.dtype = choices.dtype or torch.float32
            cast_model(model, model.config.dtype, buffers=False)  # as in from_pretrained
        config = copy.deepcopy(model.config)
        config.architectures = [type(model).__name__]
        # In the Hub's layout, one config serves the graphs of every precision.
        config.dtype = None if choices.hub_layout else choices.narrowed_to or config.dtype
        parts = parts_of(model, processor, choices)
        missing.check_unused_by(parts)
        generation = (config, model.generation_config) if _generates_as_a_decoder(model) else None
        files = None if processor is None else ProcessorFiles(processor, owner.folder)
        modules = [sentence_embeddings.module_files(described)] if is_embedder or task is None else []
        if files is not None:
            files = sentence_embeddings.with_text_settings(files, described)
        if is_embedder:
            part, files = sentence_embeddings.with_sentence_embedding(
                parts[0], files, described, choices.trust_remote_code, is_adapted=described is not checkpoint
            )
            parts = (part,)
    sidecars: list[Sidecar] = [*(generation or [config]), *filter(None, [files]), *modules]
    facts = [type(model).__name__, task or _task_of(model), f"merged into {base.name}" if adapter else None]
    description = f"{checkpoint.name} ({', '.join(filter(None, facts))})"
    folder = checkpoint.folder if checkpoint.is_local else None
    return Source(description, parts, tuple(sidecars), folder, generation, (checkpoint.folder, base.folder))


def _generates_as_a_decoder(model: transformers.PreTrainedModel) -> bool:
    """Without a generation config, neither `generate` nor a client takes the graph for one."""
    if model.can_generate() and predicts_otherwise(model):
        cause = "its own `generate` does not take the next token from the last logits of `forward`"
        warnings.warn(f"the graph computes logits, and cannot generate: {cause}", stacklevel=3)
        return False
    return model.can_generate()


def _load_model(
    checkpoint: Checkpoint, task: str | None, is_embedder: bool, choices: Choices, adapter: Adapter | None
) -> tuple[transformers.PreTrainedModel, MissingWeights]:
    name, options = checkpoint.name, _load_options(checkpoint, choices.trust_remote_code)
    dtype = torch.float32 if adapter else choices.dtype or torch.float32
    _check_code_is_allowed(name, checkpoint.read(CONFIG), choices)
    checkpoint.read(GENERATION_CONFIG)  # transformers takes a damaged one for none
    with loading_errors(name):
        config = transformers.AutoConfig.from_pretrained(name, **options)
        config.architectures = config.architectures or []
        (getattr(config, "model_args", None) or {}).pop("num_classes", None)  # timm would be given it twice
        if is_embedder and task is None and any("For" in head or "Head" in head for head in config.architectures):
            task = "feature-extraction"  # sentence-transformers drops the head that the config names
        if adapter and adapter.label_count not in (None, config.num_labels):
            config.num_labels = adapter.label_count
        model, found = _model_class(config, task).from_pretrained(
            name, config=config, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True, **options
        )
    # Weights of another shape are random too, and only this list names them.
    lacking = [*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])]
    missing = [key for key in lacking if not (adapter and adapter.supplies(key))]
    return model, MissingWeights.of(name, model, missing, found["unexpected_keys"])


def _load_options(checkpoint: Checkpoint, trust_remote_code: bool) -> dict[str, object]:
    return {"revision": checkpoint.revision or "main", "trust_remote_code": trust_remote_code}


def load_processor(checkpoint: Checkpoint, trust_remote_code: bool) -> Processor | None:
    """The processor, or the tokenizer, image processor or feature extractor if that is all there is; else None."""
    name, options = checkpoint.name, _load_options(checkpoint, trust_remote_code)
    try:
        processor = transformers.AutoProcessor.from_pretrained(name, **options)
    except Exception as error:
        for file in (file for file in PROCESSOR_FILES if file.endswith(".json")):
            checkpoint.read(file)  # raises for a damaged one
        if "Unrecognized processing class" not in str(error):
            warnings.warn(f"cannot load the tokenizer or processor of {name}: {first_line(error)}", stacklevel=2)
        return None
    if not isinstance(processor, transformers.PreTrainedTokenizerBase):
        return processor
    # Where a tokenizer's files are missing, transformers makes up one that knows next to nothing.
    found = {"tokenizer": processor} if len(processor) > len(processor.all_special_ids) + 1 else {}
    for kind, loader in (("image_processor", "AutoImageProcessor"), ("feature_extractor", "AutoFeatureExtractor")):
        if checkpoint.has(_PREPROCESSOR) or checkpoint.has("processor_config.json") or "tokenizer" not in found:
            with contextlib.suppress(Exception):  # those files seldom describe both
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


def _check_code_is_allowed(name: str, config: dict[str, object], choices: Choices) -> None:
    has_own_code = "auto_map" in config and config.get("model_type") not in transformers.CONFIG_MAPPING
    if has_own_code and not choices.trust_remote_code:
        raise InvalidInputError(f"{name} brings its own Python code; read it, then pass --trust-remote-code to run it")


def _model_class(config: transformers.PreTrainedConfig, task: str | None) -> type[transformers.PreTrainedModel]:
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
    task = next((task for task in likely if task and task in possible), "feature-extraction")
    return getattr(transformers, TASKS[task])


def _tasks_for(config: transformers.PreTrainedConfig) -> list[str]:
    own = getattr(config, "auto_map", {})
    return [task for task, loader in TASKS.items() if loader in own or _classes_for(config, loader)]


def _task_of(model: transformers.PreTrainedModel) -> str | None:
    return next((task for task, loader in TASKS.items() if type(model) in _classes_for(model.config, loader)), None)


def _classes_for(config: transformers.PreTrainedConfig, loader: str) -> tuple[type, ...]:
    classes = getattr(transformers, loader)._model_mapping.get(type(config), ())
    return tuple(classes) if isinstance(classes, list | tuple) else (classes,)
