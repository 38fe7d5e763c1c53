"""Choosing an execution provider, and saying why CUDA does not start."""

from __future__ import annotations

import functools
import importlib.metadata
import re
import sys

import onnx
import onnx_ir as ir
import onnxruntime as ort
import torch

from exporter.errors import InvalidInputError, ProviderError
from exporter.isolation.cuda_state import load_library, on_device, preload_cuda_libraries
from exporter.runtime import PROVIDER
from exporter.runtime.devices import current_gpu
from onnx_ops.core.dtypes import HALVES

ORT_NAMES = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
SILENT = 4  # ONNX Runtime's log level for fatal errors alone; the others reach us as exceptions

_PRODUCTS = re.compile("Attention|Conv|Einsum|Gemm|GRU|LSTM|MatMul|RNN")
_NO_KERNEL_IMAGE = "no kernel image is available"
_REINSTALL = "pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu"
_IS_WINDOWS = sys.platform == "win32"
_DRIVER = "nvcuda.dll" if _IS_WINDOWS else "libcuda.so.1"
_LIBRARIES = {
    "CUDA 13": "cublas64_13.dll" if _IS_WINDOWS else "libcublas.so.13",
    "cuDNN 9": "cudnn64_9.dll" if _IS_WINDOWS else "libcudnn.so.9",
}
_working_gpus: set[int] = set()


def choose_provider(provider: str, gpu: int | None = None) -> str:
    """The provider to use: "cpu", or "cuda:N" for a GPU. Only "auto" may settle for the CPU.

    `gpu` is the one to prefer where `provider` names none. By default that is PyTorch's current one.
    """
    if not isinstance(provider, str) or not (chosen := PROVIDER.fullmatch(provider)):
        raise InvalidInputError(f"provider must be 'auto', 'cpu', 'cuda' or 'cuda:N', not {provider!r}")
    if provider == "cpu":
        return "cpu"
    gpu = int(chosen["gpu"]) if chosen["gpu"] else gpu
    obstacle = cuda_obstacle(gpu)
    if obstacle and provider != "auto":
        raise ProviderError(f"cannot start the CUDA provider: {obstacle}")
    return "cpu" if obstacle else f"cuda:{current_gpu() if gpu is None else gpu}"


def provider_options(device: torch.device, model: ir.Model) -> dict[str, int | str]:
    if device.type == "cpu":
        return {}
    return {
        "device_id": device.index,
        "use_tf32": int(_tf32_changes_nothing(model)),
        "cudnn_conv_algo_search": "HEURISTIC",  # the default times every algorithm again at each new input size
    }


def device_of(provider: str) -> torch.device:
    return torch.device("cuda", current_gpu()) if provider == "cuda" else torch.device(provider)


def _tf32_changes_nothing(model: ir.Model) -> bool:
    """Whether no product is in float32. With TF32 off, half-precision convolutions lose the tensor cores too."""
    products = (node for node in model.graph.all_nodes() if node.domain or _PRODUCTS.search(node.op_type))
    return not model.functions and all(
        node.inputs and node.inputs[0] is not None and node.inputs[0].dtype in HALVES for node in products
    )


def cuda_obstacle(gpu: int | None = None) -> str | None:
    """Why the CUDA provider does not work on this GPU and what to do about it, or None if it works."""
    if obstacle := _installation_obstacle():
        return obstacle
    gpu = current_gpu() if gpu is None else gpu
    if torch.cuda.is_available() and gpu >= torch.cuda.device_count():
        return f"there is no GPU {gpu}; PyTorch sees {torch.cuda.device_count()}."
    if gpu not in _working_gpus:  # a failure may pass, as when memory is freed
        if obstacle := _session_obstacle(gpu):
            return obstacle
        _working_gpus.add(gpu)
    return None


@functools.cache
def _installation_obstacle() -> str | None:
    return _wheel_obstacle() or _driver_obstacle() or _library_obstacle()


def _wheel_obstacle() -> str | None:
    if ORT_NAMES["cuda"] in ort.get_available_providers():
        return None
    if sys.platform == "darwin":
        return "ONNX Runtime has no CUDA build for macOS. Use provider='cpu'."
    if any(importlib.metadata.distributions(name="onnxruntime-gpu")):
        return f"the CPU wheel onnxruntime was installed over onnxruntime-gpu. Run: {_REINSTALL}"
    return f"the installed onnxruntime is the CPU wheel. Run: {_REINSTALL}"


def _driver_obstacle() -> str | None:
    driver = load_library(_DRIVER)
    if driver is None:
        return f"there is no NVIDIA driver ({_DRIVER}). Install one that supports CUDA 13, or use provider='cpu'."
    if status := driver.cuInit(0):
        return f"the NVIDIA driver finds no usable GPU (error {status}). Check nvidia-smi and CUDA_VISIBLE_DEVICES."
    return None


def _library_obstacle() -> str | None:
    if not all(map(load_library, _LIBRARIES.values())):  # importing torch usually has loaded them
        preload_cuda_libraries()
    for name, library in _LIBRARIES.items():
        if load_library(library) is None:
            return f"{name} is missing ({library}). Run: pip install 'onnxruntime-gpu[cuda,cudnn]'"
    return None


def _session_obstacle(gpu: int) -> str | None:
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1]) for name in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node("Relu", ["x"], ["y"])], "probe", [x], [y])
    model = onnx.helper.make_model_gen_version(graph, opset_imports=[onnx.helper.make_opsetid("", 21)])
    options = ort.SessionOptions()
    options.log_severity_level = SILENT
    advice = "Check that the driver supports CUDA 13 (nvidia-smi shows it) and that the GPU has free memory."
    try:
        with on_device(torch.device("cuda", gpu)):
            providers = [(ORT_NAMES["cuda"], {"device_id": gpu})]
            session = ort.InferenceSession(model.SerializeToString(), options, providers, enable_fallback=0)
            if ORT_NAMES["cuda"] not in session.get_providers():
                return f"ONNX Runtime could not load its CUDA library. {advice}"
            session.run(None, {"x": torch.ones(1, dtype=torch.float32, device="cpu").numpy()})
    except Exception as error:  # ONNX Runtime's exceptions share no base
        if _NO_KERNEL_IMAGE in str(error):
            return (
                f"onnxruntime-gpu {ort.__version__} has no code for this GPU's compute capability. "
                "Install a build that has, or use provider='cpu'."
            )
        return f"{' '.join(str(error).split())[-300:]}. {advice}"
    return None
