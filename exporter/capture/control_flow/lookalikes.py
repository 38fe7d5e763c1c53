"""Merged values that only look like what eager has on some path, and the uses that would tell them apart.

One may be a tensor in place of a number, a float in place of an int, a copy of a container, or an attribute that is not
set on every path. Such a use has the model traced again, without the If or the Loop that made the value.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from exporter.capture.assertions import catching_frame
from exporter.capture.conditions import is_about_stand_in
from exporter.capture.control_flow.variables import in_reach, named_values
from exporter.capture.signals import Refusal, Site
from exporter.capture.symbolic import SYMBOLIC, unwrapped
from exporter.capture.traced import Traced
from exporter.capture.tracer import Tracer
from exporter.isolation.code_usage import Home, Usage, home_of
from exporter.isolation.holders import base_of, contents_of, differ, slots_of
from exporter.isolation.python_state import PythonState
from exporter.isolation.running_code import unwatched
from exporter.program import expressions as ex
from exporter.program import lists
from exporter.program.expressions import Expr
from exporter.program.statements import Op, variables_in
from exporter.program.symbols import decide
from exporter.program.tensors import Storage, Variable
from onnx_ops.core.arguments import leaves

_OF_EVERY_TENSOR = {*Traced.__annotations__, "Traced", "Tensor"}
_ALIKE_ON_BOOLS = {"item", "local_scalar_dense", "and", "or", "xor", "bitwise_and", "bitwise_or", "eq", "ne", "to"}
_MIXED = "a value that is a number of one kind on one path, and a tensor or a number of another kind on the other"


def fits(number: Any, dtype: torch.dtype) -> bool:
    """Whether a tensor of that dtype holds the number exactly, and computes as Python would."""
    if not isinstance(number, (int, float, *SYMBOLIC)):
        return False
    kind = ex.kind_of(unwrapped(number))
    if dtype in (torch.bool, torch.int64):
        return kind is bool or (kind is int and dtype == torch.int64)
    if dtype == torch.float64 or (kind is bool and dtype == torch.float32):
        return True
    if isinstance(number, SYMBOLIC):
        return kind is float and dtype == torch.float32
    if number == 0 or abs(number) in (1, math.inf):
        return dtype.is_floating_point
    return dtype == torch.float32 and (1e-37 < abs(number) < 1e38 if kind is float else abs(number) <= 2**24)


class Lookalikes:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._tensors: dict[Storage, tuple[Site, type]] = {}  # with the kind of the number
        self._numbers: dict[Expr, Site] = {}
        self._of_plain_numbers: list[Site] = []
        self._listed: set[Storage] = set()
        self._holders: dict[int, tuple[Site, object, object]] = {}  # of copies and originals, with their contents
        self._changed: set[int] = set()  # of those, the ones that were changed, even if only for a while
        self._attributes: dict[object, Site] = {}
        self._of_one_tensor: dict[str, Site] = {}  # attributes and classes that a merged tensor has lost
        self.successors: dict[int, tuple[object, Any]] = {}  # each list that has grown, and its TensorList
        self.items: dict[int, object] = {}  # the containers that lists with a dynamic length hold by value
        self.iterators: list[object] = []  # those that running loops take their items from
        tracer.op_checks.append(self._check_op)
        tracer.final_checks.append(self._check_at_end)

    def add_merged(self, site: Site, merged: object, given: Sequence[object]) -> None:
        kinds = {ex.kind_of(unwrapped(value)) for value in given if not isinstance(value, torch.Tensor)}
        if isinstance(merged, SYMBOLIC) and all(isinstance(value, (int, float)) for value in given):
            self._of_plain_numbers.append(site)
        if isinstance(merged, Traced):
            for tensor in (value for value in given if isinstance(value, torch.Tensor) and value is not merged):
                self._of_one_tensor |= dict.fromkeys({*vars(tensor), type(tensor).__name__} - _OF_EVERY_TENSOR, site)
            marks = [self._tensors.get(value.variable.storage) for value in given if isinstance(value, Traced)]
            if mark := next(filter(None, [*marks, *((site, kind) for kind in kinds)]), None):
                self._tensors[merged.variable.storage] = mark
        elif isinstance(merged, SYMBOLIC) and (len(kinds) > 1 or any(map(self.site_of, given))):
            self._numbers[unwrapped(merged)] = site
        elif len(kinds) > 1 and not isinstance(merged, SYMBOLIC):
            self._tracer.give_up(site, f"it gives {_MIXED}")

    def inherit(self, new: object, old: object) -> None:
        if site := self.site_of(old):
            if isinstance(new, Traced) and isinstance(old, Traced):
                self._tensors[new.variable.storage] = self._tensors[old.variable.storage]
            elif isinstance(new, SYMBOLIC):
                self._numbers[unwrapped(new)] = site

    def add_copy(self, site: Site, twin: object, originals: Iterable[object]) -> None:
        for container in (twin, *originals):
            for holder in _holders_of(container):
                self._holders.setdefault(id(holder), (site, holder, contents_of(holder)))

    def is_watched(self, container: object) -> bool:
        """Whether a change to it would be lost on something that it stands for, or that holds it by value."""
        return id(container) in self.items or any(id(holder) in self._holders for holder in _holders_of(container))

    def note_change(self, holder: object) -> None:
        if id(holder) in self._holders:
            self._changed.add(id(holder))

    def add_attributes(self, site: Site, names: Iterable[object]) -> None:
        self._attributes |= dict.fromkeys(names, site)

    def site_of(self, value: object) -> Site | None:
        """Where it was made, if `type`, `isinstance` or `is` could get another answer from it than in eager."""
        if isinstance(value, Traced):
            return self._tensors.get(value.variable.storage, (None,))[0]
        if isinstance(value, (Expr, *SYMBOLIC)):
            return self._site_of_number(unwrapped(value)) if self._numbers else None
        return None

    def check_type(self, value: object) -> None:
        if site := self.site_of(value):
            self._tracer.give_up(site, f"the code then asks for the type of {_MIXED}")

    def check_dtype(self, tensor: torch.Tensor) -> None:
        """For a function that takes it from a number's type."""
        mark = self._tensors.get(tensor.variable.storage) if isinstance(tensor, Traced) else None
        if mark and tensor.dtype != {bool: torch.bool, int: torch.int64}.get(mark[1], torch.get_default_dtype()):
            self._tracer.give_up(mark[0], f"a dtype then depends on {_MIXED}")

    def check_identity(self, *values: object) -> None:
        for holder in (holder for value in values for holder in _holders_of(value) if id(holder) in self._holders):
            self._tracer.give_up(self._holders[id(holder)][0], "`is` then asks which object it gave")

    def check_which_tensor(self, value: object) -> None:
        """For `id` and for a key."""
        if isinstance(value, Traced) and (site := self._tracer.sites.get(value.variable.storage)):
            self._tracer.give_up(site, "the code then asks which tensor it gave")

    def check_copied(self, value: object) -> None:
        """A deep copy keeps which of its parts are one object."""
        if self._holders:
            self.check_identity(
                *(
                    holder
                    for holder, _ in unwatched(
                        lambda: PythonState(value, everything=True, within=self._tracer.python)
                    ).saved.values()
                )
            )

    def check_unchanged(self, changed: Iterable[int]) -> None:
        for key in self._holders.keys() & changed:
            self._tracer.give_up(self._holders[key][0], "it chooses a container that has another name, and is changed")

    @property
    def has_mixed(self) -> bool:
        return bool(self._numbers or self._tensors)

    def suspect(self, error: BaseException) -> Site | None:
        """One that may be the cause."""
        plain = self._of_plain_numbers[::-1] if is_about_stand_in(error) or isinstance(error, Refusal) else []
        return next(iter([*self._numbers.values(), *(site for site, _ in self._tensors.values()), *plain]), None)

    def _site_of_number(self, number: Expr) -> Site | None:
        def combine(part: Expr) -> Site | None:
            if part in self._numbers or part.op == "symbol":
                return self._numbers.get(part)
            operands = part.operands[part.op == "where" :]
            # An int that meets such a number is made a float, so a whole one proves nothing.
            is_float = any(type(arg) is float and not arg.is_integer() for arg in part.args) or any(
                operand.kind is float and operand.op != "float" and not sites[operand] for operand in operands
            )
            if part.op not in ("sum", "add", "sub", "mul", "floordiv", "mod", "abs", "min", "max", "where", "pow"):
                return None
            return None if is_float and part.op != "where" else next(filter(None, map(sites.get, operands)), None)

        sites: dict[Expr, Site | None] = {}
        return ex.fold(number, combine, sites)

    def _check_op(self, op: Op) -> None:
        if not (self._tensors or self._numbers):
            return
        tensors = variables_in([op.args, op.kwargs])
        marked = [tensor for tensor in tensors if tensor.storage in self._tensors]
        others = [tensor for tensor in tensors if tensor not in marked]
        if op.target is lists.list_insert:
            self._listed.update(tensor.storage for tensor in marked)
            return
        for number in (leaf for leaf in leaves([op.args, op.kwargs]) if isinstance(leaf, Expr)):
            is_moot = op.kwargs.get("dtype") or any(_absorbs(tensor.dtype, number.kind) for tensor in tensors)
            if not is_moot and (site := self.site_of(number)):
                self._tracer.give_up(site, f"a dtype then depends on {_MIXED}")
        for tensor in marked:
            site, kind = self._tensors[tensor.storage]
            if tensor in op.written and (tensor.storage in self._listed or self._names_of(tensor.storage) > 1):
                self._tracer.give_up(site, "a value that is a number on one path is then changed in place")
            if any(not _has_same_result(other.dtype, other.rank, tensor.dtype, kind) for other in others):
                self._tracer.give_up(site, f"a dtype then depends on {_MIXED}")
            if not others:
                self._check_arithmetic(op, site, kind)
                kind = float if op.target is torch.ops.aten.div.Tensor else kind
                self._tensors |= {made.storage: (site, kind) for made in variables_in(op.results) if not made.rank}

    def _check_arithmetic(self, op: Op, site: Site, kind: type) -> None:
        """Of an op that Python computes on the path with the number."""
        name, divisor = op.origin.op.split(".")[1].strip("_"), op.args[-1]
        is_division = name in ("div", "floor_divide", "remainder") and (
            isinstance(divisor, Variable) or not decide(ex.truth(divisor))
        )
        is_root = name == "pow" and not (type(divisor) is int and divisor >= 0) and kind is not float
        is_of_bools = kind is bool and name not in _ALIKE_ON_BOOLS
        if (
            is_root
            or is_of_bools
            or name == "reciprocal"
            or (is_division and (not isinstance(divisor, Expr) or catching_frame()))
        ):
            self._tracer.give_up(site, f"arithmetic then depends on {_MIXED}")
        if is_division:
            self._tracer.conditions.require(ex.truth(divisor))

    def _names_of(self, storage: Storage) -> int:
        def count(values: Iterable[object]) -> int:
            return sum(isinstance(value, Traced) and value.variable.storage is storage for value in values)

        saved = in_reach(self._tracer).saved.values()
        held = (contents for holder, contents in saved if base_of(holder) or slots_of(type(holder)))
        named = [leaf for value in named_values().values() for leaf in (value if type(value) is tuple else [value])]
        return count(named) + sum(count(c.values() if type(c) is dict else c) for c in held)

    def _check_at_end(self) -> None:
        changed = {key for key, (_, held, before) in self._holders.items() if differ(contents_of(held), before)}
        self.check_unchanged(changed | self._changed)
        usages = self._tracer.python.usages
        if self._tensors and any(map(_asks_for_class, usages)):
            site, _ = next(iter(self._tensors.values()))
            self._tracer.give_up(site, f"the code may then ask for the class of {_MIXED}")
        for lost, site in self._of_one_tensor.items():
            if any(usage.home is Home.USER and lost in usage.names and lost in usage.read for usage in usages):
                self._tracer.give_up(site, f"a tensor that it chooses has lost its `{lost}`")
        by_name = any(usage.reads_by_name and home_of(usage.code.co_filename) is Home.USER for usage in usages)
        for name, site in self._attributes.items():
            if by_name or any(name in usage.names and name in usage.read for usage in usages):
                self._tracer.give_up(site, "an attribute that it sets on some paths only is then used")


def of(tracer: Tracer) -> Lookalikes:
    if Lookalikes not in tracer.notes:
        tracer.notes[Lookalikes] = Lookalikes(tracer)
    return tracer.notes[Lookalikes]


def _asks_for_class(usage: Usage) -> bool:
    """In a way that no conversion sees."""
    if usage.home is not Home.USER:
        return usage.code.co_qualname.startswith(("singledispatch", "isscalar"))
    return "__class__" in usage.code.co_names or any(step.opname == "MATCH_CLASS" for step in usage.instructions)


def _holders_of(container: object) -> Iterator[object]:
    if type(container) in (list, dict, collections.deque) or isinstance(container, dict) or slots_of(type(container)):
        yield container
    if type(container).__dictoffset__ and not isinstance(container, (torch.Tensor, type)):
        yield getattr(container, "__dict__", None)


def _absorbs(dtype: torch.dtype, kind: type) -> bool:
    return dtype.is_floating_point or dtype.is_complex or (kind is int and dtype != torch.bool)


def _has_same_result(other: torch.dtype, rank: int, own: torch.dtype, kind: type) -> bool:
    """Whether an op with that other tensor has one dtype, for the tensor without axes and for the number."""
    if _absorbs(other, float if own.is_floating_point else int):
        return bool(rank) or torch.promote_types(other, own) == other
    return (kind is float) == own.is_floating_point and (kind is bool) == (own == torch.bool)
