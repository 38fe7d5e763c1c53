"""What an element may be off by before any experiment: its last bits, and those of the elements that are like it."""

from __future__ import annotations

import dataclasses
import functools

import torch

# What two correct implementations may differ by with no further evidence, relative to an element's scale.
# ONNX stores scalar attributes in float32, which bounds how close a float64 file can come.
LAST_BITS = {torch.bfloat16: 2**-6, torch.float16: 2**-9, torch.float32: 2**-17, torch.float64: 2**-23}

SAMPLE = 1 << 14  # elements that a median is taken over
_FEWEST_TO_SHARE = 256  # in a smaller output, an element near zero cannot be told from one of another kind
_FEWEST_IN_A_SLICE = 4
_FEWEST_OF_A_KIND = 4


@dataclasses.dataclass(frozen=True)
class Tolerance:
    """The user's own bounds, if any, and whether the file computes float64 in float32."""

    rtol: float | None = None
    atol: float | None = None
    float64_is_narrowed: bool = False

    @property
    def is_given(self) -> bool:
        return self.rtol is not None or self.atol is not None

    def last_bits(self, dtype: torch.dtype) -> float:
        return LAST_BITS.get(torch.float32 if dtype == torch.float64 and self.float64_is_narrowed else dtype, 0.0)


class Scales:
    """The magnitudes in one floating-point output. Methods take indices into the flattened output.

    A logit near zero is a difference of large terms, and has the rounding error of a typical logit. A score beside
    box coordinates is small in its own right, and must not be measured by them.
    """

    def __init__(self, output: torch.Tensor) -> None:
        self._output, self._flat = output, output.reshape(-1)
        sample = self.own(sample_of(output.numel()))
        stand_in_for_infinity = min(torch.finfo(output.dtype).max / 4, 1e8)
        self._sample = sample[(sample > 0) & (sample < stand_in_for_infinity)].sort().values
        self.typical = float(self._sample.median()) if len(self._sample) else 0.0

    def own(self, at: torch.Tensor | slice) -> torch.Tensor:
        return widened(self._flat[at]).abs().nan_to_num_(nan=0, posinf=0)

    def shared(self, at: torch.Tensor) -> torch.Tensor:
        """Each element's share of the typical magnitude, by where it lies and how common its size is."""
        own = self.own(at)
        if self._output.itemsize < 4 or len(self._sample) < _FEWEST_TO_SHARE:
            return torch.zeros_like(own)
        # In the tail of one distribution, a tenth of the elements lie below a tenth of the typical magnitude.
        rank = torch.searchsorted(self._sample, own, right=True).clamp_(min=_FEWEST_OF_A_KIND)
        shared = (self._sample[rank - 1] * len(self._sample) / rank).clamp_(max=self.typical)
        for stride, peaks in self._peaks_of_slices:
            shared = torch.minimum(shared, peaks[at // stride % len(peaks)])
        return shared

    @functools.cached_property
    def _peaks_of_slices(self) -> list[tuple[int, torch.Tensor]]:
        """For each axis, its stride and the largest magnitude at each index along it."""
        found, output = [], self._output
        for axis, size in enumerate(output.shape):
            if size > 1 and output.numel() >= size * _FEWEST_IN_A_SLICE:
                others = [other for other in range(output.dim()) if other != axis]
                peaks = torch.maximum(output.amax(others), -output.amin(others))
                found.append((output.stride(axis), peaks.nan_to_num(nan=torch.inf)))
        return found


def sample_of(count: int) -> torch.Tensor:
    """Indices below `count` that favour no row or column."""
    return torch.arange(min(count, SAMPLE), device="cpu") * 2654435761 % max(count, 1)


def sample_from(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().reshape(-1)[sample_of(tensor.numel())]


def widened(values: torch.Tensor) -> torch.Tensor:
    return values.float() if values.is_floating_point() and values.itemsize <= 4 else values.double()
