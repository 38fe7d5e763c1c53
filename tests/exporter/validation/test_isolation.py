import concurrent.futures
import contextlib
import gc
import itertools
import queue
import random
import signal
import sys
import threading
import time
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import exporter
from exporter.interface.metadata import Interface, Port
from exporter.isolation.torch_settings import full_float32
from exporter.validation.eager.running import Eager
from exporter.validation.inputs.call import Inputs
from models import zoo
from tests.onnx_files import model_from

IDENTITY = "g (float[n, 3] x) => (float[n, 3] y) { y = Identity(x) }"


class Restless(nn.Module):
    """Changes everything that a forward pass can."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(3)
        self.register_buffer("swapped", torch.zeros(1))
        self.history, self.calls = [], 0
        self.generator = torch.Generator().manual_seed(1)

    def forward(self, x):
        self.norm(x)
        self.norm.weight.mul_(2)
        self.norm.bias.data = self.norm.bias.data + 1
        self.swapped = self.swapped + torch.rand(1) + random.random() + np.random.rand()
        self.history.append(torch.rand(1, generator=self.generator))
        self.calls += 1
        self.made_up = True
        self.norm.eval()
        result = x.clone()
        x.zero_()
        return result


@pytest.mark.parametrize("text", [IDENTITY, IDENTITY.replace("Identity", "Neg")], ids=["passing", "failing"])
def test_nothing_of_the_users_changes(text):
    model, x = Restless(), torch.randn(4, 3, requires_grad=True)

    def everything():
        tensors = [*model.state_dict().values(), x, torch.get_rng_state(), model.generator.get_state()]
        python = model.calls, len(model.history), sorted(vars(model)), model.norm.training, x._version
        return [tensor.tolist() for tensor in tensors], python, random.getstate(), np.random.get_state()[1:3][1]

    before = everything()
    with contextlib.nullcontext() if text == IDENTITY else pytest.raises(exporter.ValidationError):
        exporter.validate(model, model_from(text), x)
    assert everything() == before


def test_the_weights_are_not_copied():
    seen = set()

    class Model(nn.Linear):
        def forward(self, x):
            seen.add(self.weight.data_ptr())
            return x.clone()

    model = Model(3, 3)
    exporter.validate(model, model_from(IDENTITY), torch.randn(2, 3))
    assert seen == {model.weight.data_ptr()}


def test_tf32_is_off_while_the_model_runs_and_back_afterwards():
    seen = set()

    def model(x):
        seen.add((torch.get_float32_matmul_precision(), torch.backends.cudnn.conv.fp32_precision))
        return x

    convolutions = torch.backends.cudnn.conv.fp32_precision
    torch.set_float32_matmul_precision("high")
    try:
        exporter.validate(model, model_from(IDENTITY), torch.randn(2, 3))
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen == {("highest", "ieee")}
    assert torch.backends.cudnn.conv.fp32_precision == convolutions


def test_the_older_tf32_switch_stays_readable():
    with full_float32():
        pass
    assert torch.backends.cudnn.allow_tf32


def test_a_cache_that_the_model_appends_to_is_left_as_it_was():
    def step(x, cache):
        cache["keys"].append(x)
        return torch.cat(cache["keys"])

    file = model_from("g (float[n] x, float[past] old) => (float[total] y) { y = Concat<axis = 0>(old, x) }")
    cache = {"keys": [torch.randn(3)]}
    assert len(exporter.validate(step, file, (torch.randn(2), cache)).trials) > 3
    assert len(cache["keys"]) == 1


def test_a_transformers_cache_is_left_as_it_was():
    example = zoo.load("smollm2", tiny=True, num_hidden_layers=1)
    with torch.no_grad():
        cache = example.model(**example.kwargs, use_cache=True).past_key_values
    step = {"input_ids": example.kwargs["input_ids"][:, :3].clone(), "past_key_values": cache, "use_cache": True}
    report = exporter.export(example.model, kwargs=step).report.validation
    assert len(report.trials[0].checks) == 3
    assert cache.get_seq_length() == 16


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand((), dtype=torch.float64).item()])
def test_another_threads_draws_do_not_repeat_and_its_warnings_arrive(draw):
    drawn = []

    def elsewhere():
        drawn.append(draw())
        warnings.warn("from another thread", stacklevel=1)

    with concurrent.futures.ThreadPoolExecutor(1) as pool, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pool.submit(elsewhere).result()

        def model(x):
            pool.submit(elsewhere).result()
            warnings.warn("from the model", stacklevel=1)
            return x + 0 * torch.rand(())

        assert not exporter.validate(model, model_from(IDENTITY), torch.randn(2, 3)).notes
    assert len(set(drawn)) == len(drawn) > 3
    assert [str(warning.message) for warning in caught] == ["from another thread"] * len(drawn)


def test_a_thread_that_only_waits_does_not_keep_the_random_state_from_being_restored():
    done = threading.Event()
    thread = threading.Thread(target=done.wait)
    thread.start()
    time.sleep(0.05)
    before = random.getstate()
    exporter.validate(lambda x: x + 0 * random.random(), model_from(IDENTITY), torch.randn(2, 3))
    done.set()
    thread.join()
    assert random.getstate() == before


def test_ctrl_c_at_any_line_of_an_eager_run_restores_everything(request):
    outer = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, outer))
    model, x = Restless(), torch.randn(4, 3)
    interface = Interface((Port("x"),), (Port("y"),))
    eager, inputs = Eager(model, interface), Inputs.of((x,), {}, interface)

    def everything():
        modes = torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack(), torch.is_grad_enabled()
        tensors = [tensor.tolist() for tensor in model.state_dict().values()]
        return tensors, model.calls, modes, len(warnings.filters), signal.getsignal(signal.SIGINT), random.getstate()

    def run_and_interrupt_at(line):
        lines = itertools.count()

        def trace(*_):
            if next(lines) == line:
                signal.raise_signal(signal.SIGINT)
            return trace

        sys.settrace(trace)
        try:
            eager.run(inputs)
        finally:
            sys.settrace(None)
        return next(lines)

    eager.run(inputs)
    before, count = everything(), run_and_interrupt_at(None)
    for line in range(200, count - 200, count // 25):
        with pytest.raises(KeyboardInterrupt):
            run_and_interrupt_at(line)
        assert everything() == before


def test_the_copies_of_the_inputs_are_freed_without_the_garbage_collector():
    seen, alive = queue.SimpleQueue(), []
    seen.put(lambda: None)

    def program(x):
        if type(x) is torch.Tensor:
            alive.append(seen.get()() is not None)
            seen.put(weakref.ref(x))
        return x + 1

    gc.disable()
    try:
        exporter.export(program, (torch.zeros(5),))
    finally:
        gc.enable()
    assert len(alive) > 1 and not any(alive)
