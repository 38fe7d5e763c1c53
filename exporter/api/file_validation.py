"""`exporter.validate`, and the further examples that it and `exporter.export` take."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from exporter.capture.capturing import example_arguments
from exporter.errors import InvalidInputError
from exporter.runtime.session import Source
from exporter.runtime.signature import listed
from exporter.validation.report import ValidationReport
from exporter.validation.tolerance.comparison import Tolerance
from exporter.validation.verdict import Call, Model, verify


def validate(
    model: Model,
    path: Source,
    args: object = (),
    provider: str = "auto",
    *,
    kwargs: Mapping[str, object] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    more_inputs: Sequence[object] = (),
) -> ValidationReport:
    """Compare an ONNX file, whoever exported it, with eager PyTorch, on the given inputs and others like them.

    Tolerances come from the model's own rounding unless `rtol` or `atol` is given. A mismatch raises
    ValidationError, whose `report` names the first op that departs.
    """
    tolerance = checked_tolerance(rtol, atol)
    args, kwargs = example_arguments(model, args, kwargs)
    more = calls_in(more_inputs, args, kwargs)
    return verify(model, path, args, kwargs, provider, tolerance, more_inputs=more)


def checked_tolerance(rtol: float | None, atol: float | None) -> Tolerance:
    for name, bound in (("rtol", rtol), ("atol", atol)):
        if bound is not None and not (isinstance(bound, int | float) and 0 <= bound < math.inf):
            raise InvalidInputError(f"{name} must be a finite number that is not negative, not {bound!r}")
    return Tolerance(rtol, atol)


def calls_in(more_inputs: Sequence[Any], args: Sequence[object], kwargs: Mapping[str, object]) -> list[Call]:
    """Each entry has the example's form: its `args`, its `kwargs`, or the pair of them."""
    if not isinstance(more_inputs, list | tuple):
        raise InvalidInputError(f"more_inputs must be a list of examples, not a {type(more_inputs).__name__}")
    calls: list[Call] = []
    for place, entry in enumerate(more_inputs):
        match entry:
            case Mapping() if kwargs:
                calls.append(((), dict(entry)))
            case [tuple() | list() as positional, Mapping() as named] if kwargs or (not named and len(args) != 2):
                calls.append((tuple(positional), dict(named)))
            case _:
                calls.append((tuple(entry) if type(entry) in (tuple, list) else (entry,), {}))
        if (len(calls[-1][0]), calls[-1][1].keys()) != (len(args), kwargs.keys()):
            form = "a pair (args, kwargs)" if args and kwargs else "a dict" if kwargs else "a tuple"
            raise InvalidInputError(
                f"more_inputs[{place}] must be {form} like the example, "
                f"which has {len(args)} by position, and by keyword {listed(kwargs)}"
            )
        calls[-1] = calls[-1][0], {name: calls[-1][1][name] for name in kwargs}
    return calls
