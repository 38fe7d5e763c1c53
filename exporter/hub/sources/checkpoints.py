"""A checkpoint on the Hugging Face Hub or in a folder: what kind it is, and its small files."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.util
import json
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors

from exporter.errors import InvalidInputError, ModelFileError, OnnxOpsError
from exporter.hub.sources.file_names import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG, PIPELINE_CONFIG, PROCESSOR_FILES
from exporter.hub.sources.unsupported import describe_folder
from exporter.runtime.signature import listed

_MARKERS = (CONFIG, ADAPTER_CONFIG, PIPELINE_CONFIG)


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    name: str
    revision: str | None
    folder: Path  # of a repository, the snapshot in the local cache, which holds what has been fetched

    @classmethod
    def open(cls, name: str, revision: str | None = None) -> Checkpoint:
        if not Path(name).is_dir():
            checkpoint = cls(name, revision, _download_marker(name, revision).parent)
            checkpoint.fetch([*_MARKERS, *PROCESSOR_FILES, GENERATION_CONFIG, "modules.json", "*sentence*.json"])
            return checkpoint
        if not any(Path(name, marker).is_file() for marker in _MARKERS):
            raise ModelFileError(f"the folder {name} has no {CONFIG}; {describe_folder(Path(name))}")
        return cls(name, revision, Path(name))

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_dir()

    def has(self, file: str) -> bool:
        return (self.folder / file).is_file()

    def read(self, file: str) -> dict[str, Any]:
        """A JSON file's fields; none if there is no such file."""
        with loading_errors(self.folder / file):
            return dict(json.loads((self.folder / file).read_bytes())) if self.has(file) else {}

    def unused_packages(self, runs_own_code: bool) -> tuple[str, ...]:
        """What transformers imports wherever it is installed, though only other kinds of checkpoint need it."""
        is_plain = self.has(CONFIG) and not self.has(ADAPTER_CONFIG) and not self.has(PIPELINE_CONFIG)
        config = json.dumps(self.read(CONFIG))
        if runs_own_code or not is_plain or "quantization_config" in config or "_diffusers_version" in config:
            return ()
        may_use_timm = any(word in config for word in ("timm", "backbone", "vision"))
        return ("peft", "torchao", *(["timm"] if self.has("modules.json") and not may_use_timm else []))

    def fetch(self, patterns: Sequence[str]) -> None:
        """Afterwards, a file of these that is not in `folder` is not in the repository either."""
        if self.is_local:
            return
        try:
            with _without_progress_bars():
                snapshot = huggingface_hub.snapshot_download(
                    self.name, revision=self.revision, allow_patterns=list(patterns)
                )
            if Path(snapshot).name != self.folder.name:  # the commit
                raise OSError("it changed during the download")
            # Where the Hub does not answer, the client returns the cache. It checks that only if it has a listing.
            if not huggingface_hub.is_offline_mode() and not self._has_cached_listing():
                files = huggingface_hub.list_repo_files(self.name, revision=self.revision)
                for file in huggingface_hub.utils.filter_repo_objects(files, allow_patterns=list(patterns)):
                    huggingface_hub.hf_hub_download(self.name, file, revision=self.revision)
        except Exception as error:  # those of httpx are no OSError
            raise ModelFileError(f"cannot download the files of {self.name}: {first_line(error)}") from error

    def _has_cached_listing(self) -> bool:
        try:
            huggingface_hub.get_cached_repo_tree(self.name, revision=self.revision)
        except hub_errors.CachedRepoTreeNotFoundError:
            return False
        return True


@dataclasses.dataclass(frozen=True)
class CopiedFiles:
    """Files that go beside the graph as they are: older libraries read them, unlike what transformers 5 saves."""

    source: Path
    patterns: Sequence[str]

    def save_pretrained(self, folder: Path) -> None:
        for path in (path for pattern in self.patterns for path in self.source.glob(pattern) if path.is_file()):
            copy = folder / path.relative_to(self.source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)


def repository_of(name: str) -> str:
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


@contextlib.contextmanager
def _without_progress_bars() -> Iterator[None]:
    were_shown = not huggingface_hub.utils.are_progress_bars_disabled()
    if were_shown:
        huggingface_hub.utils.disable_progress_bars()
    try:
        yield
    finally:
        if were_shown:
            huggingface_hub.utils.enable_progress_bars()


def _download_marker(name: str, revision: str | None) -> Path:
    """Asked for directly, because the client's errors tell apart what transformers reports as one."""
    errors = []
    for marker in _MARKERS:
        try:
            return Path(huggingface_hub.hf_hub_download(name, marker, revision=revision))
        except Exception as error:
            errors.append(error)
    raise _explained(errors[0], name, revision) from errors[0]


def _explained(error: Exception, name: str, revision: str | None) -> OnnxOpsError:
    match error:
        case hub_errors.HFValidationError():
            return InvalidInputError(f"{name!r} is not a folder, a timm name or a valid Hugging Face id")
        case hub_errors.GatedRepoError():
            return InvalidInputError(f"{name} is gated; ask for access on its page, then run `hf auth login`")
        case hub_errors.RevisionNotFoundError():
            return InvalidInputError(f"{name} has no revision {revision!r}")
        case hub_errors.RemoteEntryNotFoundError():
            return InvalidInputError(f"{name} has no {CONFIG}, so it holds no model of transformers, timm or diffusers")
    responses = (getattr(failure, "response", None) for failure in (error, error.__cause__))
    if any(getattr(response, "status_code", None) in (401, 403, 404) for response in responses):
        return InvalidInputError(
            f"there is no folder, timm model or Hugging Face model named {name!r}; "
            "check the spelling, or run `hf auth login` if it is private"
        )
    cause = error.__cause__ if isinstance(error.__cause__, Exception) else error
    return ModelFileError(
        f"cannot reach the Hugging Face Hub, and {name} is not in the local cache: {first_line(cause)}"
    )
