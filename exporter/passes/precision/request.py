"""What the user asked for."""

from __future__ import annotations

import dataclasses

import onnx_ir as ir
import torch

from exporter.errors import InvalidInputError

_DTYPES = {"float16": ir.DataType.FLOAT16, "bfloat16": ir.DataType.BFLOAT16}


@dataclasses.dataclass(frozen=True)
class Precision:
    name: str
    narrows_ports: bool = False  # whether the file's inputs and outputs are in this precision too
    wide_ports: tuple[str, ...] = ()  # but for these

    @classmethod
    def of(cls, precision: object, model: object) -> Precision | None:
        """From the argument of `exporter.export`."""
        if precision is None or isinstance(precision, Precision):
            return precision
        if not isinstance(precision, str) or precision not in _DTYPES:
            raise InvalidInputError(f"precision must be 'float16' or 'bfloat16', not {precision!r}")
        weights = model.parameters() if isinstance(model, torch.nn.Module | torch.export.ExportedProgram) else ()
        dtypes = {weight.dtype for weight in weights if weight.is_floating_point()}
        if dtypes and torch.float32 not in dtypes:
            raise InvalidInputError(
                f"precision takes a float32 model, and this one is {dtypes.pop()}; call model.float()"
            )
        return cls(precision)

    @property
    def dtype(self) -> ir.DataType:
        return _DTYPES[self.name]

    @property
    def has_short_range(self) -> bool:
        """bfloat16 holds numbers as large and as small as float32 does."""
        return self.dtype == ir.DataType.FLOAT16
