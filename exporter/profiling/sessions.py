"""Running a file to measure it: one session for its latency, and one under the profiler for its parts."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import onnx
import onnxruntime as ort
import torch

from exporter.errors import InvalidInputError, OnnxOpsError, ProviderError
from exporter.files.reading import read_model
from exporter.graph.guards import failed_guard, guards_of
from exporter.profiling.events import read_runs, working_bytes
from exporter.profiling.kernels import kernels_of, weights_of
from exporter.profiling.marking import MarkedModel
from exporter.profiling.results import FileProfile, Latency
from exporter.profiling.timing import MOST_RUNS, turn
from exporter.runtime.providers import SILENT
from exporter.runtime.session import cause_of, start_session
from exporter.runtime.signature import describe

_MOST_PROFILED_RUNS = 5  # in a turn


class TimedSession:
    """A file's session, with the first of some inputs that it accepts."""

    def __init__(self, session: ort.InferenceSession, attempts: Iterable[dict[str, torch.Tensor]]) -> None:
        self.session, self._options = session, ort.RunOptions()
        self._options.log_severity_level = SILENT
        self.runs, refusals = 0, []
        for self.feeds in attempts:
            self._values = {name: ort.OrtValue.from_dlpack(_dense(tensor)) for name, tensor in self.feeds.items()}
            try:
                self.run()
                return
            except OnnxOpsError as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def run(self) -> None:
        self.runs += 1
        try:
            self.session.run_with_ort_values(None, self._values, self._options)
        except Exception as error:  # ONNX Runtime's exceptions share no base
            tried = ", ".join(f"{name} {text}" for name, text in described(self.feeds).items())
            if condition := failed_guard(str(error)):
                raise InvalidInputError(f"the model requires {condition}, which is not met by {tried}") from error
            raise ProviderError(f"ONNX Runtime cannot run the model on {tried}: {cause_of(str(error))}") from error


class MeasuredFile:
    def __init__(
        self, path: str | os.PathLike[str], provider: str, attempts: Iterable[dict[str, torch.Tensor]], folder: Path
    ) -> None:
        """`folder` takes the optimized graph with its weights, and the profiler's events."""
        self._path, self._provider, self._optimized = path, provider, folder / "optimized.onnx"
        self._plain = TimedSession(start_session(path, provider, _options()), attempts)
        self.feeds = self._plain.feeds
        model = read_model(path)
        self._guards, self._marked = guards_of(model), MarkedModel(model)
        options = _options()
        options.enable_profiling, options.profile_file_prefix = True, str(folder / "events")
        options.optimized_model_filepath = str(self._optimized)
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "optimized.data")
        renamed = {self._marked.input_names[name]: tensor for name, tensor in self.feeds.items()}
        self._profiled = TimedSession(start_session(self._marked.model, provider, options), [renamed])
        self._timings: list[float] = []
        self._counted = [False]  # for each profiled run

    def take_turn(self, seconds: float, *, warms_up: bool) -> None:
        timings = turn(self._plain.run, seconds, MOST_RUNS)
        self._timings += [] if warms_up else timings
        counted = len(turn(self._profiled.run, seconds, _MOST_PROFILED_RUNS))
        self._counted += [False] * (self._profiled.runs - len(self._counted) - counted) + [not warms_up] * counted

    def result(self, overhead: float) -> FileProfile:
        runs = read_runs(Path(self._profiled.session.end_profiling()))
        working = working_bytes(next(runs, []))
        counted = itertools.compress(runs, self._counted[1:])
        if (first := next(counted, None)) is None:
            raise InvalidInputError(
                f"{self._path} runs more nodes than ONNX Runtime's profiler records; use smaller inputs"
            )
        optimized = onnx.load(self._optimized, load_external_data=False)
        return FileProfile(
            file=os.fspath(self._path),
            provider=self._provider,
            inputs=described(self.feeds),
            latency=Latency.of(self._timings),
            weight_bytes=sum(weight.bytes for weight in weights_of(optimized).values()),
            working_bytes=working,
            kernels=kernels_of(
                optimized, self._marked.attributions(optimized), itertools.chain([first], counted), overhead
            ),
            guards=self._guards,
        )


def described(feeds: Mapping[str, torch.Tensor]) -> dict[str, str]:
    return {name: describe(tensor.dtype, tensor.shape) for name, tensor in feeds.items()}


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().cpu().resolve_neg().clone(memory_format=torch.contiguous_format)


def _options() -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or its threads slow the next one's turn
    return options
