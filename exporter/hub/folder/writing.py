"""Exporting all of a source: its graphs, and the files beside them."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import secrets
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import onnx_ir as ir

from exporter.api.exported import ExportedModel
from exporter.errors import CaptureError, InvalidInputError, UnsupportedError
from exporter.files import atomic
from exporter.files.saving import check_destination, save_model
from exporter.graph.editing import Builder, Editor
from exporter.graph.naming import register_constants
from exporter.hub.folder.graph_files import PAIR_KEY, graph_beside, graph_in, is_component
from exporter.hub.folder.merging import merge_steps
from exporter.hub.folder.sidecar_files import save_sidecar_files
from exporter.hub.parts import Part, Source
from exporter.reports.export_report import ExportReport

Export = Callable[[Part, Path | None], ExportedModel]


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
        return _folder_for(self.path if self.is_file else graph_in(self.path, "model", self.hub_suffix))


def write_graphs(
    source: Source, destination: Destination, export: Export, external_data: bool | None
) -> dict[Path, ExportReport]:
    """Of several, none is written until all are right, and a shared mark tells if only some of them got written."""
    paths, main = destination.graphs_of(source), source.parts[-1]
    with contextlib.ExitStack() as stack:
        for path in paths:
            stack.enter_context(_folder_for(path))
        if len(paths) == 1 and not main.branches and not main.optional:
            return {paths[0]: export(main, paths[0]).report}
        for path in paths:
            check_destination(path, external_data)
        found = {path: _if_possible(part, export) for path, part in zip(paths, source.parts, strict=True)}
        reports, mark = {path: report for path, report in found.items() if report}, secrets.token_hex(8)
        for report in reports.values():
            report.model.metadata_props[PAIR_KEY] = mark
        return {
            path: dataclasses.replace(report, size=save_model(report.model, path, external_data))
            for path, report in reports.items()
        }


def write_sidecar_files(
    source: Source, destination: Destination, reports: dict[Path, ExportReport]
) -> tuple[Path, list[Path]]:
    """Returns the folder that took them, and their names in it."""
    main, report = list(reports.items())[-1]
    if not source.sidecars or not main.is_file():
        return destination.folder, []
    sidecars = list(source.sidecars)
    if source.generation is not None and main == graph_in(destination.folder, "model"):
        from exporter.hub.folder.genai import GenaiConfig

        sidecars.append(GenaiConfig(report.model, *source.generation, report.target))
    return save_sidecar_files(sidecars, destination.folder, list(reports), source.folder)


def _if_possible(part: Part, export: Export) -> ExportReport | None:
    try:
        return _in_memory(part, export)
    except (CaptureError, UnsupportedError) as error:
        if part.is_needed:
            raise
        warnings.warn(f"exporting without the {part.role}: {error}", stacklevel=1)
        return None


def _in_memory(part: Part, export: Export) -> ExportReport:
    if part.branches:
        cached, first = (export(branch, None).report for branch in part.branches)
        notes = list(dict.fromkeys([*cached.notes, *first.notes]))
        model, seconds = merge_steps(cached.model, first.model), cached.seconds + first.seconds
        return dataclasses.replace(cached, model=model, seconds=seconds, notes=notes)
    report = export(part, None).report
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


@contextlib.contextmanager
def _folder_for(file: Path) -> Iterator[None]:
    """A failure leaves no empty folder."""
    created = [folder for folder in file.parents if not os.path.lexists(folder)]
    try:
        with atomic.writing_errors(file):
            if created:
                file.parent.mkdir(parents=True)
        atomic.check_writable(file)
        yield
    finally:
        for folder in created:
            with contextlib.suppress(OSError):  # it is not empty
                folder.rmdir()
