"""NumPy on tensors that depend on the inputs. PyTorch's mirror of NumPy turns each call into ops."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.lib.mixins import NDArrayOperatorsMixin
from torch import Tensor

from exporter.capture.control_flow.sequences import DynamicSequence
from exporter.capture.overrides.signatures import Function
from exporter.capture.overrides.torch_internals import numpy_mirror
from exporter.capture.signals import Refusal
from exporter.capture.sources import EXPORTER, TORCH, model_frames
from exporter.capture.symbolic import SYMBOLIC, unwrapped
from exporter.capture.traced import Traced
from exporter.capture.tracer import current_tracer
from exporter.program.symbols import sample
from exporter.torch_internals import untraced

_REDUCTIONS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}
_RIGHT_ON_SIZES = ("prod", "sum", "cumprod", "cumsum")  # as objects, which keeps what is known about them


class TracedArray(NDArrayOperatorsMixin):
    """What `.numpy()` gives in a trace. It shares its tensor's memory, as the array would."""

    def __init__(self, tensor: Tensor, is_scalar: bool = False) -> None:
        """A scalar is a value of its own, which no write changes."""
        self.tensor, self._is_scalar = tensor.clone() if is_scalar else tensor, is_scalar
        current_tracer().has_arrays = True

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For the model's own `isinstance`."""
        return np.ndarray

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return np.dtype(str(self.tensor.dtype).removeprefix("torch."))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: object, **kwargs: Any) -> Any:
        if method == "reduce" and ufunc.__name__ in _REDUCTIONS:
            return _call(_mirrored(_REDUCTIONS[ufunc.__name__]), *args, **{"axis": 0, **kwargs})
        if "out" in kwargs:
            (out,) = kwargs.pop("out")
            if type(out) is not TracedArray:
                _refuse("an array that was not made from a tensor is updated in place")
            result = self.__array_ufunc__(ufunc, method, *args, **kwargs)
            if out._is_scalar:
                return result
            out.tensor.copy_(result.tensor)
            return out
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return _in_dtype_of(ufunc, args, kwargs, _call(_mirrored(name), *args, **kwargs))

    def __array_function__(self, function: Function, types: object, args: Any, kwargs: Any) -> object:
        package, _, module = function.__module__.partition(".")
        name = f"{module}.{function.__name__}" if module in ("fft", "linalg") else function.__name__
        result = _call(_mirrored(name if package == "numpy" else f"{package}.{name}"), *args, **kwargs)
        return _in_dtype_of(function, args, kwargs, result)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        if (member := getattr(_to_mirror(self), name, None)) is None:
            _refuse(f"PyTorch has no mirror of ndarray.{name}")
        return functools.partial(_call, member) if callable(member) else _from_mirror(member)

    def __getitem__(self, key: object) -> TracedArray:
        return _call(operator.getitem, self, key)

    def __setitem__(self, key: object, value: object) -> None:
        _call(operator.setitem, self, key, value)

    def __iter__(self) -> Iterator[TracedArray]:
        return (self[index] for index in range(len(self)))

    def __len__(self) -> int:
        return len(self.tensor)

    def __bool__(self) -> bool:
        return bool(self.tensor)

    def __int__(self) -> int:
        return int(self.item())

    __index__ = __int__

    def __float__(self) -> float:
        return float(self.tensor)

    def __array__(self, *_: object, **__: object) -> NoReturn:
        needs_elements()

    def item(self) -> Any:
        return self.tensor.item()

    def tolist(self) -> object:
        return self.tensor.tolist()

    @classmethod
    def __torch_function__(cls, function: Function, types: object, args: Any = (), kwargs: Any = None) -> object:
        args, kwargs = as_operands((args, kwargs or {}))
        return function(*args, **kwargs)


def _in_dtype_of(function: Function, args: Sequence[object], kwargs: Mapping[str, object], result: object) -> object:
    """The mirror departs from NumPy's promotion in places, so NumPy is asked, on ones."""

    def ones(leaf: object) -> object:
        if type(leaf) is TracedArray:
            return np.ones([sample(unwrapped(size)) for size in leaf.tensor.shape], leaf.dtype)
        return sample(unwrapped(leaf)) if isinstance(leaf, SYMBOLIC) else leaf

    if type(result) is not TracedArray or "out" in kwargs:
        return result
    args, kwargs = map_plain(ones, (args, kwargs))
    try:
        with np.errstate(all="ignore"):
            dtype = np.asarray(function(*args, **kwargs)).dtype
    except (ValueError, IndexError, TypeError):  # such as of a singular matrix
        return result
    return result if dtype == result.dtype else result.astype(dtype)


def tensor_of(value: object) -> object:
    """Anything but a traced array stays as it is."""
    return value.tensor if type(value) is TracedArray else value


def as_operands(nested: object) -> Any:
    """In a call to PyTorch, an array counts as its tensor, and a NumPy scalar as a number."""

    def operand(leaf: object) -> object:
        return leaf if type(leaf) is not TracedArray else leaf.tensor if leaf.tensor.ndim else leaf.item()

    return map_plain(operand, nested)


def needs_elements() -> NoReturn:
    """`np.asarray` asks no protocol, but once its caller is converted, an override takes its place."""
    tracer = current_tracer()
    frame = next(frame for frame in model_frames() if not frame.f_code.co_filename.startswith((EXPORTER, TORCH)))
    if frame.f_code not in tracer.plan.converted:
        tracer.plan.to_convert[frame.f_code] = frame.f_globals
        tracer.retrace()
    _refuse("its elements are needed")


def _refuse(cause: str) -> NoReturn:
    raise Refusal(f".numpy() of a tensor that depends on the inputs cannot be followed here: {cause}")


def _mirrored(name: str) -> Function:
    try:
        return operator.attrgetter(name)(numpy_mirror())
    except AttributeError:
        _refuse(f"PyTorch has no mirror of {name}")


def _call(function: Function, /, *args: object, **kwargs: object) -> Any:
    args, kwargs = map_plain(_to_mirror, (args, kwargs))
    return map_plain(_from_mirror, function(*args, **kwargs))


def map_plain(function: Callable[[Any], object], nested: Any) -> Any:
    """Unlike `map_leaves`, it leaves subclasses whole: a DynamicSequence, a torch.Size, a named tuple."""
    if type(nested) in (list, tuple):
        return type(nested)(map_plain(function, member) for member in nested)
    if type(nested) is dict:
        return {key: map_plain(function, member) for key, member in nested.items()}
    return function(nested)


def _to_mirror(leaf: object) -> object:
    if type(leaf) is TracedArray:
        return numpy_mirror().ndarray(leaf.tensor)
    if isinstance(leaf, SYMBOLIC):  # the mirror goes by the exact type
        return current_tracer().wrapped(unwrapped(leaf))
    if isinstance(leaf, DynamicSequence):
        tensor = torch.tensor(leaf)
        return numpy_mirror().ndarray(torch.tensor(leaf, dtype=torch.float64) if tensor.is_floating_point() else tensor)
    if isinstance(leaf, (np.ndarray, np.generic)):
        with untraced():
            return numpy_mirror().ndarray(torch.from_numpy(np.array(leaf)))
    if isinstance(leaf, np.dtype) or (isinstance(leaf, type) and issubclass(leaf, np.generic)):
        return np.dtype(leaf).name
    return leaf


def _from_mirror(leaf: object) -> object:
    return TracedArray(leaf.tensor, not leaf.ndim) if isinstance(leaf, numpy_mirror().ndarray) else leaf


def numpy_version(function: Function) -> Function | None:
    """For converted code, as most of NumPy asks no protocol about a size, a tensor or a member of a list."""
    name = getattr(function, "__name__", None)
    if not isinstance(name, str) or vars(np).get(name) is not function or name in _RIGHT_ON_SIZES:
        return None
    return functools.partial(_call_if_traced, function)


def _call_if_traced(function: Function, *args: object, **kwargs: object) -> object:
    def is_traced(leaf: object) -> bool:
        if isinstance(leaf, (list, tuple)):
            return isinstance(leaf, DynamicSequence) or any(map(is_traced, leaf))
        return type(leaf) is TracedArray or isinstance(leaf, (Traced, *SYMBOLIC))

    operands = [*args, *kwargs.values()]
    has_protocol = isinstance(function, np.ufunc) or type(function) is type(np.sum)
    if not is_traced(operands) or (has_protocol and TracedArray in map(type, operands)):
        return function(*args, **kwargs)
    if isinstance(function, type):  # a scalar's, such as np.float32
        return _call(_mirrored("asarray"), *args, dtype=function)
    return _call(_mirrored(function.__name__.replace("asany", "as")), *args, **kwargs)
