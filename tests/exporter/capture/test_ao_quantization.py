import pytest
import torch
from torch import nn
from torch.ao import quantization

from tests.support import assert_exports, op_counts

pytestmark = pytest.mark.filterwarnings("ignore")
R = torch.randn


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.enter, self.leave = quantization.QuantStub(), quantization.DeQuantStub()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
        self.block = nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.Hardswish(), nn.ReLU(inplace=True))
        self.sum, self.join = nn.quantized.FloatFunctional(), nn.quantized.FloatFunctional()
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 5), nn.Dropout())

    def forward(self, x):
        x = self.stem(self.enter(x))
        return self.leave(self.head(self.join.cat([self.sum.add_relu(x, self.block(x)), x], 1)))


def calibrated(prepare, qconfig, model):
    model.qconfig = qconfig
    model = prepare(model)
    with torch.no_grad():
        model(R(16, 3, 8, 8))
    return model.eval()


@pytest.mark.parametrize("is_scripted", [False, True][: 1 + hasattr(torch.jit, "script")])
def test_static(is_scripted):
    model = quantization.fuse_modules(Residual().eval(), [["stem.0", "stem.1"], ["block.0", "block.1"]])
    model = quantization.convert(calibrated(quantization.prepare, quantization.get_default_qconfig("x86"), model))
    step = model.head[2].scale
    more = [(R(3, 3, 8, 8),)]
    model = torch.jit.script(model) if is_scripted else model
    exported = assert_exports(model, R(2, 3, 8, 8), dynamic=[[0]], more=more, tolerance=2 * step, verify=True)
    assert op_counts(exported)["DequantizeLinear"] > op_counts(exported)["QuantizeLinear"] > 5


@pytest.mark.parametrize("observes", [False, True])
def test_fused_observers(observes):
    model = calibrated(quantization.prepare_qat, quantization.get_default_qat_qconfig("x86"), Residual())
    model.apply(quantization.enable_observer if observes else quantization.disable_observer)
    assert op_counts(assert_exports(model, R(2, 3, 8, 8), dynamic=[[0]], verify=True))["QuantizeLinear"] > 5


@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
def test_dynamic(dtype):
    model = quantization.quantize_dynamic(nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2)), dtype=dtype)
    assert_exports(model, R(3, 8), dynamic=[[0]], more=[(R(6, 8) * 3,), (torch.zeros(1, 8),)], verify=True)


@pytest.mark.parametrize(
    "layer", [lambda: nn.LSTM(4, 4, 2, batch_first=True), lambda: nn.GRU(4, 4, bidirectional=True)], ids=["lstm", "gru"]
)
def test_dynamic_recurrent_layers(layer):
    model = quantization.quantize_dynamic(nn.Sequential(layer()))
    assert_exports(model, R(2, 3, 4), dynamic=[[0, 1]], more=[(R(4, 5, 4),)], tolerance=5e-3)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Conv1d(4, 4, 3, 2, 1, groups=2),
        lambda: nn.ConvTranspose1d(4, 3, 2, 2),
        lambda: nn.LayerNorm(8),
        lambda: nn.GroupNorm(2, 4),
        *(nn.Sigmoid, nn.Tanh, nn.LeakyReLU, nn.ELU, nn.ReLU6, nn.Hardsigmoid),
    ],
)
def test_each_static_layer_is_within_a_step(layer, monkeypatch):
    monkeypatch.setattr(torch.backends.quantized, "engine", "qnnpack")  # x86 gets a transposed convolution wrong
    model = nn.Sequential(quantization.QuantStub(), layer(), quantization.DeQuantStub()).eval()
    model.qconfig, x = quantization.default_qconfig, R(2, 4, 8)
    model = quantization.prepare(model)
    model(x)
    model = quantization.convert(model)
    assert_exports(model, x, tolerance=1.01 * model[:2](x).q_scale())
