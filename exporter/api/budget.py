"""Running the passes so that each lossy one meets its budget."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from exporter.api.budget_search import layers_to_restore
from exporter.api.compiling import progress
from exporter.api.file_validation import calls_in
from exporter.api.options import Options
from exporter.capture.inputs.programs import as_callable
from exporter.errors import InvalidInputError, ValidationError
from exporter.passes.pipeline import Job, LossyPlan, Pass, finished
from exporter.passes.quantize.quantizing import Quantization
from exporter.passes.quantize.text import LanguageModel
from exporter.reports.precision_report import LossReport
from exporter.text import counted
from exporter.validation.inputs.call import Inputs
from exporter.validation.loss_meter import LossMeter, Measurement
from exporter.validation.report import Check, Trial, ValidationReport

_TEXT_FOR_QUANTIZING, _TEXT_FOR_PRECISION = (8, 128), (4, 24)  # rows and their length


@dataclasses.dataclass
class Spending:
    reports: dict[str, LossReport] = dataclasses.field(default_factory=dict)  # by the name of the pass
    overrun: ValidationError | None = None  # raised once the graph is known to be right but for its rounding


def run_within_budget(job: Job, passes: Sequence[Pass], options: Options) -> Spending:
    spending, lossy = Spending(), [entry for entry in passes if entry.is_lossy]
    for entry in passes:
        entry.run(job)
        if entry.is_lossy and (options.verify or options.budget.max_loss is not None):
            _fit(job, entry.name, options, spending, is_last=entry is lossy[-1])
    return spending


def _fit(job: Job, name: str, options: Options, spending: Spending, *, is_last: bool) -> None:
    plan, budget = job.plans[name], options.budget
    progress("measuring the loss")
    meter, measured = _meter(job, plan, options), dict[frozenset[str], Measurement]()

    def spent(restored: frozenset[str]) -> float:
        model = plan.restoring(restored).model() if restored else job.model
        measured[restored] = meter.measure(finished(job, model, after=name))
        return budget.share_spent(plan.name, measured[restored])

    restored = layers_to_restore(plan.layers, spent)
    # Float32 is what the default asks of a model that half precision does not suit. The summary says so.
    may_restore_all = not is_last or (budget.max_loss is None and not isinstance(plan, Quantization))
    if restored not in measured and may_restore_all:
        spent(restored)
    if restored not in measured or budget.share_spent(plan.name, measured[restored]) > 1:
        spending.overrun, restored = _overrun(plan, measured, options) if is_last else None, frozenset()
    if restored:
        job.adopt(name, plan.restoring(restored))
    found = measured[restored]
    if not found.losses and budget.max_loss is not None:
        raise InvalidInputError("max_loss cannot be checked: the file does not run here, or all its outputs are random")
    limits = [budget.limit(plan.name, loss) for loss in found.losses]
    spending.reports[name] = LossReport(found.measured_on, found.losses, max(limits, default=None))


def _meter(job: Job, plan: LossyPlan, options: Options) -> LossMeter:
    model, args, kwargs = job.example.model, job.example.args, job.example.kwargs
    meter = LossMeter(as_callable(model), plan.original, job.settings.target)
    language_model = None if args else LanguageModel.of(model, kwargs, plan.original.graph)
    held_back = plan.held_back if isinstance(plan, Quantization) else ()
    samples = f"{counted(len(held_back), 'calibration sample')} held back from the fit"
    if language_model is not None and held_back:
        meter.add_text(samples, language_model, [sample["input_ids"] for sample in held_back])
    elif language_model is not None:
        size = _TEXT_FOR_QUANTIZING if isinstance(plan, Quantization) else _TEXT_FOR_PRECISION
        meter.add_sampled_text(language_model, *size)
    if meter.is_serving:  # its file takes other inputs than the example
        return meter
    example = Inputs.of(args, kwargs, meter.interface)
    more = [Inputs.of(*call, meter.interface) for call in calls_in(options.more_inputs, args, kwargs)]
    if not options.budget.example_is_made_up:
        meter.add_inputs("the example", [example])
    elif language_model is None and not more and not held_back:
        if options.budget.max_loss is not None:
            raise InvalidInputError("--max-loss needs real inputs to measure on; give --inputs, or --calibration")
        meter.add_inputs("made-up inputs, which can show a ruined file and no more", [example])
    meter.add_inputs("more_inputs", more)
    if language_model is None:
        tensors = example.tensors.items()
        meter.add_inputs(samples, [example.replaced({k: x[k].to(like) for k, like in tensors}) for x in held_back])
    return meter


def _overrun(plan: LossyPlan, measured: dict[frozenset[str], Measurement], options: Options) -> ValidationError:
    found, budget = measured[frozenset()], options.budget
    over = [(loss, limit) for loss in found.losses if loss.spent > (limit := budget.limit(plan.name, loss))]
    lines = [f"the {plan.name} file loses more than its budget, on {found.measured_on}:"]
    lines += [f"  {loss}; a loss of {loss.spent:.3g}, where {limit:.3g} is allowed" for loss, limit in over]
    lines.append("restoring the layers that cost the most does not help, while any is left")
    is_calibrated = isinstance(plan, Quantization) and plan.held_back
    lines.append(f"{'calibrate on inputs like these, ' if is_calibrated else ''}ask for more bits, or raise max_loss")
    checks = tuple(Check(loss.output, tolerance=limit, basis="budget", problem=str(loss)) for loss, limit in over)
    return ValidationError(
        "\n".join(lines), ValidationReport("failed", trials=(Trial({}, checks, name=found.measured_on),))
    )
