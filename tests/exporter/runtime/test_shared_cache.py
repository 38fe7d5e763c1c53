import torch

import exporter
from exporter.hub.graphs.cached_graphs import decoder_only_part
from exporter.hub.parts import Choices
from exporter.interface.caches import as_past
from exporter.runtime.shared_cache import DecoderRunner
from models import zoo


@torch.no_grad()
def test_a_fused_decoder_adds_to_its_cache_in_place(tmp_path):
    model = zoo.load("smollm2", tiny=True, initializer_range=0.3).model
    part = decoder_only_part(model, Choices())
    exporter.export(part.model, (), tmp_path / "m.onnx", kwargs=part.kwargs, **part.options, target="cpu", verify=False)
    runner = DecoderRunner(tmp_path / "m.onnx", "cpu")
    tokens, mask = zoo.inputs_for(model, 2, 12)["input_ids"], torch.ones(2, 12, dtype=torch.long)
    mask[1, :2] = 0
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    expected = model(tokens, mask, positions).logits
    cache, buffers = {name: one[:, :, :0] for name, one in part.kwargs.items() if "past" in name}, []
    for start, end in [(0, 3), (3, 4), (4, 6), (6, 7), (7, 12)]:
        step = {"input_ids": tokens[:, start:end], "attention_mask": mask[:, :end]}
        outputs = runner.step(step | {"position_ids": positions[:, start:end]} | cache, end)
        torch.testing.assert_close(outputs["logits"], expected[:, start:end], rtol=1e-4, atol=1e-4)
        cache = as_past(outputs)
        buffers.append(outputs["present.0.key"])
    assert [buffer.shape[2] for buffer in buffers] == [6, 6, 6, 14, 14]
    assert len({buffer.data_ptr() for buffer in buffers}) == 2


@torch.no_grad()
def test_any_cache_stays_on_the_device_though_the_tokens_come_from_the_host(tmp_path, monkeypatch):
    part = decoder_only_part(zoo.load("gpt2", tiny=True).model, Choices())
    exporter.export(part.model, (), tmp_path / "m.onnx", kwargs=part.kwargs, **part.options, verify=False)
    runner = DecoderRunner(tmp_path / "m.onnx", "cpu")
    monkeypatch.setattr(runner._session, "device", torch.device("meta"))  # stands for a GPU
    monkeypatch.setattr(runner._session, "run", lambda feeds, onto: runner.on_device({"present.0.key": torch.ones(1)}))
    assert runner.step(part.kwargs, 9)["present.0.key"].is_meta
