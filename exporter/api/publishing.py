"""The last step of an export: a draft is validated, and only then does the file get its name."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Collection, Iterator
from pathlib import Path

import onnx_ir as ir

from exporter.api.options import Options
from exporter.errors import ModelFileError, ValidationError
from exporter.files.drafts import DraftFile
from exporter.files.reading import read_metadata
from exporter.files.saving import file_path_of, save_model
from exporter.files.weight_inputs import with_weights_as_inputs
from exporter.interface.metadata import METADATA_KEY
from exporter.isolation.interrupts import termination_unwinds
from exporter.runtime.session import Source
from exporter.validation.report import ValidationReport

# In the metadata of a model that failed validation, and of one that could not be run.
_REJECTED, _UNVALIDATED = "onnx_ops.rejected", "onnx_ops.unvalidated"


@dataclasses.dataclass
class Withheld(os.PathLike[str]):
    """A destination for one of several files that belong together. Its owner commits `file`, once all are ready."""

    path: Path
    owner: contextlib.ExitStack
    file: DraftFile | None = None

    def __fspath__(self) -> str:
        return str(self.path)


@dataclasses.dataclass(frozen=True)
class Draft:
    source: Source  # what to validate
    _model: ir.Model
    _file: DraftFile | None
    _options: Options

    def publish(self, validation: ValidationReport | None) -> int | None:
        """Returns the size saved. Without a report, the user chose not to validate."""
        f = self._options.destination
        if self._file is None:
            return None if f is None else save_model(self._model, f, self._options.external_data)
        if validation is not None and not validation.passed:
            if _may_have_passed(self._file.path):
                cause = f"validation was {validation.summary()}; to replace the file anyway, remove it first"
                raise ValidationError(cause, validation)
            mark_unvalidated(self._file)
        if isinstance(f, Withheld):
            f.file = self._file
            return None
        return self._file.commit()


@contextlib.contextmanager
def drafted(model: ir.Model, weights: Collection[str], options: Options) -> Iterator[Draft]:
    """A ValidationError in the block sets the draft aside under another name. Anything else leaves nothing."""
    f, saved, is_exposed = options.destination, model, options.torch_onnx.exposes_weights
    if is_exposed:
        saved = with_weights_as_inputs(model, weights, keep_values=options.torch_onnx.export_params)
    if (path := file_path_of(f)) is None:
        yield Draft(model, saved, None, options)
        return
    with termination_unwinds(), contextlib.ExitStack() as own:
        file = (f.owner if isinstance(f, Withheld) else own).enter_context(
            DraftFile(saved, path, options.external_data)
        )
        try:
            yield Draft(model if is_exposed else file.source, saved, file, options)
        except ValidationError as error:
            raise ValidationError(f"{error}\n{_set_aside(file, error.report)}", error.report) from None


def mark_unvalidated(file: DraftFile) -> None:
    file.add_metadata({_UNVALIDATED: "true"})


def _may_have_passed(path: Path) -> bool:
    metadata = read_metadata(path)
    return METADATA_KEY in metadata and not metadata.keys() & {_REJECTED, _UNVALIDATED}


def _set_aside(file: DraftFile, report: ValidationReport | None) -> str:
    """Over nothing but a model that was set aside before. Returns what to tell the user."""
    path, mark = file.path, _UNVALIDATED if report is not None and report.status == "not run" else _REJECTED
    kind = mark.removeprefix("onnx_ops.")
    names = (path.with_name(f"{path.stem}.{kind}{number or ''}.onnx") for number in itertools.count())
    aside = next(name for name in names if not os.path.lexists(name) or _has_mark(name, mark))
    try:
        file.add_metadata({mark: "true"})
        file.commit(aside.name)
        fate = f"is in {aside}"
    except ModelFileError as failure:
        fate = f"was not saved: {failure}"
    return f"{file.destination} {'is as it was' if path.exists() else 'was not written'}; the {kind} model {fate}"


def _has_mark(path: Path, mark: str) -> bool:
    return not path.is_symlink() and mark in read_metadata(path)
