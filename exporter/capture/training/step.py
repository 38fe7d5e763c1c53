"""One trace of a model that may train."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from exporter.capture.signals import Plan
from exporter.capture.tracer import Tracer
from exporter.capture.training.gradients import Gradients
from exporter.capture.training.layers import differentiable
from exporter.capture.training.optimizers import Optimizers
from exporter.isolation.python_state import PythonState


@contextlib.contextmanager
def state_lent(plan: Plan) -> Iterator[None]:
    """Puts in place, for one trace, what earlier ones saw the first step make."""
    with contextlib.ExitStack() as undo:
        undo.callback(PythonState(*{optimizer for optimizer, _, _ in plan.optimizer_state}, *plan.gradients).restore)
        for (optimizer, _, key), (weight, value) in plan.optimizer_state.items():
            optimizer.state[weight][key] = value
        for weight, zeros in plan.gradients.items():
            weight.grad = zeros
        yield


@contextlib.contextmanager
def training_watched(tracer: Tracer) -> Iterator[None]:
    """Around the model's call. It traces again if there is more to lend."""
    plan, gradients = tracer.plan, Gradients(tracer)
    optimizers = Optimizers(tracer, gradients)
    layers = differentiable(tracer.overrides, twice=plan.differentiates_twice) if plan.differentiates else {}
    tracer.overrides = {**tracer.overrides, **gradients.overrides, **layers}
    with optimizers.watched():
        yield
    if tracer.is_lost or not plan.differentiates:
        return
    plan.trains = optimizers.has_stepped or bool(gradients.kept)
    if gradients.plan_zeros():
        tracer.retrace()
    gradients.finish()
