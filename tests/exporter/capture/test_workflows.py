import functools

import pytest
import torch
import torchvision

import exporter
from tests.support import assert_exports, assert_same, ramp


@pytest.mark.parametrize("shapes", [[{0: "n"}], [({0: "n"},)], {"inputs": ({0: "n"},)}])
def test_data_parallel_takes_either_nesting(shapes):
    model = torch.nn.DataParallel(torch.nn.Linear(3, 2)).eval()
    exported = exporter.export(model, (ramp(4, 3),), dynamic_shapes=shapes, verify=False)
    assert_same(exported(ramp(7, 3)), model.module(ramp(7, 3)))


@torch.library.custom_op("workflows_test::gate", mutates_args=())
def gate(x: torch.Tensor, gain: float) -> torch.Tensor:
    return (x * x.sigmoid() * gain).reshape(x.shape[0], -1)


gate.register_fake(lambda x, gain: torch.empty_like(x))


def test_a_library_op_in_plain_torch_is_its_body():
    assert_exports(lambda x: gate(x, 2.0) + 1, ramp(3, 2), dynamic=[[0]], more=[(ramp(5, 2),)])


def test_regions_with_a_scale_that_follows_the_image():
    def pool(features, boxes):
        return torchvision.ops.roi_align(features, boxes, 2, features.shape[-1] / 32, 2)

    boxes = torch.tensor([[0.0, 1, 2, 19, 12]])
    assert_exports(pool, ramp(1, 2, 8, 8), boxes, dynamic=[[2, 3], None], more=[(ramp(1, 2, 12, 16), boxes)])


def test_dirichlet_samples_have_their_moments():
    exported = exporter.export(lambda x: torch.distributions.Dirichlet(x).sample(), (torch.ones(20_000, 3),))
    weights = torch.tensor([0.2, 1.8, 6.0])
    samples, expected = exported(weights.expand(20_000, 3)), torch.distributions.Dirichlet(weights)
    torch.testing.assert_close(samples.sum(1), torch.ones(20_000))
    torch.testing.assert_close(samples.mean(0), expected.mean, atol=0.01, rtol=0)
    torch.testing.assert_close(samples.std(0), expected.stddev, atol=0.01, rtol=0)


def test_a_recursive_filter_of_any_length():
    functional = pytest.importorskip("torchaudio.functional")
    poles, zeros = torch.tensor([[1.0, -0.5, 0.2], [2.0, 0.3, 0.1]]), torch.tensor([[0.3, 0.1, 0], [1.0, 0, 0.5]])

    def filtered(x):
        return functional.lfilter(x, poles, zeros, clamp=False)

    assert_exports(filtered, ramp(3, 2, 9), dynamic=[[0, 2]], more=[(ramp(1, 2, 40),), (ramp(2, 2, 1),)])


def test_rounding_that_a_filter_magnifies_passes_validation():
    functional = pytest.importorskip("torchaudio.functional")
    wave = ramp(2, 50).sin() / 4
    assert_exports(lambda x: functional.highpass_biquad(x, 2048, 32.0), wave, tolerance=1e-3, verify=True)


def test_jvp_keeps_the_batch_dynamic():
    norms = torch.nn.Sequential(torch.nn.LayerNorm(4), torch.nn.GroupNorm(2, 2))
    for parameter in norms.parameters():
        parameter.data = ramp(len(parameter))

    def rate(x, t):
        def flow(time):
            joined = torch.cat([x.sin(), time], 1)
            return norms(torch.stack([joined, torch.cat([x, x[:, :1]], 1).cos()], 1))

        return torch.func.jvp(flow, (t,), (torch.ones_like(t),))

    assert_exports(rate, ramp(4, 3), ramp(4, 1), dynamic=[[0], [0]], more=[(ramp(6, 3), -ramp(6, 1))])


@pytest.mark.parametrize("make", [torch.optim.Adam, functools.partial(torch.optim.SGD, momentum=0.9)])
def test_optimizer_steps_in_forward(make):
    def fit(a, b):
        with torch.enable_grad():
            solution = torch.zeros(3, requires_grad=True)
            optimizer = make([solution], lr=0.01)
            for _ in range(3):
                optimizer.zero_grad()
                (a.sin() @ solution - b).square().sum().backward()
                optimizer.step()
        return solution.detach()

    assert_exports(fit, ramp(5, 3), ramp(5), dynamic=[[0], [0]], more=[(ramp(9, 3), -ramp(9))])
