"""The code that a user starts from to add a missing op."""

from __future__ import annotations

import functools
import keyword

import torch

from onnx_ops.core.arguments import formals_of
from onnx_ops.torch_internals import OpOverload


def table_entry(op: str) -> str:
    """A `custom_translation_table` entry with the op's own signature; empty if `op` names no op."""
    namespaces: object = torch.ops
    target = functools.reduce(lambda scope, name: getattr(scope, name, None), op.split("."), namespaces)
    if not isinstance(target, OpOverload):
        return ""
    formals = formals_of(target)
    names = {formal: formal.name + "_" * keyword.iskeyword(formal.name) for formal in formals}
    positional = [name for formal, name in names.items() if not formal.keyword_only]
    keywords = [f"{name}={formal.default!r}" for formal, name in names.items() if formal.keyword_only]
    function = f"{op.split('.')[1].strip('_')}_in_onnx"
    return "\n".join(
        [
            "from onnxscript import opset21 as op",
            "",
            f"def {function}({', '.join([*positional, *(['*', *keywords] if keywords else [])])}):",
            "    return ...  # built from op.Add, op.MatMul and so on",
            "",
            f"table = {{torch.ops.{op}: {function}}}",
            "exporter.export(model, args, custom_translation_table=table)",
        ]
    )
