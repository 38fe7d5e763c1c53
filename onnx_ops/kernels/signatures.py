"""What recording a node needs from an ONNX schema, read once per op."""

from __future__ import annotations

import dataclasses
import functools
from typing import SupportsInt, cast

import onnx
import onnx_ir as ir

from onnx_ops.errors import Unsupported

_DTYPE_NAMED = {f"tensor({dtype.name.lower()})": dtype for dtype in ir.DataType}


@dataclasses.dataclass(frozen=True)
class Parameter:
    variable: str | None  # parameters that share a type variable share a dtype
    dtypes: tuple[ir.DataType, ...]
    optional: bool


@dataclasses.dataclass(frozen=True)
class OpSignature:
    schema: onnx.defs.OpSchema
    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]
    attribute_types: dict[str, ir.AttributeType]
    defaults: dict[str, object]

    def input_at(self, index: int) -> Parameter:
        return self.inputs[min(index, len(self.inputs) - 1)]

    def output_at(self, index: int) -> Parameter:
        return self.outputs[min(index, len(self.outputs) - 1)]


@functools.cache
def signature_of(op_type: str, opset: int, domain: str = "") -> OpSignature:
    if not onnx.defs.has(op_type, opset, domain):
        raise Unsupported(f"it needs the ONNX op {op_type}, which opset {opset} lacks")
    schema = onnx.defs.get_schema(op_type, opset, domain)
    return OpSignature(
        schema,
        tuple(map(_parameter, schema.inputs)),
        tuple(map(_parameter, schema.outputs)),
        {name: _attribute_type(attribute) for name, attribute in schema.attributes.items()},
        {name: _default(attribute) for name, attribute in schema.attributes.items() if attribute.default_value.type},
    )


def _attribute_type(attribute: onnx.defs.OpSchema.Attribute) -> ir.AttributeType:
    # onnx's stubs leave out that this enum converts to an integer.
    return ir.AttributeType(int(cast(SupportsInt, attribute.type)))


def _parameter(formal: onnx.defs.OpSchema.FormalParameter) -> Parameter:
    dtypes = tuple(sorted(_DTYPE_NAMED[name] for name in formal.types if name in _DTYPE_NAMED))
    optional = formal.option == onnx.defs.OpSchema.FormalParameterOption.Optional
    return Parameter(formal.type_str if formal.is_homogeneous else None, dtypes, optional)


def _default(attribute: onnx.defs.OpSchema.Attribute) -> object:
    default = onnx.helper.get_attribute_value(attribute.default_value)
    return default.decode() if isinstance(default, bytes) else default
