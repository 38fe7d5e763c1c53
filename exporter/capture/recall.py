"""Most of a trace's time goes into working out the shapes of results, and a model's layers all ask the same.

So each answer is kept, by op and by the geometry of the arguments. Any guards that it needed were added the first time.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from exporter.capture.symbols import SYMBOLIC
from exporter.capture.torch_hooks import fake_over
from exporter.torch_internals import FakeTensor, original_expression, share_storage
from onnx_ops.core.arguments import formals_of, leaves
from onnx_ops.torch_internals import OpOverload

_PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.layout, torch.memory_format)
_UNREPEATABLE = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output, torch.Tag.inplace_view}


class _Unusual(Exception):
    """This call is left to PyTorch."""


class _Result(NamedTuple):
    sizes: Any
    strides: Any
    offset: Any
    dtype: torch.dtype
    device: torch.device
    storage_length: Any
    source: int | None  # which tensor argument it shares its storage with
    is_source: bool


class Recall:
    def __init__(self) -> None:
        self._answers: dict[Hashable, tuple[type | None, list[_Result]]] = {}

    def question(self, tracer: Any, target: Any, args: Any, kwargs: Any) -> Hashable | None:
        if not _is_repeatable(target):
            return None
        modes = torch.is_grad_enabled(), torch.get_default_dtype(), *map(_autocast_dtype, ("cpu", "cuda"))
        try:
            return tracer, target, modes, _describe(args), tuple(kwargs), _describe(list(kwargs.values()))
        except _Unusual:
            return None

    def answer(self, question: Hashable | None, args: Any, kwargs: Any) -> Any:
        """New fake results like those of the earlier call, or None if there was none."""
        if question not in self._answers:
            return None
        container, results = self._answers[question]
        tensors = _tensors(args, kwargs)
        fakes = [_rebuild(result, tensors) for result in results]
        return container(fakes) if container else fakes[0]

    def remember(self, question: Hashable | None, args: Any, kwargs: Any, returned: Any) -> None:
        fakes, tensors = list(leaves(returned)), _tensors(args, kwargs)
        if question is None or not tensors or not fakes or not all(_is_plain(f) and not f.requires_grad for f in fakes):
            return
        if any(share_storage(*pair) for pair in itertools.combinations(tensors, 2)) and any(
            share_storage(fake, tensor) for fake in fakes for tensor in tensors
        ):
            return  # there is no telling which argument is the source
        results = [_result(fake, tensors) for fake in fakes]
        fresh = [fake for fake, result in zip(fakes, results, strict=True) if result.source is None]
        numbers = [n for result in results for n in (*result.sizes, *result.strides, result.offset)]
        if any(isinstance(n, SYMBOLIC) and n.node.hint is None for n in numbers):
            return  # a size that depends on data is a new symbol each time
        if any(share_storage(fresh[0], other) for other in fresh[1:]):
            return
        if all(result.source is None or result.dtype == tensors[result.source].dtype for result in results):
            self._answers[question] = type(returned) if isinstance(returned, (list, tuple)) else None, results


@functools.cache
def _is_repeatable(target: Any) -> bool:
    if not isinstance(target, OpOverload) or target.namespace != "aten" or _UNREPEATABLE.intersection(target.tags):
        return False
    return not any(formal.is_written and formal.keyword_only for formal in formals_of(target))  # `out=` may resize


def _autocast_dtype(device_type: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def _is_plain(leaf: Any) -> bool:
    return (
        type(leaf) is FakeTensor
        and leaf.constant is None
        and leaf.layout == torch.strided
        and not (leaf.is_conj() or leaf.is_neg())
    )


def _describe(item: Any) -> Any:
    if isinstance(item, _PLAIN):
        return type(item), item
    if isinstance(item, (list, tuple)):
        return tuple(map(_describe, item))
    if isinstance(item, SYMBOLIC):
        return original_expression(item)
    if not _is_plain(item):
        raise _Unusual
    numbers = (*item.shape, *item.stride(), item.storage_offset())
    geometry = tuple([number if isinstance(number, int) else original_expression(number) for number in numbers])
    return geometry, item.dtype, item.fake_device, item.requires_grad


def _tensors(args: Any, kwargs: Any) -> list[Any]:
    return [leaf for leaf in leaves([args, kwargs]) if isinstance(leaf, torch.Tensor)]


def _result(fake: Any, tensors: list[Any]) -> _Result:
    source = next((index for index, tensor in enumerate(tensors) if share_storage(fake, tensor)), None)
    return _Result(
        fake.shape,
        fake.stride(),
        fake.storage_offset(),
        fake.dtype,
        fake.fake_device,
        fake.untyped_storage().nbytes() // fake.element_size() if source is None else None,
        source,
        source is not None and fake is tensors[source],
    )


def _rebuild(result: _Result, tensors: list[Any]) -> Any:
    if result.is_source:
        return tensors[result.source or 0]
    memory = (result.storage_length, result.dtype) if result.source is None else tensors[result.source]
    return fake_over(tensors[0].fake_mode, memory, result.sizes, result.strides, result.offset, result.device)
