"""What a report says about the things that validation could not check in full."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterable, Sequence

from exporter.runtime.signature import listed
from exporter.text import counted
from exporter.validation.eager.running import Eager
from exporter.validation.reference import Reference
from exporter.validation.report import Check, Trial
from exporter.validation.tolerance.comparison import Comparison, Tolerance

_UNCHECKED = {
    "random": "random, and the file's draws could not be paired with eager's",
    "uninitialised": "uninitialised memory",
    "unstable": "checked loosely, since rounding or a tie moves them far in eager PyTorch too",
}
_CAVEATS = {
    "all NaN": "NaN throughout in eager PyTorch too, which proves little",
    "absent": "updated in place by the model, and not an output of the file",
    "unmatched": "not compared, as the model returns nothing for this output of the file",
}
_SHOWN = 3


def on_checks(trials: Sequence[Trial]) -> list[str]:
    by_basis: dict[str, list[Check]] = collections.defaultdict(list)
    for check in (check for trial in trials for check in trial.checks):
        by_basis[check.basis].append(check)
    notes = []
    for basis, caveat in (_UNCHECKED | _CAVEATS).items():
        if checks := by_basis[basis]:
            if basis in _UNCHECKED:
                count, error = sum(check.unchecked for check in checks), max(check.unchecked_error for check in checks)
                how_far = f", off by up to {error:.2g}" if error else ""
                caveat = f"{counted(count, 'value')} unchecked{how_far} ({caveat})"
            notes.append(f"{listed(dict.fromkeys(check.name for check in checks), _SHOWN)}: {caveat}")
    return notes


def on_python_state(changed_numbers: Sequence[str], drawing_lines: Sequence[str]) -> list[str]:
    notes = []
    if changed_numbers:
        notes.append(f"a call changes {some_of(changed_numbers)} in Python, and the file keeps one value for good")
    if drawing_lines:
        notes.append(f"the model draws from NumPy or `random` at {some_of(drawing_lines)}; the file repeats one draw")
    return notes


def on_fast_path(eager: Eager, reference: Reference) -> str:
    """How the eager that users get by default differs from the one that the file was compared with."""
    with contextlib.suppress(Exception):  # a path that fails is no result to differ from
        default = eager.run(reference.inputs, fast_paths=True).values
        for (call, name), value in reference.outcome.values.items():
            if default[call, name].shape != value.shape:
                difference = "has another shape"
            else:
                count, error = Comparison(default[call, name], value, Tolerance()).far_elements()
                how_far = f" by up to {error:.2g}" if error else ""
                difference = f"differs{how_far} at {counted(count, 'value')}" if count else ""
            if difference:
                return (
                    f"compared with attention layers as written; on eager PyTorch's default fast path, "
                    f"which treats padding in its own way, {name!r} {difference}"
                )
    return ""


def some_of(texts: Iterable[str]) -> str:
    texts = list(dict.fromkeys(texts))
    return ", ".join(texts[:_SHOWN]) + (f" and {len(texts) - _SHOWN} more" if len(texts) > _SHOWN else "")
