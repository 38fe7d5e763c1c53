"""What a file is written for, as a record. `exporter/targets/` has one for each target."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import onnx_ir as ir

from exporter.graph.rewriting import Rule
from onnx_ops.core.recorder import OPSETS
from onnx_ops.kernels.registry import Provider

ONNX_RUNTIME_DOMAIN = "com.microsoft"
DEFAULT_OPSET = 21  # the last in which both providers have every kernel that they have in 18


@dataclasses.dataclass(frozen=True)
class GraphPass:
    """A target's own pass. It changes the model in place."""

    name: str
    run: Callable[[ir.Model], None]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Target:
    name: str
    kernels: Sequence[Sequence[Provider]]  # the providers that each node should run on, the best case first
    provider: Provider | None = None  # the one whose own ops, and their quirks, the file may rely on
    domains: frozenset[str] = frozenset({""})
    opsets: Sequence[int] = range(11, OPSETS[-1] + 1)
    default_opset: int = DEFAULT_OPSET
    later_opset: int | None = None  # taken in place of the default if more nodes then stay on the provider

    fusions: Sequence[Rule] = ()  # of two rules for one node, the earlier is tried first
    fusions_before_narrowing: Sequence[Rule] = ()  # come first where `precision` will make the graph half precision
    optimizations: Sequence[GraphPass] = ()  # after the common ones
    workarounds: Callable[[ir.Graph], Sequence[Rule]] = lambda _: ()  # for faults of its kernels
    decompositions: Sequence[Rule] = ()  # for nodes that would leave the first of `kernels`
    late_rules: Sequence[Rule] = ()  # for nodes in their final dtypes
    final_passes: Sequence[GraphPass] = ()

    serving_dtypes: Sequence[ir.DataType] = ()  # those that its attention op with a cache takes
    has_integer_products: bool = True
    skips_padding: bool = False  # which needs the lengths of the rows on the host
    has_symmetric_ranges: bool = True  # of calibrated activations, in int8, as TensorRT and OpenVINO expect

    @property
    def has_runtime_ops(self) -> bool:
        return ONNX_RUNTIME_DOMAIN in self.domains

    @property
    def validated_on(self) -> str:
        return "cpu" if self.provider == "cpu" else "auto"

    @property
    def may_need_gpu(self) -> bool:
        return "cpu" not in self.kernels[0]
