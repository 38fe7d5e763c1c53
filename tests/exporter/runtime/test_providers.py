import types

import onnxruntime as ort
import pytest
import torch

import exporter
from exporter.runtime import providers, session
from exporter.runtime.runner import Runner
from tests.onnx_files import adder

CPU, CUDA = providers.ORT_NAMES.values()


@pytest.fixture
def machine(monkeypatch):
    """Describes a machine to the diagnosis: by default a whole one, where ONNX Runtime falls back silently."""

    def describe(offered=(CUDA, CPU), wheels=("onnxruntime-gpu",), lacks="nothing", gpu_error=0):
        library = types.SimpleNamespace(cuInit=lambda _: gpu_error)
        monkeypatch.setattr(providers.sys, "platform", "linux")
        monkeypatch.setattr(ort, "get_available_providers", lambda: offered)
        monkeypatch.setattr(ort, "preload_dlls", lambda: None)
        monkeypatch.setattr(
            ort, "InferenceSession", lambda *_, **__: types.SimpleNamespace(get_providers=lambda: [CPU])
        )
        monkeypatch.setattr(providers.importlib.metadata, "distributions", lambda name: [name in wheels])
        monkeypatch.setattr(providers, "load_library", lambda name: None if lacks in name else library)
        monkeypatch.setattr(providers, "_installation_obstacle", providers._installation_obstacle.__wrapped__)
        monkeypatch.setattr(providers, "_working_gpus", set())

    return describe


@pytest.mark.parametrize(
    ("facts", "message"),
    [
        ({"offered": [CPU]}, "installed over onnxruntime-gpu. Run: pip uninstall"),
        ({"offered": [CPU], "wheels": []}, "is the CPU wheel. Run: pip uninstall"),
        ({"lacks": "cuda."}, "there is no NVIDIA driver"),
        ({"gpu_error": 100}, "no usable GPU .* CUDA_VISIBLE_DEVICES"),
        ({"lacks": "cublas"}, "CUDA 13 is missing .* pip install"),
        ({"lacks": "cudnn"}, "cuDNN 9 is missing .* pip install"),
        ({}, "could not load its CUDA library"),
    ],
)
def test_cuda_names_its_obstacle_and_only_auto_falls_back(machine, facts, message):
    machine(**facts)
    with pytest.raises(exporter.ProviderError, match=message):
        Runner(adder(1), "cuda")
    assert providers.choose_provider("auto") == "cpu"


def test_a_session_that_silently_fell_back_is_refused(machine):
    machine()
    with pytest.raises(exporter.ProviderError, match="did not start its CUDA provider"):
        session.Session(adder(1), "cuda")


def test_a_gpu_that_the_wheel_has_no_code_for_is_not_blamed_on_the_driver(machine, monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("CUDA error cudaErrorNoKernelImageForDevice:no kernel image is available for execution")

    machine()
    monkeypatch.setattr(ort, "InferenceSession", refuse)
    assert "has no code for this GPU" in providers.cuda_obstacle()
    assert "driver" not in providers.cuda_obstacle()


@pytest.mark.parametrize(("dtypes", "use_tf32"), [("ff", 0), ("hf", 0), ("fh", 0), ("hh", 1)])
def test_tf32_is_on_only_where_no_product_is_in_float32(dtypes, use_tf32):
    image, matrix = (torch.ones(1, 1, 2, 2, dtype=torch.half if kind == "h" else torch.float) for kind in dtypes)
    exported = exporter.export(lambda x, y: (torch.conv2d(x, x), y @ y), (image, matrix), target="cuda", verify=False)
    assert providers.provider_options(torch.device("cuda:0"), exported.model)["use_tf32"] == use_tf32


def test_a_file_that_needs_a_newer_runtime_says_so(monkeypatch):
    exported = exporter.export(torch.neg, (torch.ones(1),), opset_version=24)
    assert exported.report.notes == ["the file needs ONNX Runtime 1.24 or later, for opset 24"]
    monkeypatch.setattr(ort, "__version__", "1.23.2")
    with pytest.raises(exporter.ProviderError, match=r"needs ONNX Runtime 1\.24 .* 1\.23\.2 is installed"):
        Runner(exported.model)


def test_unknown_provider():
    with pytest.raises(exporter.InvalidInputError, match="'cuda' or 'cuda:N', not 'gpu'"):
        Runner(adder(1), "gpu")
