"""Comparing two files on the same inputs: their outputs, and the result of each module where both name theirs."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch

from exporter.errors import InvalidInputError, ProviderError
from exporter.files.reading import read_model
from exporter.graph.cleanup import nodes_within
from exporter.graph.origin import Origin
from exporter.runtime.runner import Runner
from exporter.runtime.session import Session
from exporter.runtime.signature import describe, listed
from exporter.text import aligned, counted, printable
from exporter.validation.loss import losses_of
from exporter.validation.made_inputs import InputMaker, check_size_names
from exporter.validation.tolerance.comparison import Tolerance

FORMAT_VERSION = 1
_RTOL = {ir.DataType.FLOAT16: 1e-2, ir.DataType.BFLOAT16: 5e-2}  # for a file with any such tensor
_FULL_RTOL = 1e-4
_SHOWN_MODULES = 15
_FLOATS = (ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)

File = str | os.PathLike[str]
Tensors = dict[str, torch.Tensor]


@dataclasses.dataclass(frozen=True)
class OutputDifference:
    name: str
    passed: bool
    largest_error: float | None  # None if the shapes differ, or what is not finite does
    error: float | None  # the norm of the difference, over that of the first file's output
    loss: str  # in the output's own terms


@dataclasses.dataclass(frozen=True)
class ModuleDifference:
    module: str
    source: str
    error: float | None  # of its last result, as for an output
    added: float | None  # beyond the largest error of the modules that it reads


@dataclasses.dataclass(frozen=True)
class FileComparison:
    reference: str
    file: str
    provider: str
    inputs: Mapping[str, str]
    outputs: Sequence[OutputDifference]
    modules: Sequence[ModuleDifference]  # in the order in which they run
    notes: Sequence[str]

    @property
    def passed(self) -> bool:
        return all(output.passed for output in self.outputs)

    def to_dict(self) -> dict[str, Any]:
        status = "passed" if self.passed else "failed"
        return {"format_version": FORMAT_VERSION, "status": status, **dataclasses.asdict(self)}

    def __str__(self) -> str:
        verdict = "matches" if self.passed else "differs from"
        inputs = ", ".join(f"{name} {text}" for name, text in list(self.inputs.items())[:4]) or "no inputs"
        more = f" and {len(self.inputs) - 4} more" if len(self.inputs) > 4 else ""
        rows = [["Output", "", "largest error", "relative error", ""]]
        for output in self.outputs:
            errors = map(_figure, (output.largest_error, output.error))
            rows.append([output.name, "matches" if output.passed else "differs", *errors, output.loss])
        parts = [
            [f"{self.file} {verdict} {self.reference} on {self.provider.upper()}, at {inputs}{more}"],
            aligned(rows),
        ]
        parts += [[] if self.passed else self._module_lines(), list(self.notes)]
        return printable("\n\n".join("\n".join(part) for part in parts if part))

    def _module_lines(self) -> list[str]:
        if not self.modules:
            return []
        worst = sorted(self.modules, key=lambda entry: -math.inf if entry.added is None else -entry.added)
        shown = set(worst[:_SHOWN_MODULES])
        rows = [["Module", "relative error", "added here", "at"]]
        for entry in filter(shown.__contains__, self.modules):
            rows.append([entry.module, _figure(entry.error), _figure(entry.added), entry.source])
        title = f"Of {counted(len(self.modules), 'module')} compared, {worst[0].module} adds the most error."
        return [
            title + (" These add the most, in the order that they run:" if len(worst) > len(shown) else ""),
            *aligned(rows),
        ]


def compare_files(
    first: File, second: File, given: Tensors, sizes: Mapping[str, int], provider: str, tolerance: Tolerance
) -> FileComparison:
    """The first file is the reference. Inputs that are not given are made."""
    models = [read_model(first), read_model(second)]
    makers = list(map(InputMaker, models))
    check_size_names(sizes, makers)
    runner = Runner(first, provider)
    feeds, expected = _first_accepted(runner, makers[0].attempts(makers[0].checked(given), sizes))
    shared = makers[1].shared(feeds)
    other_feeds, actual = _first_accepted(Runner(second, provider), makers[1].attempts(shared, sizes))
    if not shared and (feeds or other_feeds):
        raise InvalidInputError(f"the files share no input: one takes {listed(feeds)}, the other {listed(other_feeds)}")
    if expected.keys().isdisjoint(actual):
        if len(expected) != len(actual):
            raise InvalidInputError(
                f"the files share no output: one gives {listed(expected)}, the other {listed(actual)}"
            )
        actual = dict(zip(expected, actual.values(), strict=True))
    rtol = max(map(_usual_rtol, models)) if tolerance.rtol is None and tolerance.atol is None else tolerance.rtol or 0
    outputs = [
        _compared(name, expected[name], actual[name], rtol, tolerance.atol) for name in expected if name in actual
    ]
    notes = []
    for output in outputs:
        pair = [_without_padding(tensors[output.name], feeds) for tensors in (expected, actual)]
        if not output.passed and pair[0].shape == pair[1].shape and pair[0].numel() < expected[output.name].numel():
            notes.append(
                f"Without the padding, {output.name} has a relative error of {_figure(_relative_error(*pair))}."
            )
    if lone := sorted(expected.keys() ^ actual.keys()):
        notes.append(f"Only one file has the output {listed(lone)}.")
    if made := sorted(other_feeds.keys() - shared.keys()):
        notes.append(f"Only the second file takes {listed(made)}, for which values were made.")
    if feeds.keys() - given.keys():
        notes.append("Some inputs were made. Real ones, from --inputs, --text or --image, show what a user would see.")
    modules = _module_differences(models, [feeds, other_feeds], runner.runs_on)
    inputs = {name: describe(tensor.dtype, tensor.shape) for name, tensor in feeds.items()}
    return FileComparison(os.fspath(first), os.fspath(second), runner.provider, inputs, outputs, modules, notes)


def _first_accepted(runner: Runner, attempts: Iterable[Tensors]) -> tuple[Tensors, Tensors]:
    refusals = []
    for feeds in attempts:
        try:
            return feeds, runner.run(feeds)
        except (InvalidInputError, ProviderError) as refusal:
            refusals.append(refusal)
    raise refusals[0]


def _usual_rtol(model: ir.Model) -> float:
    values = (*model.graph.inputs, *(value for node in model.graph.all_nodes() for value in node.outputs))
    dtypes = {value.dtype for value in (*values, *model.graph.initializers.values())}
    return max((rtol for dtype, rtol in _RTOL.items() if dtype in dtypes), default=_FULL_RTOL)


def _compared(
    name: str, expected: torch.Tensor, actual: torch.Tensor, rtol: float, atol: float | None
) -> OutputDifference:
    """By default an element may be off by `rtol` of its own size plus that of a typical element."""
    if expected.shape != actual.shape:
        return OutputDifference(name, False, None, None, f"shape {list(actual.shape)}, not {list(expected.shape)}")
    wanted, got = expected.cpu().double(), actual.cpu().double()
    finite = wanted[wanted.isfinite()]
    if expected.is_floating_point() or actual.is_floating_point():
        typical = finite.abs()[finite != 0].nanmedian().nan_to_num().item()
        passed = torch.allclose(got, wanted, rtol, rtol * typical if atol is None else atol, equal_nan=True)
    else:
        passed = torch.equal(expected.cpu().long(), actual.cpu().long())
    if (error := _relative_error(expected, actual)) is None:
        return OutputDifference(name, False, None, None, "NaN or infinity in other places")
    largest = (got[wanted.isfinite()] - finite).abs().max().item() if len(finite) else 0.0
    is_described = not passed and expected.is_floating_point() == actual.is_floating_point()
    loss = str(losses_of([(name, expected, actual)], ())[0]).removeprefix(f"{name}: ") if is_described else ""
    return OutputDifference(name, passed, largest, error, loss)


def _relative_error(expected: torch.Tensor, actual: torch.Tensor) -> float | None:
    wanted, got = expected.cpu().double().flatten(), actual.cpu().double().flatten()
    finite = wanted.isfinite() & got.isfinite()
    if not torch.allclose(wanted[~finite], got[~finite], equal_nan=True):
        return None
    wanted, got = wanted[finite], got[finite]
    return (wanted - got).norm().item() / (wanted.norm().item() or got.norm().item() or 1)


def _module_differences(models: Sequence[ir.Model], feeds: Sequence[Tensors], provider: str) -> list[ModuleDifference]:
    """Edits the models, so that they return the results of the calls that both hold."""
    first, second = map(_results_of_calls, models)
    ends = {origin.module: origin for origin in first if origin in second}  # the last of each module
    if not ends:
        return []
    computed = []
    for model, results, own_feeds in zip(models, (first, second), feeds, strict=True):
        model.graph.outputs.extend(results[end] for end in ends.values() if not results[end].is_graph_output())
        outputs = Session(model, provider).run(own_feeds)
        computed.append({end: _without_padding(outputs[results[end].name or ""], own_feeds) for end in ends.values()})
    expected, actual = computed
    # Tokens that a file has packed have another shape, and the same order.
    alike = (end for end in expected if expected[end].numel() == actual[end].numel())
    comparable = {first[end]: end for end in alike if expected[end].shape[-1:] == actual[end].shape[-1:]}
    differences, inherited = [], dict[ir.Value | None, float]()
    for node in models[0].graph:
        reads = (value for inner in nodes_within(node) for value in inner.inputs)
        before = (
            0 if node.op_type in ("Shape", "Size") else max((inherited.get(value, 0) for value in reads), default=0)
        )
        for value in node.outputs:
            inherited[value] = before
            if end := comparable.get(value):
                error = _relative_error(expected[end], actual[end])
                inherited[value] = math.inf if error is None else error
                added = 0 if before == math.inf else None if error is None else max(error - before, 0)
                differences.append(ModuleDifference(end.module, Origin.of(node).source, error, added))
    return differences


def _without_padding(tensor: torch.Tensor, feeds: Tensors) -> torch.Tensor:
    """No one reads a padded token's vector, and its error would hide that of the others."""
    mask = feeds.get("attention_mask")
    is_over_tokens = mask is not None and tensor.ndim == 3 and tensor.shape[:2] == mask.shape
    return tensor.cpu()[mask.cpu() != 0] if mask is not None and is_over_tokens else tensor


def _results_of_calls(model: ir.Model) -> dict[Origin, ir.Value]:
    """For each call in a module, outside any branch or loop, the floating-point value that holds its result.

    That value has the call's name. Where a pass has copied the nodes it is the last of theirs, unless a later node
    reads the module's weights and so finishes its work, as a fused LayerNormalization adds a bias.
    """
    results: dict[Origin, ir.Value] = {}
    for node in model.graph:
        origin = dataclasses.replace(Origin.of(node), source="")
        named = [value for value in node.outputs if value.name == origin.step]
        is_settled = origin in results and results[origin].name == origin.step
        if origin.module and node.outputs and not is_settled:
            results.pop(origin, None)
            results[origin] = [*named, *node.outputs][0]
    return {
        origin: value
        for origin, value in results.items()
        if value.dtype in _FLOATS and (value.name == origin.step or _is_finished(value, origin.module))
    }


def _is_finished(value: ir.Value, module: str) -> bool:
    others = (operand for reader in value.consumers() for operand in reader.inputs if operand is not None)
    return not any(operand.is_initializer() and (operand.name or "").startswith(module + ".") for operand in others)


def _figure(error: float | None) -> str:
    return "-" if error is None else f"{error:.2g}"
