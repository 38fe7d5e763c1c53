"""The arguments of `torch.onnx.export` that `export` does not have itself: each is accepted, or refused by name."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from exporter.errors import InvalidInputError

# These choose among ways of exporting or of telling about it, and change nothing that the model computes.
_IGNORED = {"artifacts_dir", "autograd_inlining", "do_constant_folding", "dynamo", "fallback", "verbose"}

# The values that mean what we do anyway, and why another cannot be had.
_RESTRICTED: dict[str, tuple[tuple[Any, ...], str]] = {
    "export_params": ((True,), "a model without its weights cannot be validated; external_data=True keeps them apart"),
    "keep_initializers_as_inputs": ((False, None), "an initializer that is an input marks a mutated buffer here"),
    "training": (("EVAL", "PRESERVE", None), "the model's mode is never changed; call model.train() yourself"),
    "operator_export_type": (("ONNX", None), "ATen fallback ops do not run on ONNX Runtime"),
    "custom_opsets": ((None, {}), "a custom domain takes its version from the opset in custom_translation_table"),
    "export_modules_as_functions": ((False, None), "the graph is flat; each node names its module in its metadata"),
    "report": ((False,), "the report is `exported.report`, and `exporter.coverage` tells what would not export"),
    "profile": ((False,), "run the export under a profiler of your own"),
    "dump_exported_program": ((False,), "use torch.export.export and torch.export.save"),
}


def check(arguments: Mapping[str, Any]) -> None:
    for name, value in arguments.items():
        if name in _RESTRICTED:
            accepted, reason = _RESTRICTED[name]
            if getattr(value, "name", value) not in accepted:
                raise InvalidInputError(f"{name}={value!r} is not supported: {reason}")
        elif name not in _IGNORED:
            raise InvalidInputError(f"export has no argument {name!r}")
