"""Decide which stage brought a mismatch in, and put together what the report says about it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence

import onnx_ir as ir
import torch

from exporter.capture.capturing import Captured, capture
from exporter.errors import ProviderError
from exporter.graph.origin import Origin
from exporter.isolation.randomness import private_randomness
from exporter.isolation.turns import ONE_AT_A_TIME
from exporter.passes.pipeline import Pass, prefix_of
from exporter.passes.target import Target
from exporter.validation.blame.locating import Divergence
from exporter.validation.blame.probing import Probe
from exporter.validation.blame.reproduction import write_reproduction
from exporter.validation.blame.searching import Search
from exporter.validation.report import Blame
from exporter.validation.tolerance.comparison import Comparison, Tolerance
from exporter.validation.trials import Trials


@dataclasses.dataclass(frozen=True)
class ExportContext:
    """What an export knows about its file, and a later validation does not."""

    captured: Captured
    target: Target
    passes: Sequence[Pass]
    replay: Callable[[Sequence[Pass]], ir.Model]  # the graph lowered anew, after these passes


def find_blame(trials: Trials, model: ir.Model, context: ExportContext | None) -> Blame:
    """For trials that have just failed. What cannot be found out is left out: the mismatch stands either way."""
    culprit = Blame("file")
    if not trials.latest.is_repeatable():  # no op is to blame for what the model does in Python
        return Blame("capture") if context else culprit
    with contextlib.suppress(Exception), ONE_AT_A_TIME, private_randomness():
        culprit, model = _first_wrong_stage(trials, model, context)
        return _located(trials, model, culprit, context.captured if context else _captured_again(trials))
    return culprit


def _first_wrong_stage(trials: Trials, model: ir.Model, context: ExportContext | None) -> tuple[Blame, ir.Model]:
    """And the graph as that stage left it."""

    def is_right(model: ir.Model) -> bool:
        runner = trials.start(model, graph_optimizations=False)
        return not any(check.problem for check in trials.latest.check(runner))

    if is_right(model):
        return Blame("runtime optimizations"), model
    if context is None:
        return Blame("file"), model
    passes = context.passes
    if not is_right(earliest := context.replay(prefix_of(passes, 0))):
        return _among_required(context, is_right) or Blame("lowering"), earliest
    for count, entry in enumerate(passes, 1):
        if entry.avoided_by and not is_right(replayed := context.replay(prefix_of(passes, count))):
            return Blame("optimizer", pass_name=entry.name, avoided_by=entry.avoided_by), replayed
    return Blame("optimizer"), model


def _among_required(context: ExportContext, is_right: Callable[[ir.Model], bool]) -> Blame | None:
    """The pass that follows the last right graph, of those that load before they are legalized."""
    required = prefix_of(context.passes, 0)
    for count in reversed(range(1, len(required))):
        with contextlib.suppress(ProviderError):
            if is_right(context.replay(required[:count])):
                return Blame("optimizer", pass_name=required[count].name)
    return None


def _captured_again(trials: Trials) -> Captured:
    """With the dynamic axes of our own file, so that the steps get the names that its values have."""
    interface, slots = trials.runner.interface, trials.runner.signature.slots
    if interface.arguments is None:
        return capture(trials.eager.model, *trials.latest.inputs.arguments())
    names = [name for name in trials.example.places if name in trials.example.tensors]
    axes = {name: {at: dim for at, dim in enumerate(slots[name].shape or ()) if isinstance(dim, str)} for name in names}
    return capture(trials.eager.model, *trials.example.arguments(), input_names=names, dynamic_axes=axes)


def _located(trials: Trials, model: ir.Model, culprit: Blame, captured: Captured) -> Blame:
    stage = culprit.stage
    is_fusion = stage == "runtime optimizations"
    inputs, runner = trials.latest.inputs, trials.runner
    probe = Probe(model.clone(), runner.signature.checked(inputs.feeds()), runner.runs_on, is_fusion)
    search = Search(captured, inputs, trials.latest.tolerance, is_optimized=stage != "lowering")
    probe, divergence = (probe, search.among_fusions(probe)) if is_fusion else search.first_divergence(probe)
    if divergence is None:
        # The graph does what the captured program does, so it is the program that differs from the model.
        is_capture = stage == "lowering" and trials.done[-1].breaks
        blame = Blame("capture") if is_capture else culprit
    else:
        origin = divergence.origin
        blame = dataclasses.replace(
            culprit, op=origin.op, module=origin.module, source=origin.source, problem=divergence.problem
        )
    with contextlib.suppress(Exception):
        shown = divergence if divergence and divergence.value else _at_an_output(trials)
        return dataclasses.replace(blame, script=_reproduction(probe, shown, str(blame)))
    return blame


def _at_an_output(trials: Trials) -> Divergence:
    check = next(check for check in trials.done[-1].failures if check.call == 1)
    return Divergence(Origin(), check.problem, check.name, trials.latest.outcome.values[1, check.name], check.tolerance)


def _reproduction(probe: Probe, divergence: Divergence, description: str) -> str:
    """A script for the shortest stretch of the graph, ending at the divergence, that still shows it."""
    assert divergence.expected is not None
    earlier, dropped = list(divergence.earlier.items()), 0
    while earlier and not _shows(probe, divergence, dict(earlier)):
        dropped = 2 * dropped or 1
        del earlier[-dropped:]
    piece, feeds = probe.cut([divergence.value], dict(earlier))
    return write_reproduction(
        piece,
        feeds,
        divergence.expected,
        allowed=divergence.allowed,
        description=description,
        provider=probe.provider.partition(":")[0],
        graph_optimizations=probe.graph_optimizations,
    )


def _shows(probe: Probe, divergence: Divergence, given: dict[str, torch.Tensor]) -> bool:
    assert divergence.expected is not None
    try:
        actual = probe.compute([divergence.value], given)[divergence.value].to(divergence.expected.dtype)
    except ProviderError:
        return True
    return Comparison(actual, divergence.expected, Tolerance(atol=divergence.allowed)).wrong_elements > 0
