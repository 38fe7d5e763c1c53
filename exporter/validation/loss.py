"""What quantizing cost: how far the file's outputs are from the original model's, in each output's own terms."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch

from exporter.capture.names import modules_of
from exporter.errors import ProviderError
from exporter.interface.caches import PRESENT
from exporter.passes.quantize.progress import tracked
from exporter.passes.quantize.quantizing import Quantization
from exporter.passes.quantize.text import LanguageModel, Tensors
from exporter.runtime.devices import gpu_of
from exporter.runtime.providers import choose_provider, cuda_obstacle
from exporter.runtime.runner import Runner
from exporter.runtime.session import Source
from exporter.text import counted
from exporter.validation.eager.running import Eager
from exporter.validation.inputs.call import Inputs
from onnx_ops.core.arguments import leaves

Pair = tuple[str, torch.Tensor, torch.Tensor]  # an output's name, the original's values and the file's

_ROWS, _SAMPLES = 8, 8  # of text, and of the user's calibration inputs


@dataclasses.dataclass(frozen=True)
class Loss:
    """Means over the output's vectors. A figure is None where it does not apply, or where no vector is finite."""

    output: str
    kl: float | None = None  # of the file's distribution from the original's
    same_top: float | None = None
    cosine: float | None = None

    def __str__(self) -> str:
        if self.kl is not None:
            return f"{self.output}: KL {self.kl:.3g}, the same top choice in {self.same_top:.1%}"
        return f"{self.output}: " + ("not finite" if self.cosine is None else f"cosine {self.cosine:.5f}")


def measure_loss(
    function: Callable[..., object],
    source: Source,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    done: Quantization,
) -> tuple[str, list[Loss]]:
    """What it was measured on, and the loss in each floating-point output but a cache."""
    gpu = gpu_of([*modules_of(function).parameters(), *leaves([args, dict(kwargs)])])
    try:
        runner = Runner(source, choose_provider(done.target.validated_on, gpu))
    except ProviderError:
        if done.target.may_need_gpu and cuda_obstacle():
            return "", []
        raise
    if done.language_model is not None:
        text = done.language_model.sampled(_ROWS, seed=1)
        return f"{text.numel()} other tokens that the model sampled", _losses(
            _on_text(done.language_model, runner, text)
        )
    example, samples = Inputs.of(args, kwargs, runner.interface), done.given[:_SAMPLES]
    inputs = [
        example.replaced({name: sample[name].to(like.device) for name, like in example.tensors.items()})
        for sample in samples
    ]
    pairs = _on_inputs(Eager(function, runner.interface), runner, inputs or [example])
    return counted(len(samples), "calibration sample") if samples else "the example", _losses(pairs)


def _on_text(language_model: LanguageModel, runner: Runner, text: torch.Tensor) -> Iterator[Pair]:
    def run(inputs: Tensors) -> Tensors:
        return runner.run(
            {name: tensor for name, tensor in inputs.items() if name in runner.signature.slots}, warn=False
        )

    steps = zip(language_model.logits(text, language_model.eager), language_model.logits(text, run), strict=True)
    return (("logits", *step) for step in tracked(steps, "measuring the loss", text.shape[1]))


def _on_inputs(eager: Eager, runner: Runner, samples: Iterable[Inputs]) -> Iterator[Pair]:
    for inputs in samples:
        expected, actual = eager.run_example(inputs).values, runner.run(inputs.feeds(), warn=False)
        for name in (port.name for port in runner.interface.outputs if not port.name.startswith(PRESENT)):
            if actual[name].is_floating_point() and actual[name].numel():
                yield name, expected[1, name], actual[name].cpu()


def _losses(pairs: Iterable[Pair]) -> list[Loss]:
    figures = collections.defaultdict[str, list[dict[str, torch.Tensor]]](list)
    for name, expected, actual in pairs:
        figures[name] += [_figures(name, expected, actual)] if expected.shape == actual.shape else []
    losses = []
    for name, found in figures.items():
        means = {
            key: torch.cat([batch[key] for batch in found]).nanmean().item() for key in (found[0] if found else ())
        }
        losses.append(Loss(name, **means) if all(map(math.isfinite, means.values())) else Loss(name))
    return losses


def _figures(name: str, expected: torch.Tensor, actual: torch.Tensor) -> dict[str, torch.Tensor]:
    """For each vector: along the last axis, or all of an image's features."""
    width = expected[0].numel() if expected.ndim > 3 else expected.shape[-1] if expected.ndim else 1
    expected, actual = (
        tensor.double().reshape(-1, width if width > 1 else expected.numel()) for tensor in (expected, actual)
    )
    if "logits" not in name or expected.shape[-1] != width or width == 1:
        is_equal = (expected == actual).all(-1)  # zeros have no angle
        return {"cosine": torch.cosine_similarity(expected, actual, eps=1e-30).where(~is_equal, 1)}
    wanted, got = expected.log_softmax(-1), actual.log_softmax(-1)
    kl = (wanted.exp() * (wanted - got)).where(wanted != -math.inf, 0).sum(-1)
    return {"kl": kl, "same_top": (wanted.argmax(-1) == got.argmax(-1)).double()}
