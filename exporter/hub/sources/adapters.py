"""A PEFT adapter, merged into its base model."""

from __future__ import annotations

import collections
import os
import warnings
from collections.abc import Callable

import torch
from transformers import PreTrainedModel

from exporter.errors import InvalidInputError, ModelFileError
from exporter.hub.graphs.cached_graphs import check_same_logits
from exporter.hub.parts import Part
from exporter.hub.sources.checkpoints import Checkpoint, loading_errors
from exporter.hub.sources.file_names import ADAPTER_CONFIG

_TASKS = {
    "CAUSAL_LM": "text-generation",
    "SEQ_2_SEQ_LM": "text2text-generation",
    "SEQ_CLS": "text-classification",
    "TOKEN_CLS": "token-classification",
    "QUESTION_ANS": "question-answering",
    "FEATURE_EXTRACTION": "feature-extraction",
}
_HEADS = ("classifier.weight", "classifier.out_proj.weight", "score.weight")
_PREFIX = "base_model.model."


class Adapter:
    def __init__(self, checkpoint: Checkpoint) -> None:
        import peft

        self.checkpoint = checkpoint
        checkpoint.fetch(["adapter_model.*"])
        fields = checkpoint.read(ADAPTER_CONFIG)
        self.task = _TASKS.get(fields.get("task_type") or "")
        self.base = self._base(fields.get("base_model_name_or_path"), fields.get("revision"))
        if not any(checkpoint.folder.glob("adapter_model.*")):
            raise ModelFileError(f"the adapter {checkpoint.name} has no adapter_model.safetensors")
        with loading_errors(checkpoint.name):
            self._config = peft.PeftConfig.from_pretrained(str(checkpoint.folder))
            self._weights = peft.load_peft_weights(str(checkpoint.folder), device="cpu")
        if self._config.is_prompt_learning or self._config.is_adaption_prompt:
            raise InvalidInputError(
                f"{checkpoint.name} is a {fields['peft_type']} adapter, which adds tokens and changes no weights, so "
                "it cannot be merged; return the PeftModel from a function, and export that as file.py:function"
            )

    @property
    def label_count(self) -> int | None:
        """Of the classifier that it brings. Its config does not say."""
        heads = (self._weights.get(_PREFIX + head) for head in _HEADS)
        return next((len(weight) for weight in heads if weight is not None), None)

    def supplies(self, parameter: str) -> bool:
        return _PREFIX + parameter in self._weights

    @torch.no_grad()
    def merged_into(self, model: PreTrainedModel, example_of: Callable[[PreTrainedModel], Part]) -> PreTrainedModel:
        """Validation sees only the merged model, so that is compared here with PEFT's own."""
        import peft

        with loading_errors(f"the adapter {self.checkpoint.name} onto {self.base.name}"), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # what matters of them is raised below
            self._resize_vocabulary(model)
            example = example_of(model)
            adapted = peft.PeftModel.from_pretrained(model, str(self.checkpoint.folder), config=self._config).eval()
            loaded = peft.set_peft_model_state_dict(adapted, self._weights)  # for its list of keys
            expected = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
            if odd := [*loaded.unexpected_keys, *(name for name in expected if name not in self._weights)]:
                raise ValueError(f"their weights do not match, as {odd[0]} shows; --task chooses the base's class")
            before = example.results()
            _untie_adapted_weights(model)
            merged = adapted.merge_and_unload(safe_merge=True).eval().requires_grad_(True)
            for got, wanted in zip(example.results(), before, strict=True):
                check_same_logits(got, wanted, torch.float32, "once merged, it gives other results than PeftModel")
            return merged

    def _resize_vocabulary(self, model: PreTrainedModel) -> None:
        """An adapter that was trained with new tokens brings the whole table."""
        try:
            table = model.get_input_embeddings()
        except NotImplementedError:
            return
        if not isinstance(table, torch.nn.Embedding):
            return
        name = next(name for name, module in model.named_modules() if module is table)
        for key in (f"{_PREFIX}{name}.weight", f"{_PREFIX}{name}.base_layer.weight"):
            if key in self._weights and len(self._weights[key]) != table.num_embeddings:
                model.resize_token_embeddings(len(self._weights[key]), mean_resizing=False)

    def _base(self, name: str | None, revision: str | None) -> Checkpoint:
        advice = f"set base_model_name_or_path in its {ADAPTER_CONFIG} to the model that it was trained on"
        if not name:
            raise InvalidInputError(f"the adapter {self.checkpoint.name} names no base model; {advice}")
        nearby = (name, self.checkpoint.folder / name, self.checkpoint.folder.absolute().parent / name)
        try:
            return Checkpoint.open(next((os.fspath(path) for path in nearby if os.path.isdir(path)), name), revision)
        except InvalidInputError as error:
            raise InvalidInputError(
                f"cannot find the base of the adapter {self.checkpoint.name}: {error}; {advice}"
            ) from error


def _untie_adapted_weights(model: PreTrainedModel) -> None:
    """Merging adds to a weight in place, and so would change a tied embedding or a replicated layer too."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    uses = collections.Counter(weight.data_ptr() for _, weight in model.named_parameters(remove_duplicate=False))
    for layer in (module.get_base_layer() for module in model.modules() if isinstance(module, BaseTunerLayer)):
        for name, weight in list(layer.named_parameters(recurse=False)):
            if uses[weight.data_ptr()] > 1:
                uses[weight.data_ptr()] -= 1
                layer.register_parameter(name, torch.nn.Parameter(weight.clone()))
