"""Compare one result of the file with eager's, under a tolerance that grows only on evidence."""

from __future__ import annotations

import dataclasses
import functools

import torch

from exporter.validation.report import Check

# What two correct implementations may differ by with no further evidence, relative to an element plus a typical one.
# ONNX stores scalar attributes in float32, which bounds how close a float64 file can come.
_FLOOR = {torch.bfloat16: 2**-6, torch.float16: 2**-9, torch.float32: 2**-17, torch.float64: 2**-23}
# A float64 run that is further off than this took another path (a cast that no longer copies, say) and is no evidence.
_PLAUSIBLE_ROUNDING = {torch.bfloat16: 0.5, torch.float16: 0.25, torch.float32: 1e-3, torch.float64: 1e-3}
_MARGIN = 3  # times the movement seen at an element
_SPREAD = 12  # times the median movement in the float64 run: a single run is lucky at some elements
_SAMPLE = 1 << 14  # elements that a median is taken over


@dataclasses.dataclass(frozen=True)
class Tolerance:
    """The user's own bounds, if any, and whether the file computes float64 in float32."""

    rtol: float | None = None
    atol: float | None = None
    float64_is_narrowed: bool = False

    @property
    def is_given(self) -> bool:
        return self.rtol is not None or self.atol is not None


class Comparison:
    """An ONNX result against eager's. Both are plain real tensors on the CPU."""

    def __init__(
        self, actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance, is_random: bool = False
    ) -> None:
        self._actual, self._expected, self._tolerance = actual, expected, tolerance
        self._basis = "random" if is_random else "exact"
        self._sizes_vary = False
        self._allowed = torch.zeros((), dtype=torch.float64)
        self._wrong = torch.zeros((), dtype=torch.bool)
        if not (is_random or self._form_problem() or identical(actual, expected)):
            self._compare_values()

    @property
    def wrong_elements(self) -> int:
        return 1 if self._form_problem() else int(self._wrong.sum())

    @property
    def may_be_rounding(self) -> bool:
        """Whether it fails in a way that more evidence about the model could explain."""
        same_kind = self._actual.dtype == self._expected.dtype and self._actual.dim() == self._expected.dim()
        return same_kind and self.wrong_elements > 0 and (self._basis == "random" or not self._tolerance.is_given)

    def admit_uninitialised(self, refilled: torch.Tensor) -> None:
        """Ignore the elements that changed when uninitialised memory held something else."""
        if refilled.shape != self._expected.shape or self._basis == "random" or identical(refilled, self._expected):
            return
        self._wrong = self._wrong & (_distance(refilled, self._expected) == 0)
        self._basis = "uninitialised"

    def admit_float64(self, exact: torch.Tensor) -> None:
        """Allow for the rounding that eager shows against a float64 run."""
        if self._form_problem() or exact.shape != self._expected.shape or self._expected.dtype not in _FLOOR:
            return
        moved = _distance(exact, self._expected)
        moved = moved.where(moved <= _PLAUSIBLE_ROUNDING[self._expected.dtype] * self._scale, 0)
        self._allow(self._floor + _MARGIN * moved + _SPREAD * _median(moved), "float64 run")

    def admit_perturbed(self, perturbed: torch.Tensor) -> None:
        """Allow for how far the result moves when operands are rounded differently."""
        if perturbed.shape != self._expected.shape:
            if self._form_problem() and (self._basis == "random" or perturbed.shape == self._actual.shape):
                self._sizes_vary = True
                self._basis = "random" if self._basis == "random" else "unstable"
        elif not self._form_problem():
            moved = _distance(perturbed, self._expected)
            self._wrong &= ~(moved.isinf() & (perturbed.double().isfinite() == self._actual.double().isfinite()))
            moved = moved.nan_to_num(posinf=0)
            spread = _median(moved) if self._expected.dtype in _FLOOR else 0
            self._allow(self._floor + _MARGIN * (moved + spread), "perturbed runs")

    def check(self, name: str, call: int = 1) -> Check:
        if problem := self._form_problem():
            return Check(name, call, problem=problem)
        if self._is_all_nan() and not self._wrong.any():
            return Check(name, call, basis="all NaN")
        if self._basis in ("random", "uninitialised", "exact") and not self._wrong.any():
            return Check(name, call, basis=self._basis)
        if self._sizes_vary:
            return Check(name, call, basis=self._basis)
        failed = bool(self._wrong.any())
        error = self._error.where(self._wrong, -1) if failed else self._error.nan_to_num(posinf=0)
        worst = tuple(int(index) for index in torch.unravel_index(error.argmax(), error.shape)) if error.dim() else ()
        allowed = float(self._allowed.expand(error.shape)[worst])
        largest = float(self._error.nan_to_num(posinf=0).max())
        loose = self._basis == "perturbed runs" and self._is_far()
        return Check(
            name,
            call,
            largest,
            allowed,
            "unstable" if loose else self._basis,
            self._describe(worst, allowed) if failed else "",
        )

    def _is_all_nan(self) -> bool:
        expected = self._expected
        return expected.dtype in _FLOOR and expected.numel() > 1 and bool(expected.isnan().all())

    def _is_far(self) -> bool:
        limit = self._scale * _PLAUSIBLE_ROUNDING[self._expected.dtype] if self._expected.dtype in _FLOOR else 0
        return bool((self._error > limit).any())

    def _form_problem(self) -> str:
        actual, expected = self._actual, self._expected
        if actual.dtype != expected.dtype:
            return f"dtype is {actual.dtype}, eager's is {expected.dtype}"
        if actual.shape != expected.shape and not self._sizes_vary:
            return f"shape is {list(actual.shape)}, eager's is {list(expected.shape)}"
        return ""

    def _compare_values(self) -> None:
        self._error = _distance(self._actual, self._expected)
        self._wrong = self._error > 0
        if self._tolerance.is_given and self._expected.is_floating_point():
            self._allow((self._tolerance.atol or 0) + (self._tolerance.rtol or 0) * self._magnitude, "given")
        else:
            self._allow(self._floor, "last bits")

    def _allow(self, allowed: torch.Tensor, basis: str) -> None:
        self._allowed = torch.maximum(self._allowed, allowed)
        self._wrong &= (self._error > self._allowed) | self._error.isinf()
        if self._basis != "uninitialised":
            self._basis = basis

    @property
    def _magnitude(self) -> torch.Tensor:
        return self._expected.to(self._error.dtype).abs().nan_to_num_(nan=0, posinf=0)

    @functools.cached_property
    def _scale(self) -> torch.Tensor:
        magnitude, limits = self._magnitude, torch.finfo(self._expected.dtype)
        sample = _sample_of(magnitude)
        ordinary = sample[(sample > 0) & (sample < min(limits.max / 4, 1e8))]  # without a mask's stand-ins for -inf
        return magnitude.add_(_median(ordinary) + limits.tiny)

    @property
    def _floor(self) -> torch.Tensor:
        dtype = self._expected.dtype
        if dtype not in _FLOOR:
            return torch.zeros(())
        narrowed = dtype == torch.float64 and self._tolerance.float64_is_narrowed
        return self._scale * _FLOOR[torch.float32 if narrowed else dtype]

    def _describe(self, worst: tuple[int, ...], allowed: float) -> str:
        actual, expected = self._actual[worst].item(), self._expected[worst].item()
        found = f"{actual:.8g} for {expected:.8g}" if isinstance(actual, float) else f"{actual} for {expected}"
        place = f" at {list(worst)}" if worst else ""
        bound = f" (allowed: {allowed:.2g})" if allowed else ""
        return f"{self.wrong_elements} of {self._expected.numel()} values differ; the worst is {found}{place}{bound}"


def identical(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two contiguous tensors have the same shape and bits."""
    if first.shape != second.shape or not first.numel():
        return first.shape == second.shape
    return torch.equal(first.reshape(-1).view(torch.uint8), second.reshape(-1).view(torch.uint8))


def _distance(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """|first - second|: zero between equal infinities or two NaNs, infinite where only one is such."""
    if not second.is_floating_point():
        return (first.double() - second.double()).abs().clamp(min=1) * (first != second)
    dtype = torch.float64 if torch.float64 in (first.dtype, second.dtype) else torch.float32
    first, second = first.to(dtype), second.to(dtype)
    distance = (first - second).abs_()
    if distance.isnan().any():
        alike = (first == second) | (first.isnan() & second.isnan())
        distance = distance.nan_to_num(nan=torch.inf, posinf=torch.inf).masked_fill(alike, 0)
    return distance


def _sample_of(values: torch.Tensor) -> torch.Tensor:
    return values.reshape(-1)[:: values.numel() // _SAMPLE | 1]


def _median(values: torch.Tensor) -> float:
    return float(_sample_of(values).median()) if values.numel() else 0.0
