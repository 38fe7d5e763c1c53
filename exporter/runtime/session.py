"""An ONNX Runtime session that reads and returns torch tensors where they are, on the CPU or on a GPU."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import onnx_ir as ir
import onnxruntime as ort
import torch

from exporter.errors import ProviderError
from exporter.files.reading import ModelFile, read_model
from exporter.files.saving import as_file
from exporter.isolation import interrupts
from exporter.isolation.cuda_state import on_device
from exporter.runtime.devices import OutOfGpuMemoryError, is_allocation_failure
from exporter.runtime.providers import ORT_NAMES, SILENT, device_of, provider_options
from exporter.runtime.versions import requirement_of
from onnx_ops.core.arguments import map_leaves

Source = str | os.PathLike[str] | ir.Model

_ALIGNMENT = 16  # bytes that CUDA's kernels read at a time
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
# ONNX Runtime's messages start with a status code, and hold C++ paths, signatures, and each If around a node.
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:"
    r"|Non-zero status code returned while running (If|Loop|Scan) node\. Name:'[^']*' Status Message: (?=Non-zero)"
    r"|\S+\.(cc|h|cu):\d+ .*?\)( const)? (\[with .*?\] )?"
)


class OutdatedRuntimeError(ProviderError):
    """No provider of the installed ONNX Runtime can load the model."""


class Session:
    def __init__(
        self,
        source: Source,
        provider: str,
        *,
        graph_optimizations: bool = True,
        arena: bool = True,
        memory_pattern: bool = True,
    ) -> None:
        options = ort.SessionOptions()
        options.enable_cpu_mem_arena = arena
        options.enable_mem_pattern = memory_pattern  # one more block, beside what the first run left in the arena
        if not graph_optimizations:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._session = start_session(source, provider, options)
        self._runs_on = device_of(provider)
        self._output_names = [output.name for output in self._session.get_outputs()]
        ports = (*self._session.get_inputs(), *self._session.get_outputs())
        self._has_sequence = any(port.type.startswith("seq(") for port in ports)
        # Under a PyTorch without CUDA, tensors stay on the host and ONNX Runtime copies them.
        self.device = self._runs_on if torch.cuda.is_available() else torch.device("cpu")

    def run(self, feeds: Mapping[str, torch.Tensor], onto: Mapping[str, str] | None = None) -> dict[str, torch.Tensor]:
        """Every output, on `self.device`, in memory of its own unless `onto` names an input for it to overwrite."""
        if self._has_sequence:
            return self._run_through_numpy(feeds)
        onto = onto or {}
        with _running("run", self._runs_on):  # PyTorch lends a tensor through DLPack only on the current device
            inputs = {name: _bindable(tensor, self.device) for name, tensor in feeds.items()}
            if self.device.type == "cuda":
                torch.cuda.current_stream(self.device).synchronize()  # a session does not wait for PyTorch's stream
            binding = self._session.io_binding()
            for name, tensor in inputs.items():
                binding.bind_ortvalue_input(name, ort.OrtValue.from_dlpack(tensor))
            for name in self._output_names:
                if name in onto:
                    binding.bind_ortvalue_output(name, ort.OrtValue.from_dlpack(inputs[onto[name]]))
                else:
                    binding.bind_output(name, self.device.type, self.device.index or 0)
            binding.synchronize_inputs()
            options = ort.RunOptions()
            options.log_severity_level = SILENT
            with interrupts.stoppable(lambda: setattr(options, "terminate", True)):
                self._session.run_with_iobinding(binding, options)
            binding.synchronize_outputs()
            outputs = [torch.from_dlpack(value) for value in binding.get_outputs()]
        taken = {tensor.data_ptr() for tensor in inputs.values()}
        named = zip(self._output_names, outputs, strict=True)
        return {name: inputs[onto[name]] if name in onto else _unshared(tensor, taken) for name, tensor in named}

    def _run_through_numpy(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """ONNX Runtime cannot bind a sequence."""
        options = ort.RunOptions()
        options.log_severity_level = SILENT
        with _running("run", self._runs_on), interrupts.stoppable(lambda: setattr(options, "terminate", True)):
            arrays = map_leaves(lambda tensor: tensor.detach().cpu().resolve_neg().clone().numpy(), dict(feeds))
            outputs = dict(zip(self._output_names, self._session.run(None, arrays, options), strict=True))
        return map_leaves(lambda array: torch.tensor(array, device=self.device), outputs)


def start_session(source: Source, provider: str, options: ort.SessionOptions) -> ort.InferenceSession:
    model = source if isinstance(source, ir.Model) else read_model(source)
    if (needed := requirement_of(model)) and not needed.is_met_by(ort.__version__):
        raise OutdatedRuntimeError(f"{needed}, and {ort.__version__} is installed")
    options.log_severity_level = SILENT
    options.intra_op_num_threads = torch.get_num_threads()
    device = device_of(provider)
    providers = [(ORT_NAMES[device.type], provider_options(device, model))]
    with as_file(source) as path, _running("load", device):
        session = ort.InferenceSession(_to_load(path, options), options, providers, enable_fallback=0)
    if ORT_NAMES[device.type] not in session.get_providers():
        raise ProviderError(f"ONNX Runtime did not start its {device.type.upper()} provider for this model")
    return session


def _to_load(path: str | os.PathLike[str], options: ort.SessionOptions) -> str | bytes:
    """ONNX Runtime copies a weight twice out of a file, but maps external data. Nothing writes to a file of our own."""
    can_be_renamed_while_mapped = os.name == "posix"
    if not (isinstance(path, ModelFile) and can_be_renamed_while_mapped and (graph := path.graph_alone())):
        return os.fspath(path)
    options.add_session_config_entry(_DATA_FOLDER, os.path.dirname(os.path.abspath(path)))
    return graph


def cause_of(message: str) -> str:
    return " ".join(_NOISE.sub("", message).split())[:600]


@contextlib.contextmanager
def _running(action: str, device: torch.device) -> Iterator[None]:
    """Around every call into ONNX Runtime: its errors become ours, and the current device stays the user's."""
    try:
        with on_device(device):
            yield
    except Exception as error:  # ONNX Runtime's exceptions share no base
        if device.type == "cuda" and is_allocation_failure(error):
            raise OutOfGpuMemoryError("ONNX Runtime") from error
        cause = cause_of(str(error))
        raise ProviderError(f"ONNX Runtime cannot {action} the model on {device.type.upper()}: {cause}") from error


def _bindable(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    dense = tensor.detach().to(device).resolve_neg().contiguous()
    return dense.clone() if dense.data_ptr() % _ALIGNMENT else dense


def _unshared(tensor: torch.Tensor, taken: set[int]) -> torch.Tensor:
    """ONNX Runtime hands back an input's own memory when an output merely forwards it."""
    if tensor.data_ptr() in taken:
        return tensor.clone()
    taken.add(tensor.data_ptr())
    return tensor
