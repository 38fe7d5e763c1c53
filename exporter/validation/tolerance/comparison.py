"""Compare one result of the file with eager's, under a tolerance that grows only on evidence."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from exporter.validation.report import Check
from exporter.validation.tolerance.floors import LAST_BITS, Scales, Tolerance, sample_of, widened

__all__ = ["Comparison", "Tolerance", "identical"]

# A difference beyond this, relative to the output's scale, is no longer a rounding error: a step was crossed.
_PLAUSIBLE_ROUNDING = {torch.bfloat16: 0.5, torch.float16: 0.25, torch.float32: 1e-3, torch.float64: 1e-3}
_MARGIN = 3  # times the movement seen at an element
_SPREAD = 12  # times the median movement in the float64 run: a single run is lucky at some elements
_LUCK = 16  # times its own movement, at most, that an element gets of the median's
_RANDOM_MARGIN = 10  # times the largest difference between two draws
_PIECE = 1 << 20  # elements that are compared at a time


class _Suspects(NamedTuple):
    at: torch.Tensor  # indices into the flattened result
    allowed: torch.Tensor  # the most so far, for the report


class Comparison:
    """An ONNX result against eager's. Both are plain real tensors on the CPU."""

    def __init__(
        self, actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance, is_random: bool = False
    ) -> None:
        self._actual, self._expected, self._tolerance = actual.contiguous(), expected.contiguous(), tolerance
        self.is_random = is_random
        self._basis = "exact"
        self._sizes_vary = False
        self._suspects: list[_Suspects] = []
        self._largest = (0.0, 0.0)  # among the elements that were checked in full: the error, and what was allowed
        self._unchecked, self._unchecked_error = 0, 0.0
        if not (self._form_problem() or identical(self._actual, self._expected)):
            self._compare_values()

    @property
    def wrong_elements(self) -> int:
        return 1 if self._form_problem() else sum(len(suspects.at) for suspects in self._suspects)

    @property
    def may_be_rounding(self) -> bool:
        """Whether it fails in a way that more evidence about the model could explain."""
        same_kind = self._actual.dtype == self._expected.dtype and self._actual.dim() == self._expected.dim()
        return same_kind and self.wrong_elements > 0 and (self.is_random or not self._tolerance.is_given)

    def admit_uninitialised(self, refilled: torch.Tensor) -> None:
        """Ignore the elements that changed when uninitialised memory held something else."""
        if refilled.shape == self._expected.shape:
            self._allow(lambda at: torch.where(self._moved(refilled, at) > 0, torch.inf, 0), "uninitialised")

    def admit_float64(self, exact: torch.Tensor, skips_rounding: bool = False) -> None:
        """Allow for the rounding that eager shows against a float64 run.

        With `skips_rounding`, the file may also follow that run across a step, such as a cast to an integer.
        """
        if self._form_problem() or exact.shape != self._expected.shape or self.is_random:
            return

        def plausible(at: torch.Tensor) -> torch.Tensor:
            moved = self._moved(exact, at)  # a run that is further off took another path, and is no evidence
            return moved.where(moved <= self._plausible(at), 0)

        def as_in_float64(at: torch.Tensor) -> torch.Tensor:
            actual, last_bits = _flat(self._actual)[at], LAST_BITS.get(self._expected.dtype, 0)
            own_bits = widened(actual).abs().nan_to_num(posinf=0) * last_bits  # eager may overflow
            floor = self._floor(at).maximum(own_bits)
            follows = _distance(actual, _flat(exact)[at]) <= floor
            return torch.where(follows, torch.inf, 0)

        if self._expected.dtype in LAST_BITS:
            self._allow_for(plausible, _SPREAD, "float64 run")
        if skips_rounding:
            self._allow(as_in_float64, "float64 run")

    def admit_perturbed(self, perturbed: torch.Tensor) -> None:
        """Allow for how far the result moves when operands are rounded differently, or other numbers are drawn."""
        if perturbed.shape != self._expected.shape:
            if self.is_random or (self._form_problem() and perturbed.shape == self._actual.shape):
                self._sizes_vary, self._suspects = True, []
                self._basis, self._unchecked = "random" if self.is_random else "unstable", self._actual.numel()
        elif self.is_random:
            furthest = max((float(self._moved(perturbed, piece).max()) for piece in self._pieces()), default=0.0)
            self._allow(lambda at: self._floor(at) + _RANDOM_MARGIN * furthest, "random")
        else:

            def overflows_alike(at: torch.Tensor) -> torch.Tensor:
                alike = widened(_flat(perturbed)[at]).isfinite() == widened(_flat(self._actual)[at]).isfinite()
                return torch.where(self._moved(perturbed, at).isinf() & alike, torch.inf, 0)

            self._allow_for(lambda at: self._moved(perturbed, at).nan_to_num(posinf=0), _MARGIN, "perturbed runs")
            self._allow(overflows_alike, "perturbed runs")

    def far_elements(self) -> tuple[int, float]:
        """How many of the unexplained elements differ by more than rounding, and the largest such difference."""
        errors = [self._moved(self._actual, at) for at, _ in self._suspects]
        far = [error[error > self._plausible(at)] for error, (at, _) in zip(errors, self._suspects, strict=True)]
        return sum(map(len, far)), max(map(_largest_finite, far), default=0.0)

    def check(self, name: str, call: int = 1) -> Check:
        if problem := self._form_problem():
            return Check(name, call, problem=problem)
        if self._suspects:
            errors = [self._moved(self._actual, at) for at, _ in self._suspects]
            worst, error = max(zip(self._suspects, errors, strict=True), key=lambda pair: float(pair[1].max()))
            at, allowed = (column[error.argmax()] for column in worst)
            largest = max(self._largest[0], *map(_largest_finite, errors))
            return Check(name, call, largest, float(allowed), self._basis, self._describe(int(at), float(allowed)))
        basis = self._basis
        if self._is_all_nan():
            basis = "all NaN"
        elif self._unchecked and basis not in ("random", "uninitialised"):
            basis = "unstable"
        return Check(name, call, *self._largest, basis, "", self._unchecked, self._unchecked_error)

    def _compare_values(self) -> None:
        is_given = self._tolerance.is_given and self._expected.is_floating_point()
        self._basis = "given" if is_given else "last bits"
        relative = (self._tolerance.rtol or 0) if is_given else self._tolerance.last_bits(self._expected.dtype)
        for piece in self._pieces():
            error = self._moved(self._actual, piece)
            allowed = self._scales.own(piece).mul_(relative) if relative else torch.zeros_like(error)
            allowed += (self._tolerance.atol or 0) if is_given else 0
            at = (error > allowed).nonzero()[:, 0]
            self._note_passed(error.index_fill_(0, at, 0), allowed)
            suspects = _Suspects(at + piece.start, allowed[at])
            self._keep(suspects if is_given else self._sift(suspects, self._floor))

    def _allow_for(self, movement: Callable[[torch.Tensor], torch.Tensor], spread: float, basis: str) -> None:
        """Each element gets a few times its own movement, and of the median movement as much as is its due."""
        if not self._suspects:
            return
        is_real = self._expected.dtype in LAST_BITS
        pooled = spread * float(movement(sample_of(self._expected.numel())).median()) if is_real else 0.0

        def allowance(at: torch.Tensor) -> torch.Tensor:
            moved = movement(at)
            share = self._scales.shared(at) / self._scales.typical if is_real and self._scales.typical else 0
            return self._floor(at) + _MARGIN * moved + (_LUCK * moved + pooled * share).clamp(max=pooled)

        self._allow(allowance, basis)

    def _allow(self, allowance: Callable[[torch.Tensor], torch.Tensor], basis: str) -> None:
        before, pieces, self._suspects = self.wrong_elements, self._suspects[::-1], []
        while pieces:
            self._keep(self._sift(pieces.pop(), allowance, is_blind=basis in ("random", "uninitialised")))
        if self.wrong_elements < before and self._basis != "uninitialised":
            self._basis = basis

    def _sift(
        self, suspects: _Suspects, allowance: Callable[[torch.Tensor], torch.Tensor], is_blind: bool = False
    ) -> _Suspects:
        """The suspects that remain. Those that are cleared blindly, or though far off, count as unchecked."""
        at = suspects.at
        if not len(at):
            return suspects
        error, allowed = self._moved(self._actual, at), allowance(at)
        cleared = error <= allowed
        unchecked = cleared if is_blind else cleared & (allowed.isinf() | (error > self._plausible(at)))
        self._unchecked += int(unchecked.sum())
        self._unchecked_error = max(self._unchecked_error, _largest_finite(error[unchecked]))
        self._note_passed(error.where(cleared & ~unchecked, 0), allowed)
        return _Suspects(at[~cleared], allowed.maximum(suspects.allowed)[~cleared])

    def _keep(self, suspects: _Suspects) -> None:
        if len(suspects.at):
            is_long = self._expected.numel() >= 2**31
            at = suspects.at if is_long else suspects.at.int()  # all of a large result may be suspect for a while
            self._suspects.append(_Suspects(at, suspects.allowed.bfloat16()))

    def _note_passed(self, error: torch.Tensor, allowed: torch.Tensor) -> None:
        largest, at = error.max(0)
        if largest > self._largest[0]:
            self._largest = float(largest), float(allowed[at])

    def _moved(self, other: torch.Tensor, at: torch.Tensor | slice) -> torch.Tensor:
        return _distance(_flat(other)[at], _flat(self._expected)[at])

    def _pieces(self) -> Iterator[slice]:
        return (slice(start, start + _PIECE) for start in range(0, self._expected.numel(), _PIECE))

    @functools.cached_property
    def _scales(self) -> Scales:
        return Scales(self._expected)

    def _floor(self, at: torch.Tensor) -> torch.Tensor:
        dtype = self._expected.dtype
        if dtype not in LAST_BITS:
            return torch.zeros(at.shape, device="cpu")
        own, last_bits = self._scales.own(at), self._tolerance.last_bits(dtype)
        # An exact zero that comes from symmetry, as in a Fourier transform, moves in no experiment.
        at_zero = (own == 0) * (self._scales.typical * min(last_bits, LAST_BITS[torch.float32]))
        return torch.maximum((own + self._scales.shared(at) + torch.finfo(dtype).tiny) * last_bits, at_zero)

    def _plausible(self, at: torch.Tensor) -> torch.Tensor | float:
        dtype = self._expected.dtype
        if dtype not in LAST_BITS:
            return 0.0
        return (self._scales.own(at) + self._scales.typical + torch.finfo(dtype).tiny) * _PLAUSIBLE_ROUNDING[dtype]

    def _is_all_nan(self) -> bool:
        expected = _flat(self._expected)
        return (
            expected.dtype in LAST_BITS
            and len(expected) > 1
            and all(expected[at].isnan().all() for at in self._pieces())
        )

    def _form_problem(self) -> str:
        actual, expected = self._actual, self._expected
        if actual.dtype != expected.dtype:
            return f"dtype is {actual.dtype}, eager's is {expected.dtype}"
        if actual.shape != expected.shape and not self._sizes_vary:
            return f"shape is {list(actual.shape)}, eager's is {list(expected.shape)}"
        return ""

    def _describe(self, at: int, allowed: float) -> str:
        actual, expected, shape = _flat(self._actual)[at].item(), _flat(self._expected)[at].item(), self._expected.shape
        found = f"{actual:.8g} for {expected:.8g}" if isinstance(actual, float) else f"{actual} for {expected}"
        place = f" at {list(map(int, torch.unravel_index(torch.tensor(at, device='cpu'), shape)))}" if shape else ""
        bound = f" (allowed: {allowed:.2g})" if allowed else ""
        return f"{self.wrong_elements} of {self._expected.numel()} values differ; the worst is {found}{place}{bound}"


def identical(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two contiguous tensors have the same shape and bits."""
    if first.shape != second.shape or not first.numel():
        return first.shape == second.shape
    return torch.equal(_flat(first).view(torch.uint8), _flat(second).view(torch.uint8))


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided([tensor.numel()], [1])


def _distance(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """|first - second|: zero between equal infinities or two NaNs, infinite where only one is such."""
    if not second.is_floating_point():
        return (first.double() - second.double()).abs().clamp(min=1) * (first != second)
    first, second = widened(first), widened(second)
    distance = (first - second).abs_()
    if distance.sum().isnan():
        alike = (first == second) | (first.isnan() & second.isnan())
        distance = distance.nan_to_num(nan=torch.inf, posinf=torch.inf).masked_fill(alike, 0)
    return distance


def _largest_finite(errors: torch.Tensor) -> float:
    return float(errors.nan_to_num(posinf=0).max()) if len(errors) else 0.0
