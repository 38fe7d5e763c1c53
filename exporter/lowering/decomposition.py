"""Lowering one call through PyTorch's decomposition of it: run that on fake tensors, and lower each op it calls."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from exporter.lowering.memory.aliases import Alias
from exporter.lowering.tensors import constant_of
from exporter.torch_internals import FakeTensor, TorchDispatchMode, computing_fakes, decompositions_of
from onnx_ops.core import Unsupported
from onnx_ops.core.arguments import leaves, map_leaves
from onnx_ops.torch_internals import OpOverload

Step = tuple[OpOverload, Any, Any, Any]  # an op, its args and kwargs, and its results, with `_Tensor` for tensors


class _Tensor:
    """A tensor within a decomposition, with the geometry that it had at that moment."""

    def __init__(self, fake: torch.Tensor, alias: Alias | None = None) -> None:
        self.fake, self.alias = fake, alias

    def resolved(self) -> Alias:
        if self.alias is None:
            real = self.fake.constant if isinstance(self.fake, FakeTensor) else self.fake
            if real is None:
                raise Unsupported("its decomposition uses a tensor that comes from nowhere")
            self.alias = Alias.fresh(constant_of(real), self.fake)
        return self.alias


class _Notes(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self._tensors: dict[int, tuple[torch.Tensor, _Tensor]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "prim":  # a question about a tensor, such as its device
            return func(*args, **(kwargs or {}))
        operands = map_leaves(self.known, [args, kwargs or {}])
        results = func(*args, **(kwargs or {}))
        self.steps.append((func, *operands, map_leaves(self.new, results)))
        return results

    def new(self, leaf: Any, alias: Alias | None = None) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        self._tensors[id(leaf)] = leaf, _Tensor(leaf if alias else torch.ops.aten.detach.default(leaf), alias)
        return self._tensors[id(leaf)][1]

    def known(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        return self._tensors.setdefault(id(leaf), (leaf, _Tensor(leaf)))[1]


def ways_to_decompose(target: OpOverload) -> list[Callable[..., Any]]:
    name = target.overloadpacket.__name__.removeprefix("_foreach_")
    if name == target.overloadpacket.__name__ or not hasattr(torch.ops.aten, name):
        return decompositions_of(target)

    def one_by_one(*args: Any, **kwargs: Any) -> list[Any]:
        count = len(next(argument for argument in args if isinstance(argument, list)))
        columns = [argument if isinstance(argument, list) else [argument] * count for argument in args]
        return [getattr(torch.ops.aten, name)(*row, **kwargs) for row in zip(*columns, strict=True)]

    return [one_by_one]


def decompose(
    decomposition: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    fake_mode: Any,
    lower_call: Callable[..., Any],
) -> Any:
    notes = _Notes()

    def as_fake(leaf: Any) -> Any:
        if not isinstance(leaf, Alias):
            return leaf
        fake = torch.ops.aten.detach.default(leaf.fake)  # the decomposition may change its geometry in place
        notes.new(fake, leaf)
        return fake

    try:
        with computing_fakes(fake_mode):
            fake_args, fake_kwargs = map_leaves(as_fake, [args, dict(kwargs)])
            with notes:
                returned = decomposition(*fake_args, **fake_kwargs)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:200]
        raise Unsupported(f"PyTorch's decomposition of it fails ({type(error).__name__}: {cause})") from error
    if returned is NotImplemented:
        raise Unsupported("PyTorch's decomposition of it does not take these arguments")
    for target, inner_args, inner_kwargs, results in notes.steps:
        expected = map_leaves(lambda leaf: leaf.fake if isinstance(leaf, _Tensor) else leaf, results)
        try:
            aliases = lower_call(target, *map_leaves(_resolved, [inner_args, inner_kwargs]), expected)
        except Unsupported as error:
            raise Unsupported(f"it decomposes to {target}: {error}") from error
        for result, alias in zip(leaves(results), leaves(aliases), strict=False):
            if isinstance(result, _Tensor):
                result.alias = alias
    return map_leaves(lambda leaf: _resolved(notes.known(leaf)), returned)


def _resolved(leaf: Any) -> Any:
    return leaf.resolved() if isinstance(leaf, _Tensor) else leaf
