"""The eager model with a file's quantized weights, so that validation can tell a wrong graph from rounding."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir
import torch

from exporter.capture.names import modules_of
from exporter.graph.derived import SCALED_FROM
from exporter.passes.quantize.quantizing import Quantization
from exporter.passes.quantize.rounding import Rounded
from exporter.passes.quantize.weights import WeightMatrix
from exporter.runtime.runner import span_of
from exporter.text import counted
from exporter.torch_internals import TorchDispatchMode
from exporter.validation.eager.ops import call_with
from exporter.validation.report import ValidationReport
from onnx_ops.core.dtypes import from_torch
from onnx_ops.torch_internals import OpOverload

_INTEGER_OF_WIDTH = {2: torch.int16, 4: torch.int32}


@dataclasses.dataclass(frozen=True)
class _Patch:
    """Some rows of a rounded weight, and where in the model's memory they came from."""

    original: np.ndarray
    rounded: Rounded
    rows: slice
    factors: np.ndarray | None  # of each row, where a BatchNormalization was folded in

    def values(self) -> np.ndarray:
        values = self.rounded.values(self.rows).reshape(self.original.shape)
        if self.factors is None:
            return values
        factors = self.factors.reshape(-1, *[1] * (values.ndim - 1))
        return np.where(factors == 0, self.original, values / np.where(factors == 0, 1, factors))


def _patches(weight: WeightMatrix, rounded: Rounded) -> Iterator[_Patch]:
    if SCALED_FROM in weight.value.meta:
        original, factors = weight.value.meta[SCALED_FROM]
        yield _Patch(original, rounded, slice(None), factors)
        return
    ends = itertools.accumulate(map(len, weight.parts), initial=0)
    for part, bounds in zip(weight.parts, itertools.pairwise(ends), strict=True):
        yield _Patch(part, rounded, slice(*bounds), None)


def verify_quantized(
    function: Callable[..., object],
    quantization: Quantization,
    verify: Callable[[torch.nn.Module, ir.Model], ValidationReport],
) -> ValidationReport:
    """Rounded activations would hide a fault, so the graph that is held to eager is the file's without that step."""
    eager = _WithQuantizedWeights(function, quantization.rounded)
    report = verify(eager, quantization.unrounded_model(eager.replaced))
    notes = ["against eager with the same quantized weights, and no activation rounded"]
    if others := len(quantization.rounded) - len(eager.replaced):
        notes.append(f"with {counted(others, 'weight')} unquantized, for want of an equal among the model's on the CPU")
    return report if report.status == "not run" else dataclasses.replace(report, notes=(*notes, *report.notes))


class _WithQuantizedWeights(torch.nn.Module):
    """An op that reads a weight gets a copy with the quantized values. The model's own tensors stay as they are."""

    def __init__(self, model: Callable[..., object], rounded: Mapping[WeightMatrix, Rounded]) -> None:
        super().__init__()
        self.model, self.modules_in_reach = model, modules_of(model)
        self.training = False
        own = [*self.parameters(), *self.buffers()]
        spans = {span_of(tensor) for tensor in own if _is_plain(tensor)}
        self._patches: dict[range, list[_Patch]] = {}
        self.replaced: list[WeightMatrix] = []  # the others are not the model's own tensors: the export computed them
        for weight, codes in rounded.items():
            homes = [(patch, [span for span in spans if _lies_in(patch, span)]) for patch in _patches(weight, codes)]
            if all(found for _, found in homes):
                self.replaced.append(weight)
                for patch, found in homes:
                    for span in found:
                        self._patches.setdefault(span, []).append(patch)

    def forward(self, *args: object, **kwargs: object) -> object:
        with _Replacing(self._patches):
            return self.model(*args, **kwargs)


class _Replacing(TorchDispatchMode):
    def __init__(self, patches: Mapping[range, Sequence[_Patch]]) -> None:
        super().__init__()
        self._patches = patches

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        return call_with(self._replaced, op, args, kwargs or {})

    def _replaced(self, tensor: object) -> object:
        if (
            not isinstance(tensor, torch.Tensor)
            or not _is_plain(tensor)
            or (span := span_of(tensor)) not in self._patches
        ):
            return tensor
        # In NumPy, out of sight of the modes that vary PyTorch's arithmetic.
        size, dtype = tensor.element_size(), from_torch(tensor.dtype).numpy()
        memory = np.zeros(len(span) // size, f"i{size}")
        if sum(patch.original.size for patch in self._patches[span]) < tensor.numel():
            own = tensor.detach().as_strided([len(memory)], [1]).view(_INTEGER_OF_WIDTH[size])
            memory[:] = np.from_dlpack(own)
        for patch in self._patches[span]:
            offset = patch.original.ctypes.data - span.start
            np.ndarray(patch.original.shape, dtype, memory.data, offset, patch.original.strides)[...] = patch.values()
        return torch.from_numpy(memory).view(tensor.dtype).as_strided(tensor.shape, tensor.stride())


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_dense and tensor.is_cpu and tensor.is_floating_point() and not tensor.is_nested and tensor.numel() > 0


def _lies_in(patch: _Patch, span: range) -> bool:
    if patch.original.ctypes.data not in span:
        return False
    start, stop = np.lib.array_utils.byte_bounds(patch.original)
    return span.start <= start and stop <= span.stop
