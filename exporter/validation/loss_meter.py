"""Measuring a lossy file on inputs that mean something, and that its weights were not fitted to."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence

import onnx_ir as ir
import torch

from exporter.errors import ProviderError
from exporter.graph.matching import dims_of
from exporter.interface.caches import PRESENT
from exporter.interface.metadata import Interface
from exporter.passes.precision.roles import is_lookup
from exporter.passes.quantize.samples import in_dtypes_of
from exporter.passes.quantize.text import LanguageModel, Tensors
from exporter.passes.serving.rewriting import CONTEXT_LENGTH_KEY
from exporter.passes.target import Target
from exporter.runtime.providers import choose_provider
from exporter.validation.eager.running import Eager
from exporter.validation.inputs.call import Inputs
from exporter.validation.loss import Loss, Pair, losses_of
from exporter.validation.precision import faithful_runner

Run = Callable[[Mapping[str, object]], Tensors]
Comparison = Callable[[Run], Iterator[Pair]]

_MOST_LOGITS = 1 << 26  # of the original, which are kept for every file that is tried


@dataclasses.dataclass(frozen=True)
class Measurement:
    measured_on: str = ""
    losses: Sequence[Loss] = ()  # for each output, on whichever kind of input it is worst


class LossMeter:
    """Runs the original once on each input, and then any number of files."""

    def __init__(self, function: Callable[..., object], graph: ir.Model, target: Target) -> None:
        """`graph` is the model before any loss."""
        self.interface, self._graph, self._target = Interface.of(graph), graph, target
        self.is_serving = CONTEXT_LENGTH_KEY in graph.metadata_props
        self._eager = Eager(function, self.interface)
        self._vocabularies = {dims_of(node.inputs[0])[0] for node in graph.graph.all_nodes() if is_lookup(node)}
        self._kinds: dict[str, list[Comparison]] = {}
        self._gpu = self._eager.gpu(())

    def add_inputs(self, kind: str, calls: Sequence[Inputs]) -> None:
        for inputs in calls:
            outcome = self._eager.run_example(inputs)
            names = (port.name for port in self.interface.outputs if not port.name.startswith(PRESENT))
            keys = ((1, name) for name in names if (1, name) in outcome.values and (1, name) not in outcome.random)
            expected = {key[1]: outcome.values[key] for key in keys if outcome.values[key].numel()}
            self._kinds.setdefault(kind, []).append(_on_inputs(inputs, expected))

    def add_sampled_text(self, language_model: LanguageModel, rows: int, length: int) -> None:
        rows = max(1, min(rows, _MOST_LOGITS // (length * language_model.vocabulary)))
        text = language_model.sampled(rows, seed=1, length=length)
        self.add_text(f"{text.numel()} other tokens that the model sampled", language_model, [text])

    def add_text(self, kind: str, language_model: LanguageModel, passages: Sequence[torch.Tensor]) -> None:
        room = _MOST_LOGITS // language_model.vocabulary // max(1, len(passages))
        for tokens in passages:
            self._kinds.setdefault(kind, []).append(_on_text(language_model, tokens[:, : max(1, room // len(tokens))]))

    def measure(self, model: ir.Model) -> Measurement:
        provider = choose_provider(self._target.validated_on, self._gpu)
        try:
            runner = faithful_runner(model, provider)
        except ProviderError:
            if _loads(self._graph, provider):
                raise
            return Measurement()  # as with an op of the user's own; validation says why

        def run(feeds: Mapping[str, object]) -> Tensors:
            return runner.run(in_dtypes_of(runner.signature, feeds), warn=False)

        worst: dict[str, Loss] = {}
        for comparisons in self._kinds.values():
            for loss in losses_of((pair for compare in comparisons for pair in compare(run)), self._vocabularies):
                worst[loss.output] = max(worst.get(loss.output, loss), loss, key=lambda found: found.spent)
        return Measurement(" and ".join(self._kinds), list(worst.values()))


def _loads(model: ir.Model, provider: str) -> bool:
    try:
        faithful_runner(model, provider)
    except ProviderError:
        return False
    return True


def _on_inputs(inputs: Inputs, expected: Tensors) -> Comparison:
    def compare(run: Run) -> Iterator[Pair]:
        actual = run(inputs.feeds())
        return ((name, values, actual[name].cpu()) for name, values in expected.items())

    return compare


def _on_text(language_model: LanguageModel, tokens: torch.Tensor) -> Comparison:
    """A token at a time, as a server would feed it, so that the cache is read too."""
    expected = list(language_model.logits(tokens, language_model.eager))
    return lambda run: (("logits", *step) for step in zip(expected, language_model.logits(tokens, run), strict=True))
