"""Calls such as `reshape` that copied at the example, but that return an alias at other dynamic sizes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from exporter.capture.symbols import SYMBOLIC, Symbols, expression_of
from exporter.lowering.memory.aliases import Alias
from exporter.torch_internals import example_sizes, share_storage
from onnx_ops.core.arguments import leaves, map_leaves, unbind
from onnx_ops.torch_internals import OpOverload

_MOST_TRIALS = 500


def link(
    source: Alias, copy: Alias, target: OpOverload, named: Mapping[str, Any], symbols: Symbols, where: str
) -> None:
    """From here on, writing one of the two and then reading the other is refused, if some size makes them one."""

    @functools.cache
    def doubt() -> str | None:
        for sizes in itertools.islice(_trials(named, symbols), _MOST_TRIALS):
            if _aliases_at(target, named, sizes):
                when = " and ".join(f"{symbols.label_of(symbol)} is {size}" for symbol, size in sizes.items())
                return (
                    f"it reads a tensor after a write that reaches it only at some sizes: {target} ({where}) copies "
                    f"at the example, but returns an alias when {when}. Clone there, or narrow the dynamic range"
                )
        return None

    # A copy of a copy may be an alias too, so each storage is linked with all that the other one is.
    for other, _ in [(source.storage, doubt), *source.storage.possible_twins]:
        other.possible_twins.append((copy.storage, doubt))
        copy.storage.possible_twins.append((other, doubt))


def _trials(named: Mapping[str, Any], symbols: Symbols) -> Iterator[dict[Any, int]]:
    """Contiguity changes where a size is 1, or where it meets a fixed size, such as the end of a slice."""
    numbers = [expression_of(number) for leaf in leaves(named) for number in _numbers_of(leaf)]
    fixed = {int(number) for number in numbers if number.is_Integer and number > 0}
    declared = {axis.name: axis for axis in symbols.axes()}
    examples = example_sizes(symbols.shape_env)
    choices = {}
    for symbol in sorted({symbol for number in numbers for symbol in number.free_symbols}, key=str):
        axis = declared.get(str(symbols.label_of(symbol)))
        low, high = (axis.min, axis.max) if axis else (0, None)
        sizes = dict.fromkeys([int(examples.get(symbol, 2)), 1, 2, 3, 4, *sorted(fixed), low])
        choices[symbol] = [size for size in sizes if size >= max(low, 1) and (high is None or size <= high)]
    yield {symbol: min(sizes) for symbol, sizes in choices.items()}
    for combination in itertools.product(*choices.values()):
        yield dict(zip(choices, combination, strict=True))


def _numbers_of(leaf: Any) -> list[Any]:
    if isinstance(leaf, Alias):
        return [*leaf.fake.shape, *leaf.fake.stride()]
    return [leaf] if isinstance(leaf, torch.SymInt) else []


def _aliases_at(target: OpOverload, named: Mapping[str, Any], sizes: Mapping[Any, int]) -> bool:
    def concrete(leaf: Any) -> Any:
        if isinstance(leaf, Alias):
            shape, strides = map_leaves(concrete, [list(leaf.fake.shape), leaf.fake.stride()])
            return torch.empty_strided(shape, strides, dtype=leaf.fake.dtype, device="meta")
        if isinstance(leaf, torch.device):
            return torch.device("meta")
        return int(expression_of(leaf).subs(sizes)) if isinstance(leaf, SYMBOLIC) else leaf

    try:
        args, kwargs = unbind(target, map_leaves(concrete, dict(named)))
        return args[0].numel() > 0 and share_storage(target(*args, **kwargs), args[0])
    except (RuntimeError, ZeroDivisionError):  # the program does not run at these sizes
        return False
