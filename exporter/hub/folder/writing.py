"""Exporting all of a source: its graphs, and the files beside them."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import secrets
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import onnx_ir as ir

from exporter.api.exported import ExportedModel
from exporter.api.publishing import Withheld, mark_unvalidated
from exporter.errors import CaptureError, InvalidInputError, ModelFileError, UnsupportedError
from exporter.files import atomic
from exporter.files.drafts import DraftFile
from exporter.files.reading import is_model, read_metadata, real_path
from exporter.files.saving import check_destination
from exporter.graph.editing import Builder, Editor
from exporter.graph.naming import register_constants
from exporter.hub.folder.graph_files import PAIR_KEY, graph_beside, graph_in, is_component
from exporter.hub.folder.merging import merge_steps
from exporter.hub.folder.sidecar_files import SidecarPlan, stage
from exporter.hub.parts import Part, Source
from exporter.interface.metadata import METADATA_KEY
from exporter.isolation.interrupts import termination_unwinds, uninterrupted
from exporter.reports.export_report import ExportReport

Export = Callable[[Part, os.PathLike[str]], ExportedModel]

_ROLE_KEY = "onnx_ops.role"  # in the metadata of each of a model's several graphs


@dataclasses.dataclass(frozen=True)
class Destination:
    path: Path
    is_file: bool
    hub_suffix: str | None  # None in the default layout

    @classmethod
    def of(cls, output: str, hub_suffix: str | None) -> Destination:
        if not output:
            raise InvalidInputError("the output path is empty")
        path = Path(output)
        is_file = not path.is_dir() and not output.endswith(("/", os.sep)) and (path.suffix == ".onnx" or path.exists())
        if is_file and hub_suffix is not None:
            raise InvalidInputError(f"--layout hub writes a folder, and {output} names a file")
        return cls(path, is_file, hub_suffix)

    @property
    def folder(self) -> Path:
        return self.path.parent if self.is_file else self.path

    def graphs_of(self, source: Source) -> list[Path]:
        *helpers, main = (part.role for part in source.parts)
        if not self.is_file:
            return [graph_in(self.path, role, self.hub_suffix) for role in (*helpers, main)]
        if is_component(main) and len(helpers) > 1:
            raise InvalidInputError(f"a pipeline is written to a folder, and {self.path} names a file")
        return [*(graph_beside(self.path, role) for role in helpers), self.path]

    def prepared(self) -> contextlib.AbstractContextManager[None]:
        """Checked before any download."""
        holds_something = self.is_file and self.path.is_file() and self.path.stat().st_size
        if holds_something and real_path(self.path).suffix != ".onnx" and not is_model(self.path):
            raise ModelFileError(f"cannot write {self.path}: it holds no ONNX model, and would be lost")
        return atomic.folder_for(self.path if self.is_file else graph_in(self.path, "model", self.hub_suffix))

    def check_replaceable(self, parts: Sequence[Part], paths: Sequence[Path]) -> None:
        """A file that the user did not name must come from an earlier export to this place."""
        pair = read_metadata(paths[-1]).get(PAIR_KEY)
        for part, path in zip(parts, paths, strict=True):
            if os.path.lexists(path) and path != self.path:
                found = read_metadata(path)
                is_partner = found.get(_ROLE_KEY) == part.role or (pair is not None and found.get(PAIR_KEY) == pair)
                if not (METADATA_KEY in found if path == paths[-1] else is_partner):
                    raise ModelFileError(
                        f"cannot write {path}: it is not this model's from an earlier export, and would be lost; "
                        "move it, or export to another place"
                    )


@dataclasses.dataclass(frozen=True)
class Written:
    reports: dict[Path, ExportReport]
    sidecars: SidecarPlan


def write_source(source: Source, destination: Destination, export: Export, external_data: bool | None) -> Written:
    """No file gets its name until every graph has passed and every file is on the disk."""
    paths = destination.graphs_of(source)
    with termination_unwinds(), contextlib.ExitStack() as owner:
        for path in paths:
            owner.enter_context(atomic.folder_for(path))
            check_destination(path, external_data)
        destination.check_replaceable(source.parts, paths)
        staged = Path(owner.enter_context(tempfile.TemporaryDirectory(prefix="onnx-ops-")))
        if not atomic.is_stream(paths[-1]):
            stage(source.sidecars, staged)
        _plan(source, destination, staged)  # refuses before the work is spent
        reports, files = _draft_graphs(source.parts, paths, export, external_data, owner)
        if source.generation is not None and paths[-1] == graph_in(destination.folder, "model"):
            from exporter.hub.folder.genai import GenaiConfig

            main = reports[paths[-1]]
            stage([GenaiConfig(main.model, *source.generation, main.target)], staged)
        plan = _plan(source, destination, staged)
        if paths[-1] in files:
            files[paths[-1]].add_metadata(plan.metadata())
        commit_sidecars = plan.drafted(owner)
        with uninterrupted():
            reports |= {path: dataclasses.replace(reports[path], size=file.commit()) for path, file in files.items()}
            commit_sidecars()
    return Written(reports, plan)


def _plan(source: Source, destination: Destination, staged: Path) -> SidecarPlan:
    """Other programs find a graph by its usual name, and take the files beside it for its own."""
    paths, folder = destination.graphs_of(source), destination.folder
    needs_root = not destination.is_file or paths[-1] == graph_in(folder, source.parts[-1].role)
    return SidecarPlan.of(staged, folder, paths, source.folder, needs_root=needs_root)


def _draft_graphs(
    parts: Sequence[Part],
    paths: Sequence[Path],
    export: Export,
    external_data: bool | None,
    owner: contextlib.ExitStack,
) -> tuple[dict[Path, ExportReport], dict[Path, DraftFile]]:
    """A shared mark tells later whether several graphs come from one export."""
    reports, files, pair = {}, {}, secrets.token_hex(8)
    for part, path in zip(parts, paths, strict=True):
        try:
            reports[path], file = _draft_graph(part, path, export, external_data, owner)
        except (CaptureError, UnsupportedError) as error:
            if part.is_needed:
                raise
            warnings.warn(f"exporting without the {part.role}: {error}", stacklevel=1)
            continue
        if file is not None:  # a pipe has had its bytes already
            files[path] = file
            file.add_metadata({PAIR_KEY: pair, _ROLE_KEY: part.role} if len(parts) > 1 else {})
    return reports, files


def _draft_graph(
    part: Part, path: Path, export: Export, external_data: bool | None, owner: contextlib.ExitStack
) -> tuple[ExportReport, DraftFile | None]:
    if not (part.branches or part.optional or part.role == "decoder"):
        held = Withheld(path, owner)
        return export(part, held).report, held.file
    if atomic.is_stream(path):
        raise InvalidInputError(f"this model is written to a file or a folder, and {path} is neither")
    with contextlib.ExitStack() as before_editing:
        reports = [export(traced, Withheld(path, before_editing)).report for traced in part.branches or [part]]
    report = _edited(part, reports)
    file = owner.enter_context(DraftFile(report.model, path, external_data))
    if report.validation is not None and not report.validation.passed:
        mark_unvalidated(file)
    return report, file


def _edited(part: Part, reports: Sequence[ExportReport]) -> ExportReport:
    if part.branches:
        cached, first = reports
        notes = list(dict.fromkeys([*cached.notes, *first.notes]))
        model, seconds = merge_steps(cached.model, first.model, part.free_cache_axes), cached.seconds + first.seconds
        validation = first.validation if first.validation and not first.validation.passed else cached.validation
        return dataclasses.replace(cached, model=model, seconds=seconds, notes=notes, validation=validation)
    (report,) = reports
    if part.role == "decoder":
        _refuse_other_cross_attention(report.model)
    for value in report.model.graph.inputs:
        if value.name in part.optional:
            value.const_value = ir.tensor(part.optional[str(value.name)], name=value.name)
            report.model.graph.register_initializer(value)
    return report


def _refuse_other_cross_attention(model: ir.Model) -> None:
    """optimum would feed this decoder none of the encoder's keys, and get nonsense. A Reshape fails on that."""
    inputs = {str(value.name): value for value in model.graph.inputs}
    keys = next((value for name, value in inputs.items() if ".encoder.key" in name and value.uses()), None)
    if keys is None or keys.shape is None or len(keys.shape) != 4 or isinstance(keys.shape[2], int):
        return
    readers, build = list(keys.uses()), Builder(Editor(model), model.graph[0])
    length = build("Shape", inputs["encoder_hidden_states"], start=1, end=2, dims=[1])
    sizes = [length if axis == 2 else build.size(keys, axis) for axis in range(4)]
    checked = build("Reshape", keys, sizes, allowzero=1, dims=keys.shape)
    for node, index in readers:
        build.editor.rewire(node, index, checked)
    register_constants(model.graph)
    build.nodes[-1].name = f"{keys.name} must come from the encoder"
