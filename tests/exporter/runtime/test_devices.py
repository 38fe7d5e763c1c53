"""A stand-in with two GPUs. Its sessions run on the CPU, and move the current device as ONNX Runtime does."""

import contextlib
import dataclasses

import onnxruntime as ort
import pytest
import torch

import exporter
from exporter.runtime import providers, session
from exporter.validation.eager import running
from tests.exporter.decoders import decoder, export_step
from tests.onnx_files import adder

CPU, CUDA = providers.ORT_NAMES.values()
NO_MEMORY = "bfc_arena.cc:376 Failed to allocate memory for requested buffer of size 1024"


@dataclasses.dataclass
class Machine:
    current: int = 0
    started_on: list = dataclasses.field(default_factory=list)
    alive: int = 0
    most_alive: int = 0
    sessions_left: float = float("inf")
    runs_left: float = float("inf")


@pytest.fixture
def machine(monkeypatch):
    state, real = Machine(), ort.InferenceSession

    class Session(real):
        def __init__(self, model, options, wanted, **more):
            state.alive += 1
            state.most_alive = max(state.most_alive, state.alive)
            state.current = self.gpu = wanted[0][1]["device_id"]
            state.sessions_left -= 1
            if state.sessions_left < 0:
                raise RuntimeError(NO_MEMORY)
            state.started_on.append(self.gpu)
            super().__init__(model, options, [CPU], **more)

        def __del__(self):
            state.alive -= 1

        def get_providers(self):
            return [CUDA, CPU]

        def run_with_iobinding(self, binding, *options):
            state.current, state.runs_left = self.gpu, state.runs_left - 1
            if state.runs_left < 0:
                raise RuntimeError(NO_MEMORY)
            super().run_with_iobinding(binding, *options)

    @contextlib.contextmanager
    def on_device(device):
        before, state.current = state.current, device.index
        try:
            yield
        finally:
            state.current = before

    monkeypatch.setattr(ort, "InferenceSession", Session)
    monkeypatch.setattr(providers, "_installation_obstacle", lambda: None)
    monkeypatch.setattr(providers, "_working_gpus", set())
    monkeypatch.setattr(providers, "current_gpu", lambda: state.current)
    for module in (providers, session):
        monkeypatch.setattr(module, "on_device", on_device)
    return state


def export_linear():
    return exporter.export(torch.nn.Linear(3, 2).eval(), (torch.randn(2, 3),), dynamic_shapes=[{0: "batch"}])


def test_a_model_on_the_second_gpu_is_validated_there_one_session_at_a_time(machine, monkeypatch):
    monkeypatch.setattr(running, "gpu_of", lambda _: 1)
    validation = export_linear().report.validation
    assert (validation.status, validation.provider) == ("passed", "cuda")
    assert validation.placement.endswith("0 Memcpy")
    assert (set(machine.started_on), machine.current, machine.most_alive) == ({1}, 0, 1)


def test_the_current_gpu_is_the_default_and_stays_current(machine):
    machine.current = 1
    exporter.ExportedModel(adder(1), None, set())(torch.ones(2048))
    assert (set(machine.started_on), machine.current) == ({1}, 1)
    assert providers.choose_provider("cuda:0") == "cuda:0"
    assert (machine.started_on[-1], machine.current) == (0, 1)


def test_a_failed_probe_is_tried_again(machine):
    machine.sessions_left = 0
    assert providers.choose_provider("auto") == "cpu"
    machine.sessions_left = 1
    assert providers.choose_provider("auto") == providers.choose_provider("auto") == "cuda:0"


def test_no_memory_for_the_example_is_an_error_with_a_remedy_and_no_mismatch(machine):
    machine.runs_left = 0
    with pytest.raises(exporter.ProviderError, match=r"ran out of GPU memory.*smaller example"):
        export_linear()


@pytest.mark.parametrize("left", [{"runs_left": 1}, {"sessions_left": 2}, {"sessions_left": 3}])
def test_no_memory_later_keeps_what_passed(machine, left):
    vars(machine).update(left)
    validation = export_linear().report.validation
    assert validation.status == "passed"
    assert any("memory" in note for note in validation.notes)


def test_eager_without_memory_is_not_blamed_on_the_example():
    def model(x):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with pytest.raises(exporter.ProviderError, match="eager PyTorch ran out of GPU memory"):
        exporter.validate(model, adder(1), torch.ones(2048))


def test_inputs_are_bound_at_multiples_of_16_bytes(monkeypatch):
    addresses, bind = [], ort.IOBinding.bind_ortvalue_input
    monkeypatch.setattr(
        ort.IOBinding, "bind_ortvalue_input", lambda *args: (addresses.append(args[2].data_ptr()), bind(*args))
    )
    assert exporter.ExportedModel(adder(1), None, set())(torch.arange(2049.0)[1:])[:2].tolist() == [2, 3]
    assert [address % 16 for address in addresses] == [0]


@pytest.mark.parametrize("options", [{}, {"serving": True}, {"serving": True, "quantize": "int4"}])
def test_no_tensor_of_ours_lands_on_the_default_device(monkeypatch, options):
    """With the default device elsewhere than the model, as the CPU is for a model on a GPU."""
    model, export = decoder("llama", num_hidden_layers=1), exporter.export

    def elsewhere(*args, **kwargs):
        with torch.device("meta"):
            return export(*args, **kwargs)

    monkeypatch.setattr(exporter, "export", elsewhere)
    assert export_step(model, target="cpu", **options).report.validation.status == "passed"
