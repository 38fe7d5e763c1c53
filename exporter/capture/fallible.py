"""Ops that raise on some values, where the model might catch that. A graph would go on with NaN or a wrapped index."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from exporter.capture.control_flow.branches import condition_of
from exporter.capture.tracer import current_tracer
from exporter.program.device_asserts import RANGES
from onnx_ops.core.arguments import Named, bind, leaves
from onnx_ops.torch_internals import OpOverload

_INVERTING = ("linalg_inv", "inverse", "linalg_solve", "linalg_tensorinv", "linalg_lu_factor", "linalg_matrix_power")
_FACTORING = ("linalg_cholesky", "cholesky")
_ITERATING = ("linalg_eigh", "linalg_eigvalsh", "linalg_eig", "linalg_svd", "linalg_svdvals", "linalg_pinv", "svd")
_DIVIDING = ("floor_divide", "remainder", "fmod", "div")
_ERRORS: dict[str, type[Exception]] = {
    **dict.fromkeys(("embedding", "index", "index_put", "take", "cross_entropy_loss", "nll_loss_nd"), IndexError),
    **dict.fromkeys(
        ("gather", "scatter", "scatter_add", "multinomial", "one_hot", "bincount", *_DIVIDING), RuntimeError
    ),
}


def _name_of(target: OpOverload) -> str:
    return target.overloadpacket.__name__.strip("_")


@functools.cache
def can_fail_on_values(target: OpOverload) -> bool:
    return _name_of(target) in (*RANGES, *_INVERTING, *_FACTORING, *_ITERATING, *_DIVIDING, "one_hot", "bincount")


def checked_call(
    target: OpOverload, args: Sequence[Any], kwargs: Mapping[str, object], call: Callable[[], Any]
) -> object:
    name, conditions = _name_of(target), current_tracer().conditions
    for is_valid in _valid_operands(name, bind(target, args, kwargs)):
        if name not in _ERRORS:  # which error it raises is not known, so no handler can be chosen
            conditions.require(condition_of(is_valid.all()))
        elif not conditions.either_way(condition_of(is_valid.all()), True):
            raise _ERRORS[name](f"{name}: a value is out of range")
    results = call()
    if name in (*_INVERTING, *_FACTORING):
        result = next(leaves(results))
        if name in _FACTORING:
            succeeds = (result.diagonal(0, -2, -1).real > 0).all()
        else:  # a NaN that goes in raises nothing
            succeeds = result.isfinite().all() | ~args[0].isfinite().all()
        if not conditions.either_way(condition_of(succeeds), True):
            raise torch.linalg.LinAlgError(f"{name}: the matrix is singular or not positive-definite")
    return results


def _valid_operands(name: str, named: Named) -> Iterator[torch.Tensor]:
    if name in RANGES:
        yield from ((values >= low) & (values <= high) for values, low, high in RANGES[name](named))
    elif name in _ITERATING:
        yield next(iter(named.values())).isfinite()
    elif name == "bincount":
        yield named["self"] >= 0
    elif name == "one_hot":
        yield (named["self"] >= 0) & ((named["self"] < named["num_classes"]) | (named["num_classes"] == -1))
    elif name in _DIVIDING and named.get("rounding_mode", name != "div") and isinstance(named["other"], torch.Tensor):
        yield from () if torch.result_type(named["self"], named["other"]).is_floating_point else [named["other"] != 0]
