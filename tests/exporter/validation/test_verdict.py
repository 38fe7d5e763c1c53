import json
import math
import weakref

import pytest
import torch
from torch import nn

import exporter
from exporter.runtime.session import Session
from tests.exporter.validation.planting import file_of, rejection
from tests.onnx_files import model_from


def test_a_right_file_passes_and_says_where_it_ran(tmp_path):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.GELU()).eval(), torch.randn(3, 8)
    exporter.export(model, (x,), tmp_path / "é m.onnx", verify=False)
    report = exporter.validate(model, tmp_path / "é m.onnx", (x,), "cpu")
    assert report.summary().startswith("passed on cpu at the example, largest error")
    stored = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert (stored["format_version"], stored["status"]) == (1, "passed")
    assert stored["largest_error"] < 1e-5


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda x: x.double(), "dtype is torch.float64"),
        (lambda x: x[None], "shape is [1, 4]"),
        (lambda x: x * 1.0001, "values differ"),
        (lambda x: x.masked_fill(x == 2, math.nan), "nan for 2"),
        (lambda x: x.masked_fill(x.isnan(), 0), "0 for nan"),
        (lambda x: x.clamp(max=3e38), "for inf"),
        (lambda x: x.masked_fill(x.isinf(), -math.inf), "-inf for inf"),
    ],
)
def test_each_kind_of_difference_is_caught(wrong, message):
    x = torch.tensor([1.0, 2.0, math.nan, math.inf])
    assert exporter.validate(torch.clone, file_of(torch.clone, x), x).passed
    assert message in rejection(torch.clone, file_of(wrong, x), x)


def test_large_integers_are_compared_exactly():
    x = torch.tensor([2**62, 5])
    assert "1 of 2 values differ" in rejection(torch.clone, file_of(lambda x: x + (x > 5), x), x)


def test_a_missing_output_is_caught():
    x = torch.randn(2)
    assert "no such output" in rejection(lambda x: (x + 1, x), file_of(lambda x: x + 1, x), x)


def test_given_tolerances_replace_the_measured_ones():
    x = torch.rand(64) + 1
    file = file_of(lambda x: x * 1.001, x)
    assert exporter.validate(torch.clone, file, x, rtol=2e-3).passed
    assert exporter.validate(torch.clone, file, x, atol=3e-3).passed
    rejection(torch.clone, file, x, rtol=5e-4)
    rejection(torch.clone, file_of(lambda x: x * (1 + 2**-22), x), x, atol=0)


def test_cancellation_earns_a_tolerance_and_a_real_error_does_not():
    def rounds(x):
        return (x + 100) - 100

    x = torch.rand(256)
    (check,) = exporter.validate(rounds, file_of(lambda x: x + 0, x), x).trials[0].checks
    assert check.error > 1e-6
    rejection(rounds, file_of(lambda x: x + 3e-4, x), x)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_deep_narrow_model_raises_no_false_alarm(dtype):
    layers = [layer for _ in range(12) for layer in (nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU())]
    model, x = nn.Sequential(*layers).to(dtype).eval(), torch.randn(8, 32, dtype=dtype)
    file = file_of(model, x)
    assert exporter.validate(model, file, x).passed
    model[-2].bias = nn.Parameter(model[-2].bias + 0.25)
    rejection(model, file, x)


def test_ties_in_topk_may_break_either_way():
    def last_of_equals(x):
        return (x + torch.arange(4) / 8).argmax(keepdim=True)

    x = torch.tensor([3.0, 1.0, 3.0, 0.0])
    reports = [
        exporter.validate(lambda x: x.topk(1).indices, file_of(function, x), x)
        for function in (last_of_equals, lambda x: x.argmax(keepdim=True))
    ]
    assert sum("checked loosely" in report.summary() for report in reports) == 1
    rejection(lambda x: x.topk(1).indices, file_of(lambda x: x.argmin(keepdim=True), x), torch.tensor([3.0, 1, 2, 0]))


def test_another_index_among_tied_integers_is_a_mismatch():
    x = torch.tensor([3, 1, 3, 0])
    other = 2 - x.topk(1).indices
    rejection(lambda x: x.topk(1).indices, file_of(lambda x: other + 0 * x[:1], x), x)


def test_eigenvectors_may_have_either_sign():
    x = torch.tensor([[2.0, 1.0], [1.0, 2.0]])
    flipped = -torch.linalg.eigh(x).eigenvectors
    assert exporter.validate(
        lambda x: torch.linalg.eigh(x).eigenvectors, file_of(lambda x: flipped + 0 * x, x), x
    ).passed
    rejection(lambda x: torch.linalg.eigh(x).eigenvectors.abs(), file_of(lambda x: flipped + 0 * x, x), x)


def test_only_the_uninitialised_elements_go_unchecked():
    def half_filled(x):
        y = torch.empty(4)
        y[:2] = x
        return y

    x = torch.tensor([1.0, 2.0])
    assert "uninitialised" in exporter.validate(half_filled, file_of(lambda x: x.repeat(2), x), x).summary()
    rejection(half_filled, file_of(lambda x: -x.repeat(2), x), x)


class Counter(nn.Module):
    def __init__(self, step=1.0):
        super().__init__()
        self.step = step
        self.register_buffer("total", torch.ones(3))

    def forward(self, x):
        result = x * self.total
        self.total += self.step
        return result


def test_state_is_compared_after_each_of_two_calls():
    x = torch.randn(3)
    (trial,) = exporter.validate(Counter(), file_of(Counter(), x), x).trials
    assert [(check.call, check.name) for check in trial.checks if "total" in check.name] == [
        (1, "total.updated"),
        (2, "total.updated"),
    ]
    assert "total.updated" in rejection(Counter(), file_of(Counter(2.0), x), x)


def test_a_file_that_forgets_its_state_fails_at_the_second_call():
    x = torch.randn(3)
    assert "(second call)" in rejection(Counter(), file_of(torch.clone, x), x)


def test_a_lost_write_to_an_input_is_caught():
    def bump(x):
        return x.add_(1) * 2

    x = torch.randn(3)
    assert exporter.validate(bump, file_of(bump, x), x).passed
    assert "x.updated" in rejection(bump, file_of(lambda x: (x + 1) * 2, x), x)


def test_the_example_keeps_its_strides():
    def in_memory(x):
        return x.as_strided((6,), (1,))

    x = torch.arange(6.0).view(2, 3).t()
    assert exporter.validate(in_memory, file_of(lambda x: x.t().reshape(-1), x), x).passed
    rejection(in_memory, file_of(lambda x: x.reshape(-1), x), x)


def test_an_exported_program_brings_its_example():
    program = torch.export.export(nn.Linear(2, 2), (torch.randn(3, 2),))
    assert exporter.validate(program, exporter.export(program, verify=False).model).passed
    rejection(program, file_of(nn.Linear(2, 2).eval(), torch.randn(3, 2)))


def test_a_foreign_file_takes_keywords_by_name():
    file = model_from("g (float[n] b, float[n] a) => (float[n] y) { y = Sub(a, b) }")
    kwargs = {"a": torch.randn(3), "b": torch.randn(3)}
    assert len(exporter.validate(lambda a, b: a - b, file, kwargs=kwargs).trials) > 2
    rejection(lambda a, b: b - a, file, kwargs=kwargs)


def test_a_file_that_only_cuda_can_run_is_not_called_passed():
    file = model_from("g (bfloat16[2, 2] x) => (bfloat16[2, 2] y) { untyped = MatMul(x, x) y = Identity(untyped) }")
    x = torch.randn(2, 2).bfloat16()
    with pytest.raises(exporter.ProviderError, match="cannot load"):
        exporter.validate(lambda x: x @ x, file, x, "cpu")
    if not torch.cuda.is_available():
        report = exporter.validate(lambda x: x @ x, file, x)
        assert not report.passed
        assert report.summary().startswith("not run: only CUDA can run this file")


@pytest.mark.parametrize(
    ("model", "args", "options", "message"),
    [
        (3, (torch.ones(2),), {}, "must be"),
        (torch.neg, (), {}, "0 tensors"),
        (torch.neg, (torch.ones(3),), {}, "wrong shape"),
        (torch.neg, (torch.ones(2).long(),), {}, "wrong dtype"),
        (torch.neg, (torch.ones(2),), {"rtol": -1}, "rtol must be"),
        (torch.neg, (torch.ones(2),), {"atol": math.nan}, "atol must be"),
        (torch.neg, (torch.ones(2),), {"provider": "tpu"}, "provider must be"),
        (lambda x: x.view(5), (torch.ones(2),), {}, "does not run on these arguments"),
    ],
)
def test_bad_input_is_named(model, args, options, message):
    file = model_from("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    with pytest.raises(exporter.InvalidInputError, match=message):
        exporter.validate(model, file, args, **options)


def test_a_foreign_file_may_pick_outputs_by_key():
    file = model_from("g (float[2] x) => (float[2] logits) { logits = Neg(x) }")
    assert exporter.validate(lambda x: {"loss": x.sum(), "logits": -x}, file, torch.randn(2)).passed
    rejection(lambda x: {"negated": -x, "logits": x}, file, torch.randn(2))


def test_a_near_tie_is_excused_only_where_the_model_rounded_first():
    x = torch.tensor([1 + 2**-10, 1 + 2**-9, 0], dtype=torch.float16)
    second_best = file_of(lambda x: x[:1].argmax(), x)
    assert "checked loosely" in exporter.validate(lambda x: (x * 1).argmax(), second_best, x).summary()
    rejection(torch.argmax, second_best, x)


@pytest.mark.parametrize("filler", [torch.zeros, torch.ones])
def test_an_example_of_one_number_hides_no_fault(filler):
    x = filler(2, 3)
    assert "at other values of the example" in rejection(torch.clone, file_of(lambda x: x * x, x), x)


def test_an_output_of_nothing_but_nan_is_pointed_out():
    x = -1 - torch.rand(4)
    assert "NaN throughout" in exporter.validate(torch.sqrt, file_of(torch.sqrt, x), x).summary()


def test_an_op_that_conjugates_inside_raises_no_false_alarm():
    def program(z):
        return torch.linalg.pinv(z), z.mH @ z, z.conj().imag * 2, (z - 10).sigmoid()

    z = torch.randn(3, 3, dtype=torch.complex64, generator=torch.Generator().manual_seed(0))
    assert exporter.export(program, (z,)).report.validation.passed


def test_a_file_for_the_cpu_is_validated_there_even_beside_a_gpu(monkeypatch):
    monkeypatch.setattr("exporter.runtime.providers.cuda_obstacle", lambda gpu=None: None)
    assert exporter.export(torch.neg, (torch.randn(2),), target="cpu").report.validation.provider == "cpu"


def test_the_unfused_run_has_the_memory_to_itself_and_a_failure_to_start_it_is_no_pass(monkeypatch):
    start, started = Session.__init__, []

    def start_one(session, *args, **options):
        if started:
            raise exporter.ProviderError(f"out of memory with {sum(one() is not None for one in started)} sessions")
        started.append(weakref.ref(session))
        start(session, *args, **options)

    monkeypatch.setattr(Session, "__init__", start_one)
    with pytest.raises(exporter.ProviderError, match="out of memory with 0 sessions"):
        exporter.export(torch.neg, (torch.randn(2),))
