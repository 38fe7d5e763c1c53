"""Random encoders give the same outputs with and without skipping and pruning."""

import random

import pytest
import torch

import exporter
from exporter.passes import pipeline
from exporter.passes.skipping import padding
from tests.random_token_graphs import LONGEST, random_encoder, random_inputs
from tests.support import assert_same


def check(seed, monkeypatch):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model, rows = random_encoder(rng), rng.choice([None, None, None, 1, 3, 12])
    length = rng.choice([None, None, None, 12])
    axes = {axis: name for axis, name, size in ((0, "batch", rows), (1, "length", length)) if size is None}
    example = random_inputs(rng, rows or 2, length or 9)

    def export():
        return exporter.export(model, example, dynamic_shapes=[axes, axes], target="cpu", verify=False)

    monkeypatch.setattr(padding, "FEWEST_WEIGHTS", 0)
    skipping = export()
    monkeypatch.setattr(pipeline, "skip_padding", lambda model: [])
    monkeypatch.setattr(pipeline, "prune_unread_places", lambda model: None)
    whole = export()
    for _ in range(12):
        inputs = random_inputs(rng, rows or rng.randint(1, 4), length or rng.choice([1, 2, 11, 17, LONGEST]))
        inputs = inputs if rng.random() < 0.85 else (inputs[0], torch.ones_like(inputs[1]))
        assert_same(skipping(*inputs), whole(*inputs), 1e-3 if inputs[0].abs().max() > 100 else None)


@pytest.mark.parametrize("seed", range(10))
def test_same_outputs(seed, monkeypatch):
    check(seed, monkeypatch)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(10, 500))
def test_same_outputs_at_many_seeds(seed, monkeypatch):
    check(seed, monkeypatch)
