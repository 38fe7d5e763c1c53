"""Calls such as `reshape` that copy in general, but that return an alias at other dynamic sizes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping

import torch

from exporter.lowering.memory.aliases import Alias
from exporter.program import expressions as ex
from exporter.program.expressions import Expr
from exporter.program.symbols import Scope, Symbols
from exporter.torch_internals import share_storage
from onnx_ops.core.arguments import Named, leaves, map_leaves, unbind
from onnx_ops.torch_internals import OpOverload

_MOST_TRIALS = 5000


def link(source: Alias, copy: Alias, target: OpOverload, named: Named, symbols: Symbols, where: str) -> None:
    """From here on, writing one of the two and then reading the other is refused, if some size makes them one."""

    scope = symbols.scope

    @functools.cache
    def hazard() -> str | None:
        for count, sizes in enumerate(_trials(named, scope)):
            if count == _MOST_TRIALS or _aliases_at(target, named, sizes):
                when = " and ".join(f"{symbols.label(symbol)} is {size}" for symbol, size in sizes.items())
                when = f"returns an alias when {when}" if count < _MOST_TRIALS else "has too many sizes to try them all"
                return (
                    f"it reads a tensor after a write that reaches it only at some sizes: {target} ({where}) copies "
                    f"in general, but {when}. Clone there, or narrow the dynamic range"
                )
        return None

    # A copy of a copy may be an alias too, so each storage is linked with all that the other one is.
    for other, _ in [(source.storage, hazard), *source.storage.may_alias]:
        other.may_alias.append((copy.storage, hazard))
        copy.storage.may_alias.append((other, hazard))


def _trials(named: Named, scope: Scope) -> Iterator[dict[Expr, int]]:
    """Contiguity changes where a size is 1, or where it meets a fixed size, such as the end of a slice."""
    numbers = [
        number for leaf in leaves(named) for number in (leaf.type.numbers if isinstance(leaf, Alias) else [leaf])
    ]
    fixed = {number for number in numbers if type(number) is int and number > 0}
    choices = {}
    for symbol in ex.by_age(ex.symbols_in(numbers)):
        low, high = scope.facts.bounds(symbol) if symbol.kind is int else (0, 1)
        sizes = dict.fromkeys([ex.evaluate(symbol, scope.sample), 1, 2, 3, 4, *sorted(fixed), max(low, 1)])
        choices[symbol] = [int(size) for size in sizes if max(low, 1) <= size <= high] or [0]
    yield {symbol: min(sizes) for symbol, sizes in choices.items()}
    for combination in itertools.product(*choices.values()):
        yield dict(zip(choices, combination, strict=True))


def _aliases_at(target: OpOverload, named: Named, sizes: Mapping[Expr, int]) -> bool:
    values = dict(sizes)

    def concrete(leaf: object) -> object:
        if isinstance(leaf, Alias):
            shape, strides = map_leaves(concrete, [leaf.type.shape, leaf.type.strides])
            return torch.empty_strided(shape, strides, dtype=leaf.type.dtype, device="meta")
        return torch.device("meta") if isinstance(leaf, torch.device) else ex.evaluate(leaf, values)

    try:
        args, kwargs = unbind(target, map_leaves(concrete, dict(named)))
        return args[0].numel() > 0 and share_storage(target(*args, **kwargs), args[0])
    except (RuntimeError, TypeError):  # the program does not run at these sizes
        return False
