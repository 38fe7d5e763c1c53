"""Whole models at full size with random weights: the zoo, guards, loops, generation, int4 and training."""

from __future__ import annotations

import functools
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F

import exporter
from exporter.generation.decoding import Generator
from exporter.runtime.live_placement import live_placement
from models import zoo
from scripts.gpu_report.case import Case, Failure, Figures, moved, require, validated
from tests.exporter.decoders import export_step

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
NEW_TOKENS = 16


def cases() -> Iterator[Case]:
    for dtype, name in itertools.product(DTYPES, zoo.ZOO):
        yield Case("zoo", f"{name} {dtype}", functools.partial(_zoo, name, DTYPES[dtype]))
    yield Case("features", "a guard on a size raises", _guard_on_a_size)
    yield Case("features", "a guard on a value raises", _guard_on_a_value)
    yield Case("features", "a loop and a branch", _loop)
    yield Case("features", "an example of zeros for a small table", _small_table)
    yield Case("features", "the last GPU", _last_gpu)
    yield Case("features", "generation with a cache", functools.partial(_generation, serving=False))
    yield Case("features", "generation from a serving file", functools.partial(_generation, serving=True))
    yield Case("features", "int4", _int4)
    for name in ("minilm", "resnet50"):
        yield Case("features", f"a training step of {name}", functools.partial(_training_step, name))


def example_on(device: str, name: str, dtype: torch.dtype = torch.float32, **options: int) -> zoo.Example:
    example = zoo.load(name, pretrained=False, dtype=dtype, **options)
    return zoo.Example(example.model.to(device), moved(example.kwargs, device), example.dynamic_shapes)


def _zoo(name: str, dtype: torch.dtype, provider: str) -> Figures:
    example = example_on(provider, name, dtype)
    exported = exporter.export(
        example.model, kwargs=example.kwargs, dynamic_shapes=example.dynamic_shapes, target=provider
    )
    figures = validated(exported, provider)
    predicted = exporter.placement(exported.model).copies if provider == "cuda" else 0
    real = live_placement(exported.model, provider).copies
    require(real == predicted, f"{real} copies, and {predicted} were predicted")
    return {**figures, "copies": real}


def _require_refusal(exported: exporter.ExportedModel, *args: torch.Tensor) -> None:
    try:
        exported(*args)
    except exporter.InvalidInputError as error:
        require("requires" in str(error), f"it raised something else: {error}")
    else:
        raise Failure("the file answered")


def _guard_on_a_size(provider: str) -> Figures:
    table = torch.randn(8, 4, device=provider)
    exported = exporter.export(
        lambda x: x + F.embedding(torch.arange(x.shape[0], device=x.device), table),
        (torch.randn(5, 4, device=provider),),
        dynamic_shapes=[{0: "length"}],
        target=provider,
    )
    try:
        exported(torch.randn(9, 4, device=provider))
    except exporter.OnnxOpsError:
        return validated(exported, provider)
    raise Failure("the file answered past the end of its table")


def _guard_on_a_value(provider: str) -> Figures:
    def model(x: torch.Tensor) -> torch.Tensor:
        return x * {True: 2, False: "no number"}[bool(x.sum() > 0)]

    exported = exporter.export(model, (torch.ones(3, device=provider),), target=provider)
    _require_refusal(exported, -torch.ones(3, device=provider))
    return validated(exported, provider)


def _loop(provider: str) -> Figures:
    def model(x: torch.Tensor) -> torch.Tensor:
        state = x[0]
        for row in range(x.shape[0]):
            state = (state + x[row]).tanh() if x[row].sum() > 0 else state * x[row]
        return state

    example = (torch.randn(6, 8, device=provider),)
    return validated(exporter.export(model, example, dynamic_shapes=[{0: "steps"}], target=provider), provider)


def _small_table(provider: str) -> Figures:
    table, ids = torch.randn(3, 4, device=provider), torch.zeros(2, 5, dtype=torch.long, device=provider)
    return validated(exporter.export(lambda ids: table[ids + 1], (ids,), target=provider), provider)


def _last_gpu(provider: str) -> Figures:
    device = f"cuda:{torch.cuda.device_count() - 1}" if provider == "cuda" else "cpu"
    example = example_on(device, "minilm")
    exported = exporter.export(
        example.model, kwargs=example.kwargs, dynamic_shapes=example.dynamic_shapes, target=provider
    )
    require(provider == "cpu" or torch.cuda.current_device() == 0, "the export changed the current device")
    return {**validated(exported, provider), "device": device}


@torch.no_grad()
def _generation(provider: str, *, serving: bool) -> Figures:
    """Eager reads the file's tokens, as random weights leave near ties among the likeliest."""
    dtype = torch.float16 if provider == "cuda" else torch.float32  # CUDA's GroupQueryAttention has no float32
    model, prompt = example_on(provider, "smollm2", dtype).model, torch.tensor([[5, 9, 17, 33]])
    with tempfile.TemporaryDirectory() as folder:
        exported = export_step(model, path := Path(folder, "model.onnx"), target=provider, serving=serving)
        tokens = torch.stack(list(Generator(path, provider).tokens(prompt, NEW_TOKENS)), 1)
    logits = model(torch.cat([prompt, tokens[:, :-1]], 1).to(provider)).logits[0, -NEW_TOKENS:].float().cpu()
    shortfall = (logits.amax(1) - logits.gather(1, tokens.T)[:, 0]).max().item()
    require(shortfall <= 16 * torch.finfo(dtype).eps * logits.abs().max(), f"a token is {shortfall} below eager's best")
    return validated(exported, provider)


def _int4(provider: str) -> Figures:
    dtype = torch.float16 if provider == "cuda" else torch.float32
    model = example_on(provider, "smollm2", dtype, num_hidden_layers=4).model
    return validated(export_step(model, target=provider, serving=True, quantize="int4"), provider)


class _TrainingStep(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model, self.optimizer = model, torch.optim.SGD(model.parameters(), lr=1e-4)

    def forward(self, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        loss = self.model(**inputs)[0][..., 0].square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.detach()


def _training_step(name: str, provider: str) -> Figures:
    example = example_on(provider, name)
    for module in example.model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):  # with the statistics of random weights, the first step diverges
            module.train()
    exported = exporter.export(_TrainingStep(example.model), kwargs={"inputs": example.kwargs}, target=provider)
    return validated(exported, provider)
