"""Text for a language model's calibration, which the model samples itself."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping

import onnx_ir as ir
import torch

from exporter.graph.matching import dims_of
from exporter.interface.caches import PAST, PRESENT, as_past
from exporter.isolation.randomness import private_randomness
from exporter.passes.quantize.progress import tracked
from exporter.passes.serving.rewriting import context_length_of

Tensors = dict[str, torch.Tensor]

_LENGTH = 128
_ROWS_AT_ONCE = 32  # a step costs little more for many rows than for one, but their cache takes memory
_TEXT_INPUTS = ("input_ids", "attention_mask", "position_ids")


@dataclasses.dataclass(frozen=True)
class LanguageModel:
    """One decoding step with a cache, as the hub's decoders are exported."""

    step: Callable[..., Mapping[str, torch.Tensor]]
    names: tuple[str, ...]  # of the inputs that it takes beside its cache
    empty_cache: Tensors  # of one row
    vocabulary: int

    @classmethod
    def of(cls, step: Callable[..., Tensors], example: Mapping[str, object], graph: ir.Graph) -> LanguageModel | None:
        inputs = {str(value.name): dims_of(value) for value in graph.inputs}
        logits = next((dims_of(value) for value in graph.outputs if value.name == "logits"), ())
        names = tuple(name for name in example if not name.startswith(PAST))
        cache = {name: past for name, past in example.items() if name not in names and isinstance(past, torch.Tensor)}
        if not cache or not logits or "input_ids" not in names or not {*names} <= {*_TEXT_INPUTS}:
            return None
        if not {*cache} <= {*inputs} or any(isinstance(dim, int) for dim in inputs["input_ids"]):
            return None
        if not any(str(value.name).startswith(PRESENT) for value in graph.outputs):
            return None
        empty = {
            name: tensor.new_zeros([1, *(dim if isinstance(dim, int) else 0 for dim in inputs[name][1:])])
            for name, tensor in cache.items()
        }
        return cls(step, names, empty, logits[-1]) if isinstance(logits[-1], int) else None

    def inputs(self, tokens: torch.Tensor, cache: Tensors | None = None, cached: int = 0) -> Tensors:
        rows, length = tokens.shape
        mask = tokens.new_ones(rows, cached + length)
        positions = torch.arange(cached, cached + length, device=tokens.device).repeat(rows, 1)
        given = dict(zip(_TEXT_INPUTS, (tokens, mask, positions), strict=True))
        cache = cache or {name: tensor.repeat_interleave(rows, 0) for name, tensor in self.empty_cache.items()}
        return {name: given[name] for name in self.names} | cache

    def sampled(self, rows: int, seed: int, length: int = _LENGTH) -> torch.Tensor:
        """Each row starts with a token of its own, which spreads the topics."""
        generator, length = torch.Generator().manual_seed(seed), min(length, context_length_of(self.step))
        tokens = torch.randint(self.vocabulary, (rows, length), generator=generator, device="cpu")
        steps = (
            (batch, at, logits)
            for batch in tokens.split(_ROWS_AT_ONCE)
            for at, logits in enumerate(self.logits(batch[:, :-1], self.eager), 1)
        )
        for batch, at, logits in tracked(steps, "sampling text", -(-rows // _ROWS_AT_ONCE) * (length - 1)):
            totals = logits.softmax(-1).cumsum(-1)  # several times quicker than torch.multinomial
            drawn = torch.searchsorted(
                totals, torch.rand(len(batch), 1, generator=generator, device="cpu") * totals[:, -1:]
            )
            batch[:, at] = drawn[:, 0].clamp(max=self.vocabulary - 1)
        return tokens

    def logits(self, tokens: torch.Tensor, run: Callable[[Tensors], Tensors]) -> Iterator[torch.Tensor]:
        """After each token in turn. A token is read only when its turn comes."""
        cache = None
        for at in range(tokens.shape[1]):
            outputs = run(self.inputs(tokens[:, at : at + 1], cache, at))
            cache = as_past(outputs)
            yield outputs["logits"][:, -1].float().cpu()

    def eager(self, inputs: Tensors) -> Tensors:
        device = next(iter(self.empty_cache.values())).device
        with torch.no_grad(), private_randomness():
            return dict(self.step(**{name: tensor.to(device) for name, tensor in inputs.items()}))
