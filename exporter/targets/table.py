"""The targets by name."""

from exporter.errors import InvalidInputError
from exporter.passes.target import Target
from exporter.targets.cpu import CPU
from exporter.targets.cuda import CUDA
from exporter.targets.portable import PORTABLE

TARGETS = {target.name: target for target in (PORTABLE, CPU, CUDA)}


def target_named(name: str | Target) -> Target:
    if isinstance(name, Target):
        return name
    if not isinstance(name, str) or name not in TARGETS:
        *others, last = map(repr, TARGETS)
        raise InvalidInputError(f"target must be {', '.join(others)} or {last}, not {name!r}")
    return TARGETS[name]
