"""Exported graphs as a model of transformers, so that its own `generate` drives them."""

from __future__ import annotations

import types
from typing import Any

import torch
import transformers
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutputWithPast
from transformers.models.whisper.generation_whisper import WhisperGenerationMixin

from exporter.generation.decoding import Generator, GraphCache, Tensors
from exporter.hub.graphs.layouts import cache_restart_length


class SessionModel(transformers.PreTrainedModel, transformers.GenerationMixin):
    """It has no weights. Tokens and logits are on the CPU, and the cache is wherever the session is."""

    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, graphs: Generator, config: transformers.PreTrainedConfig) -> None:
        super().__init__(transformers.PreTrainedConfig())  # with the real one, it would look for attention kernels
        self.config, self.graphs = config, graphs
        self.config.is_encoder_decoder = graphs.encoder is not None
        self.generation_config = transformers.GenerationConfig(use_cache=graphs.has_cache)
        self._encoder, self._restarts_after = None, cache_restart_length(config)
        if graphs.encoder is not None:
            self._encoder = _Encoder(graphs)
            self.main_input_name = graphs.encoder.interface.inputs[0].name

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False  # `forward` makes its own

    def _validate_model_kwargs(self, model_kwargs: object) -> None:
        """The graphs check their own inputs, which no signature here lists."""

    def get_encoder(self, *_: object) -> _Encoder | None:
        return self._encoder

    def prepare_inputs_for_generation(self, input_ids: torch.Tensor, **kwargs: Any) -> dict[str, Any]:
        cache, limit = kwargs.get("cache"), self._restarts_after
        if cache is not None and limit is not None and cache.length <= limit < input_ids.shape[1]:
            kwargs |= {"cache": None, "next_sequence_length": None}
        return super().prepare_inputs_for_generation(input_ids, **kwargs)

    def forward(
        self,
        input_ids: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        decoder_input_ids: torch.Tensor | None = None,
        encoder_outputs: Tensors | None = None,
        cache: GraphCache | None = None,
        image_features: torch.Tensor | None = None,  # for each row, padded to one length
        image_mask: torch.Tensor | None = None,
        **_: object,
    ) -> CausalLMOutputWithPast:
        if self.config.is_encoder_decoder:
            input_ids, attention_mask = decoder_input_ids, None
        assert input_ids is not None
        images = None
        if cache is None:
            cache = self.graphs.start(len(input_ids), _Encoder.context_in(encoder_outputs or {}))
            images = None if image_features is None else image_features[image_mask]
        logits = self.graphs.step(cache, input_ids, attention_mask, images)
        return CausalLMOutputWithPast(logits=logits, cache=cache if self.graphs.has_cache else None)


class WhisperSessionModel(WhisperGenerationMixin, SessionModel):
    """With Whisper's own handling of long audio, timestamps, languages and tasks."""

    def __init__(self, graphs: Generator, config: transformers.PreTrainedConfig) -> None:
        super().__init__(graphs, config)
        first, second = (types.SimpleNamespace(stride=(stride,)) for stride in (1, 2))
        self.model = types.SimpleNamespace(encoder=types.SimpleNamespace(conv1=first, conv2=second))

    def forward(self, input_features: torch.Tensor | None = None, **inputs: object) -> CausalLMOutputWithPast:  # type: ignore[override]
        if input_features is not None and self._encoder is not None:  # to detect the language
            inputs["encoder_outputs"] = self._encoder(input_features=input_features)
        return super().forward(**inputs)  # type: ignore[arg-type]


class _Encoder(torch.nn.Module):
    """It remembers its last result, which Whisper asks for twice."""

    def __init__(self, graphs: Generator) -> None:
        super().__init__()
        self._graphs = graphs
        self._inputs: Tensors = {}
        self._context: Tensors = {}

    def forward(self, **kwargs: object) -> BaseModelOutput:
        assert self._graphs.encoder is not None
        names = self._graphs.encoder.signature.slots
        inputs = {name: tensor for name, tensor in kwargs.items() if name in names and isinstance(tensor, torch.Tensor)}
        if inputs.keys() != self._inputs.keys() or not all(
            tensor.equal(self._inputs[name]) for name, tensor in inputs.items()
        ):
            self._inputs, self._context = inputs, self._graphs.encode(inputs)
        output = BaseModelOutput(last_hidden_state=self._context["encoder_hidden_states"])
        for name, tensor in self._context.items():  # as fields of the output, `generate` repeats them for each beam
            output[name] = tensor
        return output

    @staticmethod
    def context_in(output: Tensors) -> Tensors:
        return {name: tensor for name, tensor in output.items() if name != "last_hidden_state"}
