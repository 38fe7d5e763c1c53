"""Where ONNX Runtime really puts a model's nodes on this machine."""

from __future__ import annotations

import collections
import dataclasses
import tempfile
from pathlib import Path

import onnx
import onnxruntime as ort

from exporter.files import protos
from exporter.runtime.providers import ORT_NAMES, choose_provider
from exporter.runtime.session import Source, start_session


@dataclasses.dataclass(frozen=True)
class LivePlacement:
    on_cuda: int
    on_cpu: dict[str, int]  # by op type
    copies: int  # Memcpy nodes

    def summary(self) -> str:
        return f"{self.on_cuda} nodes on CUDA, {sum(self.on_cpu.values())} on the CPU, {self.copies} Memcpy"


def live_placement(source: Source, provider: str = "cuda") -> LivePlacement:
    """Starts a session of its own, since Memcpy nodes show only in the graph that a session saves."""
    options = ort.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "placed.data")
    with tempfile.TemporaryDirectory(prefix="onnx-ops-", ignore_cleanup_errors=True) as folder:
        options.optimized_model_filepath = str(Path(folder, "placed.onnx"))
        session = start_session(source, choose_provider(provider), options)
        placed = onnx.load(options.optimized_model_filepath, load_external_data=False)
    ops: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for part in session.get_provider_graph_assignment_info():
        ops[part.ep_name].update(node.op_type for node in part.get_nodes())
    copies = sum(node.op_type.startswith("Memcpy") for body in protos.bodies(placed) for node in body.node)
    return LivePlacement(ops[ORT_NAMES["cuda"]].total(), dict(ops[ORT_NAMES["cpu"]]), copies)
