import pytest
import torch
from torch import nn

import exporter
from exporter.validation.precision import faithful_runner

LOUD = torch.tensor([300.0, 1, 2]).half()
IMAGES = {
    "noise": lambda: torch.randn(2, 8, 32, 32),
    "tiny": lambda: torch.randn(2, 8, 2, 2),
    "ones": lambda: torch.ones(2, 8, 9, 9),
    "nearly flat": lambda: torch.randn(2, 8, 16, 16) / 100 + 3,
}


def rms_norm(x):
    return x * (x * x).mean().rsqrt()


@pytest.mark.parametrize("target", ["portable", "cuda"])
def test_an_overflow_that_eager_shares_fails_with_its_line(target):
    with pytest.raises(
        exporter.ValidationError, match=r"(?s)aten.mul.Tensor leaves .*test_precision.py:\d+: return x \*"
    ):
        exporter.export(rms_norm, (LOUD,), target=target)


def test_the_other_inputs_are_looked_at_too():
    with pytest.raises(exporter.ValidationError, match=r"overflows at more_inputs\[0\]"):
        exporter.export(rms_norm, (LOUD / 100,), more_inputs=[(LOUD,)])


def test_an_overflow_that_does_no_harm_passes():
    def twice_masked(x):
        mask = (x > 100) * torch.finfo(x.dtype).min
        return (x / 300 + mask.half() + mask.half()).softmax(-1)

    assert exporter.export(twice_masked, (LOUD,)).report.validation.passed


def test_each_value_is_rounded_as_on_a_gpu():
    exported = exporter.export(lambda x: (x * x).sqrt(), (LOUD,), target="cuda", verify=False)
    assert faithful_runner(exported.model, "cpu")(LOUD).tolist() == [torch.inf, 1, 2]


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU would run the file")
def test_a_file_that_overflows_where_eager_does_not_fails():
    file = exporter.export(lambda x: (x * x).sqrt(), (LOUD,), target="cuda", verify=False).model
    with pytest.raises(exporter.ValidationError, match="inf for 300"):
        exporter.validate(torch.abs, file, LOUD)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU would run the file")
def test_bfloat16_is_validated_without_a_gpu():
    model, x = nn.Linear(8, 8).bfloat16().eval(), torch.randn(2, 8).bfloat16()
    summary = exporter.export(model, (x,), target="cuda").report.validation.summary()
    assert summary.startswith("passed") and "as a GPU rounds them" in summary


@pytest.mark.parametrize("target", ["portable", "cuda"])
@pytest.mark.parametrize("example", sorted(IMAGES))
def test_an_instance_norm_before_a_relu_is_no_false_alarm(target, example):
    torch.manual_seed(0)
    model = nn.Sequential(nn.InstanceNorm2d(8, affine=True), nn.ReLU()).half().eval()
    x, axes = IMAGES[example]().half(), [{0: "batch", 2: "height", 3: "width"}]
    assert exporter.export(model, (x,), dynamic_shapes=axes, target=target).report.validation.passed
