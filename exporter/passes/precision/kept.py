"""The modules that the user keeps out of every lossy pass."""

from __future__ import annotations

import dataclasses
import fnmatch
from collections.abc import Sequence

import onnx_ir as ir
import torch

from exporter.errors import InvalidInputError
from exporter.graph.derived import Joined
from exporter.graph.origin import Origin
from exporter.passes.precision.roles import constant_behind, is_large
from exporter.runtime.runner import span_of

BY_NAME, BY_BUDGET = "named in keep_float32", "restored to meet the budget"


@dataclasses.dataclass(frozen=True)
class KeptModules:
    names: frozenset[str] = frozenset()  # with those of the modules within them
    memory: Sequence[range] = ()  # of their weights

    @classmethod
    def of(cls, patterns: object, model: object) -> KeptModules:
        """From the argument of `exporter.export`."""
        if not isinstance(patterns, list | tuple | set | frozenset) or not all(isinstance(p, str) for p in patterns):
            raise InvalidInputError(f"keep_float32 takes a list of the names of modules, not {patterns!r:.80}")
        if not patterns:
            return cls()
        root = model.module() if isinstance(model, torch.export.ExportedProgram) else model
        modules: dict[str, torch.nn.Module] = {}
        for pattern in patterns:
            if not (found := modules_named(pattern, root)):
                near = next(iter(modules_named(f"*.{pattern}", root)), None)
                hint = f"did you mean {near!r}?" if near else "names are as `model.named_modules()` gives them"
                raise InvalidInputError(f"keep_float32 names {pattern!r}, and the model has no such module; {hint}")
            modules |= {name: x for outer in found for name, x in found[outer].named_modules(None, outer, False)}
        weights = (weight for module in modules.values() for weight in module.parameters(recurse=False))
        return cls(frozenset(modules), [span_of(weight) for weight in weights if weight.is_cpu and weight.numel()])

    def holds(self, node: ir.Node) -> bool:
        """Also where a node elsewhere reads their weights, as one that is made of several layers does."""
        if not self.names or Origin.of(node).module in self.names:
            return bool(self.names)
        tensors = [found.const_value for found in map(constant_behind, node.inputs) if found and is_large(found)]
        arrays = (part for x in filter(None, tensors) for part in (x.parts if isinstance(x, Joined) else [x.numpy()]))
        return any(array.ctypes.data in span for array in arrays for span in self.memory)


def modules_named(pattern: str, model: object) -> dict[str, torch.nn.Module]:
    modules = model.named_modules(remove_duplicate=False) if isinstance(model, torch.nn.Module) else ()
    return {name: module for name, module in modules if name and fnmatch.fnmatchcase(name, pattern)}
