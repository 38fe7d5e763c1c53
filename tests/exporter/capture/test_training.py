import copy
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import exporter
from exporter.capture.training.products import PRODUCTS


class Step(nn.Module):
    def __init__(self, optimizer, model=None):
        super().__init__()
        torch.manual_seed(0)
        self.model = model or nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3, bias=False))
        self.optimizer = optimizer(self.model.parameters())

    def loss(self, x):
        return self.model(x).sin().mean()

    def forward(self, x):
        self.optimizer.zero_grad()
        loss = self.loss(x)
        loss.backward()
        self.optimizer.step()
        return loss.detach()


def sgd(parameters):
    return optim.SGD(parameters, lr=0.1, momentum=0.9)


def exported(step, tmp_path, shape=(4,), **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*training mode")
        exporter.export(step, (torch.randn(3, *shape),), tmp_path / "step.onnx", dynamic_shapes=[{0: "n"}], **options)
    return exporter.load(tmp_path / "step.onnx", "cpu")


def assert_trains(step, tmp_path, shape=(4,), batches=(2, 1, 5, 3, 4), **options):
    """The export comes first, so eager would also show any trace that it left."""
    eager = copy.deepcopy(step)
    for ours, theirs in zip(eager.parameters(), step.parameters(), strict=True):
        ours.grad = None if theirs.grad is None else theirs.grad.clone()
    runner = exported(step, tmp_path, shape, **{"verify": False} | options)
    for batch in batches:
        x = torch.randn(batch, *shape)
        expected = eager(x)
        assert torch.equal(step(x), expected)
        torch.testing.assert_close(runner(x), expected, rtol=1e-4, atol=1e-5)
    for name, parameter in eager.named_parameters():
        if parameter.requires_grad:
            torch.testing.assert_close(runner.state[name], parameter.detach(), rtol=1e-4, atol=1e-5)
    return runner


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1, "foreach": True}),
        (optim.SGD, {"momentum": 0.9, "fused": True}),
        (optim.Adam, {"amsgrad": True, "foreach": True}),
        (optim.AdamW, {"fused": True}),
        (optim.RMSprop, {"momentum": 0.5, "centered": True}),
        (optim.Adagrad, {"lr_decay": 0.1}),
        (optim.Adadelta, {}),
        (optim.Adamax, {}),
        (optim.NAdam, {}),
        (optim.RAdam, {"betas": (0.9, 0.8)}),
        (optim.Rprop, {}),
        (optim.ASGD, {}),
        (optim.Adafactor, {}),
    ],
)
def test_optimizers(kind, options, tmp_path):
    assert_trains(Step(lambda parameters: kind(parameters, lr=0.01, **options)), tmp_path, batches=(2, 1, 5, 3, 4) * 2)


def test_state_is_named_and_validation_leaves_no_trace(tmp_path):
    step = Step(optim.Adam, nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4)))
    step.model[1].weight = step.model[0].weight
    step.model[1].bias.requires_grad_(False)
    step.model[0].weight.grad = stale = torch.ones(4, 4)
    runner = exported(step, tmp_path)
    moments = {f"optimizer.state.model.0.weight.{key}" for key in ("step", "exp_avg", "exp_avg_sq")}
    assert runner.state.keys() == {"model.0.weight", *moments}
    assert not step.optimizer.state and step.model[0].weight.grad is stale and stale.eq(1).all()


def test_batch_norm_that_averages_over_all_batches(tmp_path):
    step = Step(sgd, nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3, momentum=None)))
    runner = assert_trains(step, tmp_path, batches=(3, 4, 5), verify=True)
    torch.testing.assert_close(runner.state["model.1.running_var"], step.model[1].running_var)


@pytest.mark.parametrize("optimizer", [sgd, optim.Adagrad])
def test_sparse_gradients(optimizer, tmp_path):
    class LookUp(nn.Embedding):
        def forward(self, x):
            return super().forward(x.argmax(1))

    assert_trains(Step(optimizer, LookUp(4, 3, sparse=True)), tmp_path, verify=True)


@pytest.mark.parametrize("earlier_steps", [0, 1])
def test_damped_momentum_starts_undamped(earlier_steps, tmp_path):
    step = Step(lambda parameters: optim.SGD(parameters, lr=0.1, momentum=0.9, dampening=0.3, weight_decay=0.1))
    for _ in range(earlier_steps):
        step(torch.randn(2, 4))
    assert_trains(step, tmp_path, verify=True)


@pytest.mark.skipif(torch.__version__ < "2.14", reason="the second derivative of a convolution takes only static sizes")
def test_a_gradient_penalty_through_norms_and_groups(tmp_path):
    class Penalized(Step):
        def loss(self, x):
            x = x.clone().requires_grad_()
            [slopes] = torch.autograd.grad(self.model(x).sin().sum(), x, create_graph=True)
            return slopes.square().mean()

    norms = nn.BatchNorm1d(4), nn.GroupNorm(2, 4), nn.BatchNorm1d(4).eval(), nn.InstanceNorm1d(4, affine=True)
    layers = nn.Conv1d(4, 4, 2, groups=2), *norms, nn.ConvTranspose1d(4, 2, 2, groups=2)
    step = Penalized(sgd, nn.Sequential(*layers))
    runner = assert_trains(step, tmp_path, (4, 9), (2, 5))
    torch.testing.assert_close(runner.state["model.1.running_var"], norms[0].running_var)


class NeverZeroes(Step):
    def forward(self, x):
        (loss := self.loss(x)).backward()
        nn.utils.clip_grad_norm_(self.parameters(), 0.3)
        self.optimizer.step()
        return loss.detach()


class ZeroesLast(NeverZeroes):
    def forward(self, x):
        loss = super().forward(x)
        self.optimizer.zero_grad()
        return loss


class StepsEverySecondCall(Step):
    def __init__(self, optimizer):
        super().__init__(optimizer)
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        (loss := self.loss(x)).backward()
        self.calls += 1
        if self.calls % 2 == 0:
            self.optimizer.step()
            self.optimizer.zero_grad()
        return loss.detach()


class Penalized(Step):
    def loss(self, x):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(self.model(x).sum(), x, create_graph=True)
        return (slope.norm(dim=1) - 1).square().mean()


class WithClosure(Step):
    def forward(self, x):
        def closure():
            self.optimizer.zero_grad(set_to_none=False)
            (loss := self.loss(x)).backward()
            return loss

        return self.optimizer.step(closure).detach()


class JoinsATuple(Step):
    def loss(self, x):
        y = self.model(x)
        return (torch.cat((-y[:, 1:], y[:, :1]), 1) * y).mean()


class UpdatesByHand(Step):
    def forward(self, x):
        (loss := self.loss(x)).backward()
        for weight in self.parameters():
            weight.data -= 0.1 * weight.grad.data
            weight.grad.data.zero_()
        return loss.detach()


class AssignsData(Step):
    def forward(self, x):
        (loss := self.loss(x)).backward()
        for weight in self.parameters():
            weight.data = weight.data - 0.1 * weight.grad
            weight.grad = None
        return loss.detach()


class FillsABlank(Step):
    def loss(self, x):
        y, blank = self.model(x), x.new_zeros(x.shape[0], 6)
        blank[:, :3] = y
        blank.narrow(1, 3, 3).add_(y.cos())
        return blank.sin().mean() + y.mean()


@pytest.mark.parametrize(
    "kind",
    [
        UpdatesByHand,
        AssignsData,
        FillsABlank,
        NeverZeroes,
        ZeroesLast,
        StepsEverySecondCall,
        Penalized,
        WithClosure,
        JoinsATuple,
    ],
)
@pytest.mark.parametrize("has_gradients", [False, True])
def test_ways_to_write_a_step(kind, has_gradients, tmp_path):
    step = kind(optim.Adam if kind is StepsEverySecondCall else sgd)
    if has_gradients:
        step.loss(torch.randn(2, 4)).backward()
    assert_trains(step, tmp_path, verify=True)


class Branches(Step):
    def loss(self, x):
        y = self.model(x)
        doubled = y * 2
        return (doubled if x.abs().sum() > 0.1 else y).mean() + y.sin().mean()


def test_a_branch_that_gradients_flow_through_is_required(tmp_path):
    runner = assert_trains(Branches(sgd), tmp_path)
    with pytest.raises(exporter.InvalidInputError, match="requires"):
        runner(torch.zeros(2, 4))


class Scheduled(Step):
    def __init__(self, optimizer):
        super().__init__(optimizer)
        self.scheduler = optim.lr_scheduler.StepLR(self.optimizer, 100)

    def forward(self, x):
        loss = super().forward(x)
        self.scheduler.step()
        return loss


class Counts(Step):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


@pytest.mark.parametrize(("kind", "line"), [(Scheduled, r"self.scheduler.step\(\)"), (Counts, r"self.calls \+= 1")])
def test_a_python_counter_is_refused_with_its_line(kind, line, tmp_path):
    step = kind(sgd)
    with pytest.raises(exporter.CaptureError, match=rf"(?s)in Python\n +at \S+ {line}.*lr=torch.tensor"):
        exported(step, tmp_path, verify=False)
    assert not step.optimizer.state and not getattr(step, "calls", 0)


class Decays(Step):
    def forward(self, x):
        self.optimizer.param_groups[0]["lr"].mul_(0.5)
        return super().forward(x)


@pytest.mark.parametrize("kind", [optim.SGD, optim.AdamW])
def test_a_learning_rate_in_a_tensor(kind, tmp_path):
    runner = assert_trains(Decays(lambda parameters: kind(parameters, lr=torch.tensor(0.1))), tmp_path)
    assert runner.state["optimizer.param_groups.0.lr"] == torch.tensor(0.1) / 32


def test_a_function_trains_what_it_closes_over(tmp_path):
    model = nn.Linear(4, 2)
    optimizer = optim.Adam(model.parameters())

    def step(x):
        optimizer.zero_grad()
        (loss := F.mse_loss(model(x), x[:, :2])).backward()
        optimizer.step()
        return loss.item()

    holder = nn.Module()
    holder.forward = step
    for runner in [exported(step, tmp_path), exported(holder, tmp_path)]:
        assert not optimizer.state and model.weight.grad is None
        assert "optimizer.state.model.weight.exp_avg" in runner.state
    for x in torch.randn(3, 2, 4):
        assert runner(x) == pytest.approx(step(x), rel=1e-5)


def test_a_saliency_map_has_no_state(tmp_path):
    model = nn.Linear(4, 2).eval()

    def saliency(x):
        x = x.detach().requires_grad_()
        model(x).tanh().sum().backward()
        return x.grad

    assert not exported(saliency, tmp_path).state
    assert model.weight.grad is None


class Recurrent(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        steps, state = self.layer(x)
        return steps.mean() + state[-1].mean()


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.LSTM(4, 3, batch_first=True, bidirectional=True),
        lambda: nn.GRU(4, 3, 2, bias=False),
        lambda: nn.RNN(4, 3, nonlinearity="relu"),
    ],
)
def test_a_recurrent_layer_trains_at_any_length(layer, tmp_path):
    step = Step(sgd, Recurrent(layer()))
    shapes = [{0: "n", 1: "t"}]
    exporter.export(step, (torch.randn(3, 5, 4),), tmp_path / "step.onnx", dynamic_shapes=shapes, verify=False)
    runner = exporter.load(tmp_path / "step.onnx", "cpu")
    for x in [torch.randn(2, 7, 4), torch.randn(1, 1, 4), torch.randn(4, 2, 4)]:
        torch.testing.assert_close(runner(x), step(x))
    for name, parameter in step.named_parameters():
        torch.testing.assert_close(runner.state[name], parameter.detach())


@pytest.mark.parametrize("left", [(4,), (3, 4), (2, 1, 3, 4)])
@pytest.mark.parametrize("right", [(4,), (4, 2), (5, 4, 2)])
def test_the_products_for_an_older_torch_are_matmul(left, right):
    left, right = torch.randn(left), torch.randn(right)
    torch.testing.assert_close(PRODUCTS[torch.matmul](None, left, right), left @ right)


def test_image_layers_take_any_batch(tmp_path):
    layers = nn.Conv2d(2, 4, 3), nn.InstanceNorm2d(4, affine=True), nn.Upsample(scale_factor=2), nn.BatchNorm2d(4)
    assert_trains(Step(sgd, nn.Sequential(*layers)), tmp_path, (2, 5, 5))


class Transcribes(Step):
    def loss(self, x):
        frames, count = self.model(x).log_softmax(-1), x.shape[0]
        return F.ctc_loss(
            frames,
            torch.tensor([[1, 1, 2], [2, 1, 0]]),
            count - torch.arange(2),
            torch.tensor([3, 1]),
            zero_infinity=True,
        )


def test_ctc_loss_trains_at_any_length(tmp_path):
    assert_trains(Transcribes(sgd), tmp_path, (2, 4), batches=(6, 3, 4, 9))


def test_training_resumes_from_a_state_that_is_set(tmp_path):
    step, x = Step(lambda parameters: optim.Adam(parameters, lr=torch.tensor(0.1))), torch.randn(2, 4)
    first, second = exported(step, tmp_path, verify=False), exporter.load(tmp_path / "step.onnx", "cpu")
    first(x)
    second.state = first.state
    assert [first(x), first(x)] == [second(x), second(x)]
    second.state = {"optimizer.param_groups.0.lr": 0.0}
    assert second(x) == second(x)
    for wrong in [{"lr": torch.tensor(0.1)}, {"model.0.bias": torch.zeros(2)}]:
        with pytest.raises(exporter.InvalidInputError, match="state"):
            second.state = wrong


def test_large_state_is_compared_at_a_sample_that_finds_a_fault(tmp_path, monkeypatch):
    monkeypatch.setattr("exporter.validation.trials._MOST_STATE", 1000)
    step, x, path = Step(sgd, nn.Linear(200, 100)), torch.randn(3, 200), tmp_path / "step.onnx"
    assert "2 large tensors of state were compared at 16384 values each" in str(
        exporter.export(step, (x,), path).report
    )
    step.model.weight.register_hook(lambda gradient: gradient * 1.1)
    with pytest.raises(exporter.ValidationError, match=r"weight"):
        exporter.validate(step, path, (x,))


def test_the_optimizer_is_left_as_it_was_while_another_thread_runs():
    model = nn.Linear(2, 1)
    optimizer, done = torch.optim.Adam(model.parameters()), threading.Event()

    def step(x):
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        optimizer.step()
        return loss.detach()

    def work():
        while not done.wait(0.001):
            pass

    (worker := threading.Thread(target=work)).start()
    try:
        exporter.export(step, (torch.randn(3, 2),))
    finally:
        done.set()
        worker.join()
    assert not optimizer.state
