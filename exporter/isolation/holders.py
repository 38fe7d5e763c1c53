"""Reading and writing what one Python object holds, without running any of the model's code."""

from __future__ import annotations

import array
import collections
import contextlib
import contextvars
import copy
import decimal
import functools
import io
import operator
import pickle
import random
from collections.abc import Callable, Iterator
from types import CellType, MemberDescriptorType
from typing import Any, TypeVar

import numpy as np
import torch

from exporter.isolation.code_usage import Home, home_of_class, is_native
from exporter.isolation.silence import warnings_ignored
from exporter.torch_internals import untraced, without_torch_function

Contents = dict[Any, Any] | list[Any]  # those of a cell or a context variable are a list of one

Result = TypeVar("Result")

LISTED = (list, set, collections.deque)
GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
STREAMS = (io.StringIO, io.BytesIO)
BUFFERS = (np.ndarray, bytearray, array.array)


class Defaults:
    """Stands for PyTorch's default dtype, NumPy's handling of errors and the precision of `decimal`."""


class Modes:
    """Stands for this thread's grad mode and autocast."""


class Undefined:
    """The value of a name that is not bound."""


UNDEFINED: Any = Undefined()


def cached_by_class(function: Callable[[type], Result]) -> Callable[[type], Result]:
    return functools.lru_cache(maxsize=1024)(function)


def base_of(holder: object) -> Any:
    """The built-in container that it is one of, if any."""
    return _base_of(type(holder))


@cached_by_class
def _base_of(kind: type) -> type | None:
    return next((base for base in (collections.OrderedDict, dict, *LISTED) if issubclass(kind, base)), None)


def contents_of(holder: Any) -> Any:
    if type(holder) in (dict, list):
        return holder.copy()
    if base := base_of(holder):
        return list(base.__iter__(holder)) if base in LISTED else dict(base.items(holder))
    if type(holder) is CellType:
        return [value_in(holder)]
    if type(holder) is contextvars.ContextVar:
        with contextlib.suppress(LookupError):
            return [holder.get()]
        return [UNDEFINED]
    if isinstance(holder, type):
        return {name: member for name, member in vars(holder).items() if not name.startswith(("__", "_abc_"))}
    slots = {}
    for name, slot in slots_of(type(holder)).items():
        with contextlib.suppress(AttributeError):
            slots[name] = slot.__get__(holder)
    return slots


def value_in(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return UNDEFINED


@cached_by_class
def slots_of(kind: type) -> dict[str, MemberDescriptorType]:
    bases = (base for base in kind.__mro__ if "__slots__" in vars(base) and home_of_class(base) >= Home.PACKAGE)
    return {name: slot for base in bases for name, slot in vars(base).items() if type(slot) is MemberDescriptorType}


def differ(first: Any, second: Any) -> bool:
    if len(first) != len(second) or any(map(operator.is_not, first, second)):
        return True
    return type(first) is dict and any(map(operator.is_not, first.values(), second.values()))


def fill(holder: Any, contents: Any) -> None:
    base = base_of(holder)
    if type(holder) is CellType:
        holder.cell_contents = contents[0]
        if contents[0] is UNDEFINED:
            del holder.cell_contents
    elif type(holder) is contextvars.ContextVar:
        if contents[0] is not UNDEFINED:  # only a token can unset one, so calls run in a copy of the context
            holder.set(contents[0])
    elif base in LISTED:
        base.clear(holder)
        (base.update if base is set else base.extend)(holder, contents)
    elif base:
        _fill_dict(base, holder, contents)
    else:
        owner, before = type if isinstance(holder, type) else object, contents_of(holder)
        for name in before.keys() - contents.keys():
            owner.__delattr__(holder, name)
        for name, member in contents.items():
            if before.get(name, UNDEFINED) is not member:
                owner.__setattr__(holder, name, member)


def _fill_dict(base: Any, holder: object, contents: dict[object, object]) -> None:
    """Never empty on the way, as another thread may be reading it."""
    for key in [key for key in base.keys(holder) if key not in contents]:
        base.__delitem__(holder, key)
    for key, member in contents.items():
        base.__setitem__(holder, key, member)
    if any(map(operator.is_not, base.keys(holder), contents)):
        for key, member in contents.items():
            base.__delitem__(holder, key)
            base.__setitem__(holder, key, member)


def like(sequence: Any, members: list[object]) -> tuple[object, ...]:
    return sequence._make(members) if hasattr(sequence, "_make") else type(sequence)(members)


def position_of(native: Any) -> Any:
    """The state of a buffer, a generator of random numbers or an iterator, in a form that `==` compares.

    That of a tensor is whether it requires a gradient, and that of an object of Python's own making is its class.
    """
    if isinstance(native, torch.Tensor):
        with without_torch_function():
            return [native.requires_grad]
    if isinstance(native, Modes):
        return torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")
    if isinstance(native, BUFFERS):
        return native.tobytes() if hasattr(native, "tobytes") else bytes(native)
    if isinstance(native, torch.Generator):
        with untraced():
            return native.get_state().numpy().tobytes()
    if isinstance(native, STREAMS):
        return () if native.closed else (native.getvalue(), native.tell())
    if isinstance(native, Defaults):
        return torch.get_default_dtype(), np.geterr(), decimal.getcontext().prec, decimal.getcontext().rounding
    if isinstance(native, np.random.Generator):
        return pickle.dumps(native.bit_generator.state)
    if isinstance(native, (random.Random, np.random.RandomState)):
        return pickle.dumps(native.getstate() if isinstance(native, random.Random) else native.get_state(legacy=False))
    return _summary(parts_of(native)) if is_native(type(native)) else type(native)


def parts_of(iterator: Iterator[object]) -> tuple[object, ...]:
    """What a built-in iterator would be pickled as; nothing if it cannot be."""
    with contextlib.suppress(TypeError), warnings_ignored():
        return tuple(iterator.__reduce__()[1:])
    return ()


def _summary(part: Any) -> object:
    if type(part) in (int, float, bool, range):
        return part
    if type(part) is tuple:
        return [*map(_summary, part)]
    return len(part) if type(part) in (list, str) else None  # an inner iterator is saved on its own


def rewind(native: Any, position: Any) -> bool:
    """Whether it can be. An iterator cannot, unless it goes over a sequence and has not reached the end."""
    if isinstance(position, type):
        object.__setattr__(native, "__class__", position)
    elif isinstance(native, torch.Tensor):
        if native.is_leaf:
            native.requires_grad_(*position)
    elif isinstance(native, Modes):
        torch.set_grad_enabled(position[0])
        torch.set_autocast_enabled("cpu", position[1])
        torch.set_autocast_enabled("cuda", position[2])
    elif isinstance(native, np.ndarray):
        native[...] = np.frombuffer(position, native.dtype).reshape(native.shape)
    elif isinstance(native, BUFFERS):
        native[:] = array.array(native.typecode, position) if isinstance(native, array.array) else position
    elif isinstance(native, STREAMS):
        if position and not native.closed:
            native.truncate(native.seek(0))
            native.write(position[0])
            native.seek(position[1])
    elif isinstance(native, Defaults):
        dtype, errors, decimal.getcontext().prec, decimal.getcontext().rounding = position
        torch.set_default_dtype(dtype)
        np.seterr(**errors)
    elif isinstance(native, torch.Generator):
        native.set_state(torch.frombuffer(bytearray(position), dtype=torch.uint8))
    elif isinstance(native, np.random.Generator):
        native.bit_generator.state = pickle.loads(position)
    elif isinstance(native, (random.Random, np.random.RandomState)):
        (native.setstate if isinstance(native, random.Random) else native.set_state)(pickle.loads(position))
    elif hasattr(native, "__length_hint__") and hasattr(native, "__setstate__") and type(position[-1]) is int:
        native.__setstate__(position[-1])
    return bool(position_of(native) == position)


def copied(part: Any) -> Any:
    """A built-in iterator at the same position, over the same items. Raises TypeError if there can be none."""
    if type(part) is tuple:
        return tuple(map(copied, part))
    if not hasattr(type(part), "__next__"):
        return part
    make, args, *state = part.__reduce__()
    twin = make(*copied(args))
    for position in copied(tuple(state)):  # that of a `cycle` has the list of the items so far
        twin.__setstate__(tuple(map(copy.copy, position)) if type(position) is tuple else position)
    return twin
