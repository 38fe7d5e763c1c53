"""Optimizers. The state that one makes in its first step is found in one trace, and is there before the next."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, TypeGuard

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from exporter.capture.sources import current_source
from exporter.capture.traced import Traced
from exporter.capture.tracer import Tracer, active
from exporter.capture.training.gradients import Gradients
from exporter.errors import CaptureError
from exporter.torch_internals import storage_id, untraced

_FORMS = ("foreach", "fused", "capturable")  # they choose among kernels for one formula
_STARTED = "has_stepped"  # state of our own, on the first parameter of a group with dampening
_STEP_FIRST = "Take one step in PyTorch before the export."


class Optimizers:
    def __init__(self, tracer: Tracer, gradients: Gradients) -> None:
        self._tracer, self._gradients = tracer, gradients
        self._entries: set[tuple[int, str]] = set()  # of the state, before the running step
        self._in_step = contextlib.ExitStack()
        self.has_stepped = False

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        with (
            register_optimizer_step_pre_hook(self._before_step),
            register_optimizer_step_post_hook(self._after_step),
            self._in_step,
        ):
            yield

    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        tracer = self._tracer
        if active.get() is not tracer:
            return
        if not tracer.plan.differentiates:  # backward() may be under `if loss.requires_grad`
            tracer.plan.differentiates = True
            tracer.retrace()
        for group in optimizer.param_groups:
            forms = {form: group[form] for form in _FORMS if form in group}
            self._in_step.callback(group.update, forms)
            group.update(dict.fromkeys(forms, False))
        if _is_local(optimizer):
            return
        if not any(member is optimizer for member in tracer.attributes.values()):
            raise _refusal("the optimizer's state has no name", "Make the optimizer an attribute of the module.")
        self.has_stepped = True
        self._entries = {(id(weight), key) for weight, key, _ in _state_of(optimizer)}
        rates = [group.get("lr") for group in optimizer.param_groups]
        with untraced():
            tensors = filter(_is_real, [*rates, *(value for *_, value in _state_of(optimizer))])
            tracer.plan.mutable.update(map(storage_id, tensors))
        for rate in filter(_is_real, rates):
            rate.detach().copy_(rate.detach())  # makes it state, so that it can be set between calls
        for group in optimizer.param_groups:
            self._dampen_after_first_step(optimizer, group)

    def _dampen_after_first_step(self, optimizer: Optimizer, group: dict[str, Any]) -> None:
        """SGD starts its momentum from the first gradient, as it would from zeros without dampening."""
        states = [optimizer.state.get(weight, {}) for weight in group["params"]]
        if (started := next((state[_STARTED] for state in states if _STARTED in state), None)) is not None:
            self._in_step.callback(group.update, dampening=group["dampening"])
            group["dampening"] = group["dampening"] * started.item()
            started.fill_(1)

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        tracer = self._tracer
        if active.get() is not tracer:
            return
        self._in_step.close()
        if _is_local(optimizer):
            return
        for group in optimizer.param_groups:
            for weight in group["params"]:
                self._gradients.check_computed(weight)
        new = [entry for entry in _state_of(optimizer) if (id(entry[0]), entry[1]) not in self._entries]
        if new := [entry for entry in new if isinstance(entry[2], (torch.Tensor, int, float))]:
            if any((optimizer, id(weight), key) in tracer.plan.optimizer_state for weight, key, _ in new):
                raise _refusal("the optimizer's state is made anew in every call", "Let it keep its state.")
            for weight, key, value in new:
                initial = self._initial(optimizer, weight, key, value) if isinstance(value, Traced) else value
                tracer.plan.optimizer_state[optimizer, id(weight), key] = weight, initial
            self._gradients.plan_zeros()
            tracer.retrace()

    def _initial(self, optimizer: Optimizer, weight: torch.Tensor, key: str, value: Traced) -> torch.Tensor:
        if (initial := self._tracer.known.when_made(value.variable)) is not None:
            return initial
        group = next(group for group in optimizer.param_groups if any(other is weight for other in group["params"]))
        if isinstance(optimizer, torch.optim.SGD) and key == "momentum_buffer":
            with untraced():
                if not group["dampening"]:
                    return torch.zeros_like(weight)
                if not any((id(other), key) in self._entries for other in group["params"]):
                    first, not_yet = group["params"][0], torch.zeros((), device="cpu")
                    self._tracer.plan.optimizer_state[optimizer, id(first), _STARTED] = first, not_yet
                    return torch.zeros_like(weight)
        raise _refusal(f"{type(optimizer).__name__} starts its {key!r} from the first gradient", _STEP_FIRST)


def _is_local(optimizer: Optimizer) -> bool:
    """Whether it fits tensors that this call made, so that its state starts anew each time."""
    return all(isinstance(weight, Traced) for group in optimizer.param_groups for weight in group["params"])


def _state_of(optimizer: Optimizer) -> list[tuple[torch.Tensor, str, object]]:
    states = ((weight, state) for weight, state in optimizer.state.items() if isinstance(state, dict))
    return [(weight, key, value) for weight, state in states for key, value in state.items() if value is not None]


def _is_real(value: object) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and not isinstance(value, Traced)


def _refusal(cause: str, remedy: str) -> CaptureError:
    return CaptureError(f"cannot capture the training step: {cause}\n    at {current_source()}\n{remedy}")
