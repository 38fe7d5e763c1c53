"""`torch.autograd.grad` inside a model. Autograd hands a saved result back as a new tensor, unknown to the trace."""

from __future__ import annotations

from typing import Any

import torch

from exporter.capture.torch_hooks import TracedCall
from exporter.torch_internals import FakeTensor, is_composite, share_storage
from onnx_ops.core.arguments import leaves
from onnx_ops.torch_internals import OpOverload, schema_of


def hides_what_it_saves(call: TracedCall) -> bool:
    """The derivative of a composite op, such as a layer norm, needs tensors that only the ops inside it return."""
    if not torch.is_grad_enabled() or not isinstance(call.target, OpOverload) or not is_composite(call.target):
        return False
    is_view = any(result.alias_info for result in schema_of(call.target).returns)
    return not is_view and any(tensor.requires_grad for tensor in _fakes([call.args, call.kwargs]))


class SavedResults:
    def __init__(self) -> None:
        self._candidates: list[torch.Tensor] = []

    def note(self, results: Any) -> None:
        if torch.is_grad_enabled():
            self._candidates += _fakes(results)

    def recognize_arguments(self, call: TracedCall) -> None:
        for tensor in _fakes([call.args, call.kwargs]) if self._candidates else ():
            if not call.is_known(tensor):
                same = (one for one in reversed(self._candidates) if _is_same(one, tensor) and call.is_known(one))
                if (original := next(same, None)) is not None:
                    call.identify(tensor, original)


def _fakes(nested: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(nested) if type(leaf) is FakeTensor and leaf.layout == torch.strided]


def _is_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    return share_storage(first, second) and _reading(first) == _reading(second)


def _reading(tensor: torch.Tensor) -> str:
    """As text, since comparing dynamic sizes would add guards."""
    return str(
        (tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.is_conj(), tensor.is_neg())
    )
