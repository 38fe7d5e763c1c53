"""The `.grad`s of weights. One that a call finds as the last call left it is state, and starts as zeros for None."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator

import torch

from exporter.capture.overrides.signatures import Function, Overrides
from exporter.capture.sources import current_source
from exporter.capture.traced import Traced
from exporter.capture.tracer import Tracer
from exporter.errors import CaptureError
from exporter.torch_internals import untraced
from onnx_ops.core.arguments import leaves

_GRAD = inspect.getattr_static(torch.Tensor, "grad")


class Gradients:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._initial: dict[torch.Tensor, torch.Tensor | None] = {}  # of each weight whose `.grad` the trace meets
        self._read: set[torch.Tensor] = set()
        self._accumulated: set[torch.Tensor] = set()
        self._reaches_other_tensors = False
        self.overrides: Overrides = {
            _GRAD.__get__: self._get,
            _GRAD.__set__: self._set,
            torch.Tensor.backward: self._backward,
            torch.autograd.backward: self._backward,
        }

    @property
    def kept(self) -> list[torch.Tensor]:
        """The weights whose gradients matter. Those that a saliency map leaves behind do not."""
        return [weight for weight in self._accumulated if weight in self._read or not self._reaches_other_tensors]

    def plan_zeros(self) -> bool:
        """Whether there are new ones. A step that drops them before it reads them does not get them as state."""
        missing = [weight for weight in self.kept if self._initial[weight] is None]
        with untraced():
            self._tracer.plan.gradients |= {weight: torch.zeros_like(weight) for weight in missing}
        return bool(missing)

    def check_computed(self, weight: torch.Tensor) -> None:
        """An optimizer skips a weight without a gradient, but would not skip one with zeros."""
        if weight in self._tracer.plan.gradients and weight not in self._accumulated and _of(weight) is not None:
            raise CaptureError(
                "the optimizer steps before backward(), so the first call would differ from the others"
                f"\n    at {current_source()}\nCall backward() first, or take one step in PyTorch before the export."
            )

    def finish(self) -> None:
        for weight, initial in self._initial.items():
            if initial is not None and initial in self._tracer.weights and _of(weight) is None:
                if weight not in self._accumulated:
                    raise CaptureError(
                        "the step uses up a `.grad` that it does not compute, so the first call would differ from "
                        "the others\nCall zero_grad() before the export."
                    )
                self._put(weight, torch.zeros_like(initial))

    def _meet(self, tensor: torch.Tensor) -> None:
        if not isinstance(tensor, Traced) and tensor not in self._initial:
            self._initial[tensor] = _of(tensor)
            self._tracer.cleanup.callback(self._put, tensor, self._initial[tensor])

    @staticmethod
    def _put(tensor: torch.Tensor, gradient: torch.Tensor | None) -> None:
        with untraced():
            tensor.grad = gradient

    def _get(self, function: Callable[..., torch.Tensor | None], tensor: torch.Tensor) -> torch.Tensor | None:
        self._meet(tensor)
        self._read.add(tensor)
        return function(tensor)

    def _set(self, function: Function, tensor: torch.Tensor, gradient: torch.Tensor | None) -> None:
        self._meet(tensor)
        if self._tracer.is_at_top or getattr(tensor, "block", None) is self._tracer.block:
            function(tensor, gradient)
        elif gradient is None and tensor in self._accumulated and (old := _of(tensor)) is not None:
            old.zero_()
        elif gradient is not _of(tensor):
            self._tracer.give_up_block("it assigns to a `.grad`")

    def _backward(self, function: Function, roots: object, *args: object, **kwargs: object) -> None:
        if not self._tracer.is_at_top:
            self._tracer.give_up_block("it calls backward()")
        with untraced():
            found = list(_leaves_under(roots))
        for leaf in found:
            self._meet(leaf)
        function(roots, *args, **kwargs)
        self._accumulated.update(leaf for leaf in found if leaf in self._initial and _of(leaf) is not None)
        self._reaches_other_tensors |= any(isinstance(leaf, Traced) for leaf in found)


def _of(tensor: torch.Tensor) -> torch.Tensor | None:
    with untraced():
        return tensor.grad


def _leaves_under(roots: object) -> Iterator[torch.Tensor]:
    pending, seen = (
        [root.grad_fn for root in leaves([roots]) if isinstance(root, torch.Tensor)],
        set[torch.autograd.graph.Node](),
    )
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable
