"""Dynamic numbers in text, such as a line of a log. They have no digits yet, so each shows as its formula."""

from __future__ import annotations

from exporter.capture.symbolic import SYMBOLIC
from exporter.capture.traced import Traced


class _Formula(str):
    def __format__(self, _: str) -> str:
        return str(self)


def printable(value: object) -> object:
    return _Formula(value) if isinstance(value, SYMBOLIC) else value


def formatted(template: str, *args: object, **kwargs: object) -> str:
    return template.format(*map(printable, args), **{name: printable(value) for name, value in kwargs.items()})


def interpolated(template: str, values: object) -> str:
    """`template % values`."""
    members = values if isinstance(values, tuple) else [values]
    is_dynamic = any(isinstance(member, (Traced, *SYMBOLIC)) for member in members)
    return f"{template} % {values}" if is_dynamic else template % values
