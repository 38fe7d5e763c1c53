"""What ONNX Runtime's profiler adds to the time that it reports for a node."""

from __future__ import annotations

import statistics
import tempfile
import timeit
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from exporter.profiling.events import read_runs
from exporter.runtime.providers import ORT_NAMES, SILENT

_NODES, _RUNS = 100, 15


def profiler_overhead() -> float:
    """In seconds: what a chain of trivial nodes is reported to take, beyond what it takes without the profiler."""
    nodes = [onnx.helper.make_node("Neg", [str(number)], [str(number + 1)]) for number in range(_NODES)]
    first, last = (onnx.helper.make_tensor_value_info(str(end), onnx.TensorProto.FLOAT, [1]) for end in (0, _NODES))
    graph = onnx.helper.make_graph(nodes, "chain", [first], [last])
    model = onnx.helper.make_model_gen_version(graph, opset_imports=[onnx.helper.make_opsetid("", 21)])
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = SILENT, 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL

    def timed() -> tuple[ort.InferenceSession, float]:
        session = ort.InferenceSession(model.SerializeToString(), options, [ORT_NAMES["cpu"]])
        feeds = {"0": np.ones(1, np.float32)}
        return session, statistics.median(timeit.repeat(lambda: session.run(None, feeds), repeat=_RUNS, number=1))

    _, plain = timed()
    with tempfile.TemporaryDirectory(prefix="onnx-ops-", ignore_cleanup_errors=True) as folder:
        options.enable_profiling, options.profile_file_prefix = True, str(Path(folder, "events"))
        runs = read_runs(Path(timed()[0].end_profiling()))
        reported = min(sum(call.seconds for call in run) for run in runs)
    return max(reported - plain, 0) / _NODES
