"""One trace of a model that may train."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import torch

from exporter.capture.signals import Plan
from exporter.capture.tracer import Tracer
from exporter.capture.training.counters import Counters
from exporter.capture.training.gradients import Gradients
from exporter.capture.training.layers import differentiable
from exporter.capture.training.optimizers import Optimizers
from exporter.isolation.snapshot import Snapshot
from exporter.torch_internals import untraced


@contextlib.contextmanager
def state_lent(plan: Plan) -> Iterator[None]:
    """Puts in place, for one trace, what earlier ones saw the first step make."""
    with Snapshot(*{optimizer for optimizer, _, _ in plan.optimizer_state}, *plan.gradients):
        for (optimizer, _, key), (weight, value) in plan.optimizer_state.items():
            optimizer.state[weight][key] = value
        for weight, zeros in plan.gradients.items():
            weight.grad = zeros
        yield


@contextlib.contextmanager
def training_watched(tracer: Tracer, function: Callable[..., Iterator[None]], root: torch.nn.Module) -> Iterator[None]:
    """Around the model's call. It traces again if there is more to lend, and refuses a counter."""
    plan, gradients = tracer.plan, Gradients(tracer)
    optimizers = Optimizers(tracer, gradients)
    layers = differentiable(tracer.overrides, twice=plan.differentiates_twice) if plan.differentiates else {}
    tracer.overrides = {**tracer.overrides, **gradients.overrides, **layers}
    if not plan.differentiates:
        with optimizers.watched():
            yield
        return
    with untraced():
        counters = Counters(function, root)
    with optimizers.watched(), counters.finding_line() if plan.has_counter else contextlib.nullcontext():
        yield
    if tracer.is_lost:
        return
    plan.trains = optimizers.has_stepped or bool(gradients.kept)
    if plan.trains and counters.changed():
        if plan.has_counter:
            raise counters.refusal()
        plan.has_counter = True
        tracer.retrace()
    if gradients.plan_zeros():
        tracer.retrace()
    gradients.finish()
