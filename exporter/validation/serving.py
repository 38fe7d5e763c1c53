"""Validating a serving file. It decodes step by step as a server has it do, and eager PyTorch reads each row whole."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import onnx_ir as ir
import torch

from exporter.cuda.placement import placement
from exporter.errors import ProviderError, ValidationError
from exporter.graph.matching import attribute, dims_of
from exporter.interface.caches import PAST, as_past
from exporter.interface.metadata import Interface, Port
from exporter.passes.serving.rewriting import CONTEXT_LENGTH_KEY
from exporter.passes.target import Target
from exporter.runtime.devices import gpu_of
from exporter.runtime.providers import choose_provider, cuda_obstacle
from exporter.runtime.runner import Runner
from exporter.runtime.session import Source
from exporter.validation.eager.running import Eager
from exporter.validation.inputs.call import Inputs
from exporter.validation.reference import Reference
from exporter.validation.report import Trial, ValidationReport
from exporter.validation.tolerance.comparison import Tolerance

Tensors = dict[str, torch.Tensor]

_INTERFACE = Interface((Port("tokens"), Port("mask"), Port("ends")), (Port("logits"),))
_WIDEST_WINDOW = 1024  # that a trial goes past


@dataclasses.dataclass(frozen=True)
class _Conversation:
    prompts: tuple[int, ...]  # the length of each row's
    turns: tuple[int, ...]  # the number of new tokens in each later call
    padded_on_left: bool = True

    @property
    def ends(self) -> list[int]:
        return list(itertools.accumulate([max(self.prompts), *self.turns]))

    def inputs(self, vocabulary: int, device: torch.device) -> Inputs:
        shape = len(self.prompts), self.ends[-1]
        generator = torch.Generator().manual_seed(shape[1])
        tokens = torch.randint(vocabulary, shape, generator=generator, device="cpu").to(device)
        prompt = torch.arange(max(self.prompts), device=device) < tokens.new_tensor(self.prompts)[:, None]
        mask = torch.ones_like(tokens)
        mask[:, : self.ends[0]] = prompt.flip(1) if self.padded_on_left else prompt
        return Inputs.of((tokens, mask, tokens.new_tensor(self.ends)), {}, _INTERFACE)


def verify_serving(
    step: Callable[..., Any], model: ir.Model, source: Source, example: Mapping[str, torch.Tensor], target: Target
) -> ValidationReport:
    """`step` is the eager decoder that `model` was made from, and `example` its inputs."""
    empty = {name: tensor[:1, :, :0] for name, tensor in example.items() if name.startswith(PAST)}
    device = next(iter(empty.values())).device
    try:
        server = _Server(source, choose_provider(target.validated_on, gpu_of(empty.values())), empty)
    except ProviderError:
        if target.may_need_gpu and cuda_obstacle() and placement(model).loads:
            return ValidationReport("not run", notes=(f"only CUDA can run this file, and {cuda_obstacle()}",))
        raise
    eager = Eager(_EachRowAlone(step, empty, "position_ids" in example), _INTERFACE)
    vocabulary = next(dims_of(output)[-1] for output in model.graph.outputs if output.name == "logits")
    assert isinstance(vocabulary, int)
    trials = []
    for conversation in _conversations(model):
        inputs = conversation.inputs(vocabulary, device)
        checks = Reference(eager, inputs, eager.run_example(inputs), Tolerance()).check(server)
        sizes = {"batch_size": len(conversation.prompts), "total_sequence_length": conversation.ends[-1]}
        trials.append(Trial(sizes, tuple(checks)))
        if trials[-1].failures:
            report = ValidationReport("failed", server.provider, tuple(trials))
            raise ValidationError(str(report), report)
    return ValidationReport("passed", server.provider, tuple(trials))


def _conversations(model: ir.Model) -> list[_Conversation]:
    windows = {attribute(node, "local_window_size", 0) for node in model.graph}
    longest = max([30, *(window for window in windows if window <= _WIDEST_WINDOW)])
    wanted = [
        _Conversation((1,), (1, 1)),
        _Conversation((7, 2, 4), (1, 1)),
        _Conversation((3, 6), (1,), padded_on_left=False),
        _Conversation((longest + 2,), (3, 1)),
    ]
    return [
        conversation
        for conversation in wanted
        if conversation.ends[-1] <= int(model.metadata_props[CONTEXT_LENGTH_KEY])
    ]


class _Server(Runner):
    """Plays a conversation. The cache is checked by the logits of the calls that read it."""

    def __init__(self, source: Source, provider: str, empty: Tensors) -> None:
        super().__init__(source, provider)
        self._empty = empty

    def run(self, feeds: Mapping[str, Any], *, warn: bool = True) -> Tensors:
        tokens, mask, logits = feeds["tokens"], feeds["mask"], []
        cache = {name: tensor.expand(len(tokens), -1, -1, -1) for name, tensor in self._empty.items()}
        for start, end in itertools.pairwise([0, *feeds["ends"].tolist()]):
            outputs = super().run({"input_ids": tokens[:, start:end], "attention_mask": mask[:, :end], **cache})
            cache = as_past(outputs)
            logits.append(outputs["logits"])
        return {"logits": torch.cat(logits, 1)}


class _EachRowAlone(torch.nn.Module):
    """The logits of the same conversation, from one call for each row, without padding or a cache."""

    def __init__(self, step: Callable[..., Tensors], empty: Tensors, takes_positions: bool) -> None:
        super().__init__()
        self.step, self._empty, self._takes_positions = step, empty, takes_positions

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        rows = []
        for row, is_token in zip(tokens, mask.bool(), strict=True):
            ids = row[is_token][None]
            inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), **self._empty}
            if self._takes_positions:
                inputs["position_ids"] = torch.arange(ids.shape[1], device=ids.device)[None]
            rows.append(self.step(**inputs)["logits"][0, is_token.cumsum(0)[ends - 1] - 1])
        return torch.stack(rows)
