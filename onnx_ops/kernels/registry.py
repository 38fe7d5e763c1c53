"""Which kernels ONNX Runtime's CPU and CUDA providers have. `scripts/kernel_tables.py` writes the tables."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import onnx
import onnx_ir as ir

Provider = Literal["cpu", "cuda"]
DTypes = frozenset[ir.DataType]
Binding = Mapping[str, ir.DataType]  # the dtype of each of an operator's type variables

_DTYPE_NAMED = {dtype.name.lower(): dtype for dtype in ir.DataType}


@functools.cache
def _tables() -> dict[str, Any]:
    return json.loads(Path(__file__).with_name("kernels.json").read_bytes())


def tables_version() -> str:
    """The version of ONNX Runtime that the tables describe."""
    return _tables()["onnxruntime"]


def dtype_name(dtype: ir.DataType) -> str:
    """PyTorch's word for a dtype, which is the one that users know."""
    return {ir.DataType.FLOAT: "float32", ir.DataType.DOUBLE: "float64"}.get(dtype, dtype.name.lower())


def tensor_dtypes(values: Iterable[ir.Value | None]) -> tuple[ir.DataType | None, ...]:
    """The dtype of each value; None for one that is absent, untyped or not a tensor."""
    types = [None if value is None else value.type for value in values]
    return tuple([kind.dtype if isinstance(kind, ir.TensorType) else None for kind in types])


@dataclasses.dataclass(frozen=True, eq=False)
class Operator:
    """One version of an op: its signature, and the kernels that implement it."""

    name: str  # "Add", "com.microsoft::Attention"
    version: int
    inputs: Sequence[str]  # a type variable for each parameter; the last may repeat
    outputs: Sequence[str]
    allowed: Mapping[str, DTypes]  # by the schema
    is_function: bool = False  # ONNX Runtime expands it where no provider has a kernel

    def input_variable(self, index: int) -> str:
        return self.inputs[min(index, len(self.inputs) - 1)]

    def output_variable(self, index: int) -> str:
        return self.outputs[min(index, len(self.outputs) - 1)]

    def bind(self, inputs: Sequence[ir.DataType | None], outputs: Sequence[ir.DataType | None]) -> Binding:
        binding = {self.output_variable(index): dtype for index, dtype in enumerate(outputs) if dtype is not None}
        return binding | {self.input_variable(index): dtype for index, dtype in enumerate(inputs) if dtype is not None}

    def accepts(self, binding: Binding) -> bool:
        """Whether the schema allows these dtypes."""
        return _satisfies(binding, self.allowed)

    def kernels(self, provider: Provider) -> Sequence[Mapping[str, DTypes]]:
        return _kernels(provider, self.name, self.version)

    def runs_on(self, provider: Provider, binding: Binding) -> bool:
        return any(_satisfies(binding, kernel) for kernel in self.kernels(provider))

    @property
    def host_inputs(self) -> Sequence[int]:
        """The inputs that the CUDA kernel reads from host memory, such as the shape of a Reshape."""
        return _tables()["host_inputs"].get(self.name, ())

    @property
    def host_outputs(self) -> Sequence[int]:
        return _tables()["host_outputs"].get(self.name, ())


@functools.cache
def find_operator(domain: str, op_type: str, opset: int) -> Operator | None:
    """The version of an op that an opset selects, or None if neither ONNX nor ONNX Runtime defines one."""
    name = f"{domain}::{op_type}" if domain else op_type
    if onnx.defs.has(op_type, opset, domain):
        schema: Any = onnx.defs.get_schema(op_type, opset, domain)
        inputs, outputs = schema.inputs, schema.outputs
        return Operator(
            name,
            schema.since_version,
            [parameter.type_str for parameter in inputs],
            [parameter.type_str for parameter in outputs],
            {p.type_str: _dtypes(kind[len("tensor(") : -1] for kind in p.types) for p in (*inputs, *outputs)},
            schema.since_version
            in (*schema.function_opset_versions, *schema.context_dependent_function_opset_versions),
        )
    if name in _tables()["signatures"] and (domain or not onnx.defs.has(op_type)):
        inputs, outputs = _tables()["signatures"][name]
        return Operator(name, 1, inputs.split(), outputs.split(), {})
    return None


def operator_of(node: ir.Node, opsets: Mapping[str, int]) -> Operator | None:
    return find_operator(node.domain, node.op_type, opsets.get(node.domain, 1))


@functools.cache
def _kernels(provider: Provider, name: str, version: int) -> Sequence[Mapping[str, DTypes]]:
    return [
        {variable: _dtypes(names.split()) for variable, names in constraints.items()}
        for first, last, constraints in _tables()[provider].get(name, ())
        if first <= version <= last
    ]


def _dtypes(names: Iterable[str]) -> DTypes:
    return frozenset(_DTYPE_NAMED[name] for name in names if name in _DTYPE_NAMED)


def _satisfies(binding: Binding, constraints: Mapping[str, DTypes]) -> bool:
    return all(dtype in constraints[variable] for variable, dtype in binding.items() if variable in constraints)
