import types

import onnxruntime as ort
import pytest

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
        monkeypatch.setattr(providers, "_load_library", lambda name: None if lacks in name else library)
        monkeypatch.setattr(providers, "cuda_obstacle", providers.cuda_obstacle.__wrapped__)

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


def test_exact_runs_turn_tf32_off():
    assert [providers.provider_options("cuda", exact=exact)["use_tf32"] for exact in (True, False)] == [0, 1]


def test_unknown_provider():
    with pytest.raises(exporter.InvalidInputError, match="'auto', 'cpu' or 'cuda', not 'gpu'"):
        Runner(adder(1), "gpu")
