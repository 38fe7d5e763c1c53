import copy

import pytest
import torch
import transformers

import exporter
from exporter.interface import caches
from models import architectures

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # older versions have no other name

KEYS = [f"{layer}.{part}" for layer in range(2) for part in ("key", "value")]


class Step(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.model = architectures.build(name)
        self.eval()

    def forward(self, ids, past, **others):
        logits, cache, *_ = self.model(input_ids=ids, past_key_values=past, use_cache=True, **others).values()
        return logits, cache


def ids(batch, length):
    return torch.randint(3, 128, (batch, length))


def assert_same_step(ours, theirs):
    torch.testing.assert_close(ours[0], theirs[0])
    torch.testing.assert_close(ours[1], caches.members_of(theirs[1]))


@torch.no_grad()
def test_a_dynamic_cache_goes_in_and_comes_out():
    step = Step("llama")
    _, cache = step(ids(2, 3), None)
    exported = exporter.export(step, (ids(2, 4), cache), dynamic_shapes=[{0: "b", 1: "new"}, {0: "b", 2: "past"}])
    assert cache.get_seq_length() == 3
    assert [one.name for one in exported.model.graph.inputs][1:] == [f"past_key_values.{key}" for key in KEYS]
    assert [one.name for one in exported.model.graph.outputs][1:] == [f"present.{key}" for key in KEYS]
    assert any(trial.sizes["past"] == 0 for trial in exported.report.validation.trials)
    _, theirs = step(ids(3, 7), None)
    ours = copy.deepcopy(theirs)
    for tokens in (ids(3, 2), ids(3, 1)):  # the second step is fed what the first returned
        result = exported(tokens, ours)
        assert_same_step(result, step(tokens, theirs))
        ours = result[1]


@torch.no_grad()
def test_an_empty_cache_is_no_input():
    step, tokens = Step("gpt2"), ids(2, 3)
    exported = exporter.export(step, (tokens, transformers.DynamicCache()), verify=False)
    assert_same_step(exported(tokens), step(tokens, None))


@torch.no_grad()
def test_a_static_cache():
    step, tokens = Step("llama"), ids(2, 1)
    _, cache = step(ids(2, 3), transformers.StaticCache(step.model.config, max_cache_len=8))
    exported = exporter.export(step, (tokens, cache), verify=False)
    ours = copy.deepcopy(cache)
    for _ in range(2):
        assert_same_step(exported(tokens, ours), step(tokens, cache))


@torch.no_grad()
def test_a_sliding_cache_that_has_dropped_other_tokens_is_refused():
    step, tokens = Step("mistral"), ids(2, 1)
    _, cache = step(ids(2, 9), None)
    exported = exporter.export(step, (tokens, cache), verify=False)
    assert_same_step(exported(tokens, cache), step(tokens, cache))
    with pytest.raises(exporter.InvalidInputError, match=r"0\.dropped.* was fixed to 4"):
        exported(tokens, cache)


@torch.no_grad()
def test_an_encoder_decoder_cache():
    step, source, others = Step("bart"), ids(2, 5), {"decoder_input_ids": ids(2, 2)}
    _, cache = step(source, None, **others)
    exported = exporter.export(step, (source, cache), kwargs=others, verify=False)
    names = {one.name for one in exported.model.graph.inputs}
    assert {"past_key_values.1.decoder.key", "past_key_values.0.encoder.value"} < names
    assert_same_step(exported(source, cache, **others), step(source, cache, **others))
