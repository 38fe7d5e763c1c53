"""The verdict on one operator: export its samples to files, run those, and compare with eager."""

import contextlib
import dataclasses
import io
import re
import tempfile
from pathlib import Path

import onnx
import torch
from torch.utils import _pytree as pytree

import exporter
import onnx_ops
from exporter.graph.guards import failed_guard
from exporter.interface.metadata import UPDATED
from exporter.runtime.session import Session
from tests.conformance.samples import Gradient, copies, draw, with_other_sizes
from tests.conformance.torch_internals import speed_up_peer

DTYPES = ("float32", "float64", "float16", "bfloat16", "int64", "bool", "complex64")
GRADIENT, PEER, TABLE = "float32/gradient", "float32/torch.onnx", "float32/table"
OWN_COLUMNS = (*(dtype + mode for mode in ("", "/dynamic") for dtype in DTYPES), GRADIENT)
COLUMNS = (*OWN_COLUMNS, TABLE, PEER)
VERDICTS = ("ok", "refused", "unrunnable", "WRONG")  # from best to worst
SEED, SAMPLES = 0, 3

# Both relative and absolute. Integers and booleans must be equal.
TOLERANCES = {torch.float64: 1e-6, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
# In float32, eager's own rounding in these exceeds 1e-4.
ROUNDS_MORE, LOOSER_TOLERANCE = re.compile(r"fft|linalg|cholesky|^lu|solve|pinverse|matrix_exp"), 1e-3


@dataclasses.dataclass(frozen=True)
class Outcome:
    verdict: str
    detail: str = ""


def dtype_of(column):
    return getattr(torch, column.partition("/")[0])


def judge(name, column, provider="cpu", seed=SEED, samples=SAMPLES):
    """The worst outcome among an operator's samples, or None if none can be captured in this dtype."""
    mode = column.partition("/")[2]
    tolerances = TOLERANCES | ({torch.float32: LOOSER_TOLERANCE} if ROUNDS_MORE.search(name) else {})
    outcomes = []
    for number, module, inputs in draw(name, dtype_of(column), samples, seed):
        module = Gradient(module) if mode == "gradient" else module
        with tempfile.TemporaryDirectory() as folder:
            outcome = judge_sample(module, inputs, mode, provider, tolerances, Path(folder, "model.onnx"))
        if outcome is not None:
            outcomes.append(Outcome(outcome.verdict, outcome.detail and f"sample {number}: {outcome.detail}"))
    return max(outcomes, key=lambda outcome: VERDICTS.index(outcome.verdict), default=None)


def judge_sample(module, inputs, mode, provider, tolerances, path):
    try:
        results = module(*copies(inputs))
    except Exception:
        return None
    if mode == "gradient" and not results:
        return None
    try:
        _export(module, copies(inputs), path, mode)
    except Exception as error:
        return Outcome("refused", _cause(error)) if mode == "gradient" or _can_capture(module, inputs, mode) else None
    try:
        onnx.checker.check_model(path)
        graph, session = onnx.load(path).graph, Session(path, provider, graph_optimizations=True)
        _check(session, graph, module, inputs, tolerances, mutations=mode in ("", "dynamic"))
        shapes = [value.type.tensor_type.shape for value in graph.input[: len(inputs)]]
        for resized in with_other_sizes(shapes, module, inputs) if mode == "dynamic" else ():
            try:
                _check(session, graph, module, resized, tolerances, mutations=True)
                break
            except exporter.ProviderError as error:
                if not failed_guard(str(error)):  # a file may turn sizes away, as Dim.AUTO may fix them
                    raise
    except AssertionError as error:
        return Outcome("WRONG", _cause(error))
    except Exception as error:
        return Outcome("unrunnable", _cause(error))
    return Outcome("ok")


def _all_automatic(inputs, mode):
    return (
        (tuple([torch.export.Dim.AUTO] * tensor.ndim for tensor in inputs),) if mode == "dynamic" and inputs else None
    )


def _can_capture(module, inputs, mode):
    """A sample counts against an exporter only if `torch.export` takes it."""
    with contextlib.suppress(Exception):
        return torch.export.export(module, copies(inputs), dynamic_shapes=_all_automatic(inputs, mode)) is not None
    return False


def _export(model, inputs, path, mode):
    if mode in ("", "dynamic", "gradient"):  # not validated, or a wrong result would count as a refusal
        exporter.export(model, inputs, path, dynamic_shapes=_all_automatic(inputs, mode), verify=False)
        return
    model = torch.export.export(model, inputs)
    speed_up_peer()
    table = onnx_ops.translation_table() if mode == "table" else None
    with contextlib.redirect_stdout(io.StringIO()):
        torch.onnx.export(model, inputs, path, custom_translation_table=table, verbose=False)


def _check(session, graph, module, inputs, tolerances, *, mutations):
    defaults = {initializer.name for initializer in graph.initializer}
    names = [value.name for value in graph.input if value.name not in defaults]
    results = session.run({name: _as_real(tensor) for name, tensor in zip(names, copies(inputs), strict=True)})
    after = copies(inputs)
    expected = [leaf for leaf in pytree.tree_leaves(module(*after)) if leaf is not None]
    assert len(graph.output) >= len(expected), f"{len(graph.output)} outputs for {len(expected)}"
    for output, leaf in zip(graph.output, expected, strict=False):
        _compare(results[output.name].cpu(), leaf, tolerances)
    for name, old, new in zip(names, inputs, after, strict=True) if mutations else ():
        _compare(results.get(name + UPDATED, _as_real(old)).cpu(), new, tolerances)


def _as_real(tensor):
    tensor = tensor.detach().resolve_conj().resolve_neg()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).contiguous()


def _compare(actual, expected, tolerances):
    expected = _as_real(expected) if torch.is_tensor(expected) else torch.tensor(expected, dtype=actual.dtype)
    assert actual.dtype == expected.dtype, f"{actual.dtype} for {expected.dtype}"
    tolerance = tolerances.get(expected.dtype, 0)
    if expected.is_floating_point():
        actual, expected = actual.double(), expected.double()
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def _cause(error):
    while error.__cause__ is not None and not isinstance(error, exporter.OnnxOpsError):
        error = error.__cause__
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
