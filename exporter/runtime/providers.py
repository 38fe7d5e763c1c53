"""Choosing an execution provider, and saying why CUDA does not start."""

from __future__ import annotations

import ctypes
import functools
import importlib.metadata
import re
import sys

import onnx
import onnx_ir as ir
import onnxruntime as ort
import torch

from exporter.errors import InvalidInputError, ProviderError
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


def choose_provider(provider: str) -> str:
    """The provider to use: "cpu" or "cuda". Only "auto" may settle for the CPU."""
    if provider not in ("auto", *ORT_NAMES):
        raise InvalidInputError(f"provider must be 'auto', 'cpu' or 'cuda', not {provider!r}")
    if provider == "cpu":
        return "cpu"
    obstacle = cuda_obstacle()
    if obstacle and provider == "cuda":
        raise ProviderError(f"cannot start the CUDA provider: {obstacle}")
    return "cpu" if obstacle else "cuda"


def provider_options(provider: str, model: ir.Model) -> dict[str, int | str]:
    if provider == "cpu":
        return {}
    return {
        "device_id": torch.cuda.current_device() if torch.cuda.is_available() else 0,
        "use_tf32": int(_tf32_changes_nothing(model)),
        "cudnn_conv_algo_search": "HEURISTIC",  # the default times every algorithm again at each new input size
    }


def _tf32_changes_nothing(model: ir.Model) -> bool:
    """Whether no product is in float32. With TF32 off, half-precision convolutions lose the tensor cores too."""
    products = (node for node in model.graph.all_nodes() if node.domain or _PRODUCTS.search(node.op_type))
    return not model.functions and all(
        node.inputs and node.inputs[0] is not None and node.inputs[0].dtype in HALVES for node in products
    )


@functools.cache
def cuda_obstacle() -> str | None:
    """Why the CUDA provider does not work here and what to do about it, or None if it works."""
    return _wheel_obstacle() or _driver_obstacle() or _library_obstacle() or _session_obstacle()


def _wheel_obstacle() -> str | None:
    if ORT_NAMES["cuda"] in ort.get_available_providers():
        return None
    if sys.platform == "darwin":
        return "ONNX Runtime has no CUDA build for macOS. Use provider='cpu'."
    if any(importlib.metadata.distributions(name="onnxruntime-gpu")):
        return f"the CPU wheel onnxruntime was installed over onnxruntime-gpu. Run: {_REINSTALL}"
    return f"the installed onnxruntime is the CPU wheel. Run: {_REINSTALL}"


def _driver_obstacle() -> str | None:
    driver = _load_library(_DRIVER)
    if driver is None:
        return f"there is no NVIDIA driver ({_DRIVER}). Install one that supports CUDA 13, or use provider='cpu'."
    if status := driver.cuInit(0):
        return f"the NVIDIA driver finds no usable GPU (error {status}). Check nvidia-smi and CUDA_VISIBLE_DEVICES."
    return None


def _library_obstacle() -> str | None:
    if not all(map(_load_library, _LIBRARIES.values())):  # importing torch usually has loaded them
        ort.preload_dlls()
    for name, library in _LIBRARIES.items():
        if _load_library(library) is None:
            return f"{name} is missing ({library}). Run: pip install 'onnxruntime-gpu[cuda,cudnn]'"
    return None


def _session_obstacle() -> str | None:
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1]) for name in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node("Relu", ["x"], ["y"])], "probe", [x], [y])
    model = onnx.helper.make_model_gen_version(graph, opset_imports=[onnx.helper.make_opsetid("", 21)])
    options = ort.SessionOptions()
    options.log_severity_level = SILENT
    advice = "Check that the driver supports CUDA 13 (nvidia-smi shows it) and that the GPU has free memory."
    try:
        session = ort.InferenceSession(model.SerializeToString(), options, [ORT_NAMES["cuda"]], enable_fallback=0)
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


def _load_library(name: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(name)
    except OSError:
        return None
