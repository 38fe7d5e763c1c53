"""Rewrite onnx_ops/kernels/kernels.json from the installed onnxruntime-gpu.

    python scripts/kernel_tables.py                                    # with a GPU
    python scripts/cuda_stand_ins.py python scripts/kernel_tables.py   # without one

Python cannot see which arguments a CUDA kernel keeps in host memory, so the `host_inputs` and `host_outputs`
sections are carried over. They are the InputMemoryType and OutputMemoryType calls in ONNX Runtime's kernel
definitions; scripts/cuda_survey.py shows when they have gone stale.
"""

from __future__ import annotations

import collections
import json
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
from onnxruntime.capi import _pybind_state as registry

TABLES = Path(__file__).parents[1] / "onnx_ops" / "kernels" / "kernels.json"
PROVIDERS = {"CPUExecutionProvider": "cpu", "CUDAExecutionProvider": "cuda"}
DOMAINS = ("", "ai.onnx.ml", "com.microsoft")
OPEN_ENDED = 2**31 - 1

Constraints = dict[str, frozenset[str]]


def full_name(domain: str, op: str) -> str:
    return f"{domain}::{op}" if domain else op


def tensor_types(names: list[str]) -> frozenset[str]:
    return frozenset(name[len("tensor(") : -1] for name in names if name.startswith("tensor("))


def merged(kernels: list[Constraints]) -> list[Constraints]:
    """Join the kernels that differ in one type variable alone."""
    rows: list[Constraints] = []
    for kernel in kernels:
        for row in rows:
            if row.keys() == kernel.keys() and sum(row[name] != kernel[name] for name in row) <= 1:
                row.update({name: row[name] | kernel[name] for name in row})
                break
        else:
            rows.append(dict(kernel))
    return rows


def kernel_rows(provider: str) -> dict[str, list[Any]]:
    """For each op, rows of [first schema version, last schema version, dtypes by type variable]."""
    groups = collections.defaultdict(list)
    for kernel in registry.get_all_opkernel_def():
        if kernel.provider == provider and kernel.domain in DOMAINS:
            first, last = kernel.version_range
            # An open-ended kernel matches only the schema version that it was written for.
            key = full_name(kernel.domain, kernel.op_name), first, first if last == OPEN_ENDED else last
            groups[key].append({name: tensor_types(types) for name, types in sorted(kernel.type_constraints.items())})
    rows = collections.defaultdict(list)
    for (name, first, last), kernels in sorted(groups.items()):
        for row in merged(sorted(kernels, key=lambda kernel: [sorted(types) for types in kernel.values()])):
            rows[name].append([first, last, {variable: " ".join(sorted(types)) for variable, types in row.items()}])
    return rows


def own_signatures() -> dict[str, list[str]]:
    """The type variables of the inputs and outputs of the ops that ONNX Runtime defines and ONNX does not."""
    return {
        full_name(schema.domain, schema.name): [
            " ".join(parameter.typeStr for parameter in side) for side in (schema.inputs, schema.outputs)
        ]
        for schema in registry.get_all_operator_schema()
        if schema.domain in DOMAINS and not onnx.defs.has(schema.name, 1, schema.domain) and schema.since_version == 1
    }


def one_op_a_line(section: Any) -> str:
    if not isinstance(section, dict):
        return json.dumps(section)
    lines = (f'"{name}":{json.dumps(rows, separators=(",", ":"))}' for name, rows in sorted(section.items()))
    return "{\n" + ",\n".join(lines) + "\n}"


def main() -> None:
    tables = json.loads(TABLES.read_text())
    tables["onnxruntime"] = onnxruntime.__version__
    tables["signatures"] = own_signatures()
    tables |= {short: kernel_rows(provider) for provider, short in PROVIDERS.items()}
    if not tables["cuda"]:
        raise SystemExit("the installed onnxruntime lists no CUDA kernels; install onnxruntime-gpu")
    TABLES.write_text("{\n" + ",\n".join(f'"{key}":{one_op_a_line(part)}' for key, part in tables.items()) + "\n}\n")


if __name__ == "__main__":
    main()
