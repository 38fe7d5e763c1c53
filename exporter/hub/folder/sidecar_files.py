"""The files beside a model's graphs: its config, its tokenizer or processor, and what each client asks for.

A graph holds their digests, so that it is never run with another model's.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from exporter.errors import ModelFileError
from exporter.files import atomic
from exporter.files.reading import read_metadata
from exporter.hub.folder.graph_files import HUB_FOLDER
from exporter.hub.parts import Sidecar
from exporter.hub.sources.file_names import CONFIG, GENERATION_CONFIG, PROCESSOR_FILES, VOCABULARY_FILES
from exporter.runtime.signature import listed

FILES_KEY = "onnx_ops.files"  # in a graph's metadata
_RECORD = ".onnx-ops.json"  # which of a folder's files an export wrote, and for which graphs
_READ_WITH_A_GRAPH = (CONFIG, GENERATION_CONFIG, *PROCESSOR_FILES)


def find_sidecar_files(graph: Path) -> Path:
    folder, _ = _current_and_next_folder(graph, graph.parent)
    outer = graph.absolute().parents[1:2] if graph.absolute().parent.name == HUB_FOLDER else ()
    own = _digests_in(graph)
    others = [graph.parent, *sorted(graph.parent.glob("*.files*"))] if own else []  # a copy has another name
    candidates = [candidate for candidate in (folder, *outer, *others) if (candidate / CONFIG).is_file()]
    if not candidates:
        raise ModelFileError(f"there is no {CONFIG} in {folder}; `onnx-ops export` saves it there, with the tokenizer")
    for candidate in candidates:
        if not _Record(candidate).files_of_another_model(own):
            return candidate
    raise ModelFileError(
        f"{graph} was exported with other files than {listed(_Record(candidates[0]).files_of_another_model(own), 3)} "
        f"in {candidates[0]}; put it in a folder with its own, or export it again"
    )


def stage(sidecars: Iterable[Sidecar], staged: Path) -> None:
    """Write them to a temporary folder."""
    for sidecar in sidecars:
        from exporter.hub.sources.pretrained import quiet_transformers  # the user's own model has none, and needs none

        with quiet_transformers(), atomic.writing_errors("the files beside the model"):
            sidecar.save_pretrained(staged)


@dataclasses.dataclass(frozen=True)
class SidecarPlan:
    """Where the staged files go, and what they replace."""

    folder: Path
    names: Sequence[str]
    _staged: Path
    _graphs: Sequence[Path]
    _written: Mapping[str, str | None]
    _removed: Sequence[str]

    @classmethod
    def of(
        cls, staged: Path, root: Path, graphs: Sequence[Path], checkpoint: Path | None, *, needs_root: bool
    ) -> SidecarPlan:
        """In `root`; or, if someone else's files are there, in a new folder named after the main graph."""
        current, fresh = _current_and_next_folder(graphs[-1], root)
        files = sorted(path for path in staged.rglob("*") if path.is_file())
        new = {path.relative_to(staged).as_posix(): _digest(path) for path in files}
        folder = root if needs_root or not new else current
        outdated = _Record(folder).files_only_for(graphs) if folder == root else set()
        taken = {name for name in (*new, *_READ_WITH_A_GRAPH) if os.path.lexists(folder / name)} - outdated
        if checkpoint is not None and folder.exists() and checkpoint.samefile(folder):  # the originals are there
            new, taken = {name: digest for name, digest in new.items() if name not in taken}, set()
        in_the_way = sorted(name for name in taken if _digest(folder / name) != new.get(name)) if new else []
        if in_the_way and needs_root:
            raise ModelFileError(
                f"cannot export to {root}: {listed(in_the_way, 3)} there would be taken for this model's, and may "
                "belong to another or have been edited; choose an empty folder, or remove them"
            )
        if in_the_way:
            folder, outdated, taken = fresh, set(), set()
        written = {name: digest for name, digest in new.items() if name not in taken}
        return cls(folder, list(new), staged, graphs, written, sorted(outdated - new.keys()))

    def metadata(self) -> dict[str, str]:
        """For the main graph."""
        names = (name for name in _READ_WITH_A_GRAPH if name not in self._removed)
        digests = {name: self._written.get(name) or _digest(self.folder / name) for name in names}
        held = {name: digest for name, digest in digests.items() if digest}
        return {FILES_KEY: json.dumps(held, separators=(",", ":"))} if any(self._staged.iterdir()) else {}

    def drafted(self, owner: contextlib.ExitStack) -> Callable[[], None]:
        """Does all that can fail for want of room. Returns what gives the files their names."""
        drafts: dict[Path, Path] = {}
        sources = {name: self._staged / name for name in self._written}
        if self.names or self._removed:
            sources[_RECORD] = self._staged / _RECORD
            sources[_RECORD].write_text(_Record(self.folder).text_with(self._graphs, self._written, self._removed))
        for name, source in sources.items():
            path = self.folder / name
            owner.enter_context(atomic.folder_for(path))
            draft = atomic.drafting(path.parent, atomic.mode_of(path), owner)
            with atomic.writing_errors(path), source.open("rb") as original, draft as (drafts[path], file):
                shutil.copyfileobj(original, file)

        def commit() -> None:
            with atomic.writing_errors(self.folder):
                for name in self._removed:
                    (self.folder / name).unlink(missing_ok=True)
                for path, draft in drafts.items():
                    os.replace(draft, path)

        return commit


class _Record:
    """Lets an export replace the files of the graph that it replaces. Left there, they would mislead a client."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._graphs: list[str] = []
        self._files: dict[str, str] = {}
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # then no file counts as ours
            fields = json.loads((folder / _RECORD).read_bytes())
            self._graphs, self._files = list(map(str, fields["graphs"])), dict(fields["files"])

    def files_only_for(self, graphs: Sequence[Path]) -> set[str]:
        """Those that are as an export wrote them, if no graph but these needs them."""
        if any((path := self._folder / name).exists() and path not in graphs for name in self._graphs):
            return set()
        inside = {
            name for name in self._files if (self._folder / name).resolve().is_relative_to(self._folder.resolve())
        }
        return {name for name in inside if _digest(self._folder / name) == self._files[name]}

    def files_of_another_model(self, own: Mapping[str, str]) -> list[str]:
        """Those that an export wrote for another graph, and a vocabulary from elsewhere. The user may edit the rest."""
        present = (name for name in _READ_WITH_A_GRAPH if name in own and (self._folder / name).is_file())
        changed = (name for name in present if _digest(self._folder / name) != own[name])
        return [
            name
            for name in changed
            if (self._files[name] != own[name] if name in self._files else name in VOCABULARY_FILES)
        ]

    def text_with(self, graphs: Sequence[Path], written: Mapping[str, str | None], removed: Sequence[str]) -> str:
        names = sorted({*self._graphs, *(Path(os.path.relpath(path, self._folder)).as_posix() for path in graphs)})
        left = (name for name in self._files if name not in removed and (self._folder / name).exists())
        files = {**{name: self._files[name] for name in left}, **written}
        return json.dumps({"graphs": names, "files": files}, indent=2, sort_keys=True)


def _digests_in(graph: Path) -> dict[str, str]:
    try:
        return dict(json.loads(read_metadata(graph).get(FILES_KEY, "{}")))
    except (ValueError, TypeError) as error:
        raise ModelFileError(f"the metadata {FILES_KEY!r} of {graph} is damaged: {error}") from error


def _digest(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _current_and_next_folder(graph: Path, root: Path) -> tuple[Path, Path]:
    """Of the series: the root, `NAME.files`, `NAME.files.2` and so on."""
    current, following, number = root, graph.with_suffix(".files"), 2
    while os.path.lexists(following):
        current, following, number = following, graph.with_suffix(f".files.{number}"), number + 1
    return current, following
