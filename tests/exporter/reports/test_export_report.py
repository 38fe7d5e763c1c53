import json
import re

import torch

import exporter


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, image):
        self.calls += 1
        return {"scores": image.contiguous(memory_format=torch.channels_last).tan()}


def test_the_summary_and_its_json(tmp_path):
    path, axes = tmp_path / "m.onnx", {"image": {0: "batch"}}
    report = exporter.export(Counter().eval(), (torch.rand(2, 3, 4, 4),), path, dynamic_axes=axes).report
    patterns = [
        r"Model       \d nodes, opset 21, target portable, [\d.]+ (kB|bytes)",
        r"Inputs      image: float32\[batch, 3, 4, 4\]",
        r"Outputs     scores: float32\[batch, 3, 4, 4\]",
        r"State       calls: int64\[\], mutated",
        r"Validation  passed on .* largest error .*",
        r"Placement   CUDA: 1 node on the CPU.*Tan.*",
        r"Dropped     memory_format=torch.channels_last in aten.contiguous.default",
        r" +at .*test_export_report.py:\d+: return \{.*",
        r"Time        [\d.]+ s.*",
    ]
    assert re.fullmatch("\n".join(patterns), report.summary(verbose=True))
    assert re.fullmatch("\n".join(patterns[:6] + patterns[8:]), report.summary())
    assert list(report.stages) == ["capturing", "optimizing", "saving", "validating"]
    data = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert (data["format_version"], data["size"]) == (1, path.stat().st_size)
    assert data["outputs"] == [{"name": "scores", "kind": "tensor", "dtype": "float32", "shape": ["batch", 3, 4, 4]}]
    assert (data["validation"]["status"], data["placement"]["on_cpu"]) == ("passed", 1)
    assert data["dropped"][0]["request"] == "memory_format=torch.channels_last"


def test_a_long_list_is_cut_and_nothing_unchecked_looks_checked():
    inputs = [torch.ones(2, dtype=torch.complex64) for _ in range(10)]
    report = exporter.export(lambda xs: xs[0] + xs[9], (inputs,), input_names=["\x1b[2J"], verify=False).report
    for text in [r"\x1b[2J: float32[2, 2], complex as pairs", "and 4 more", "not saved", "Validation  not run"]:
        assert text in str(report)
    assert (len(report.to_dict()["inputs"]), report.to_dict()["validation"]) == (10, None)


def test_sequences_and_optional_inputs_are_shown_as_such():
    def rows(x, shift=None):
        return list(x if shift is None else x + shift)

    example, without = (torch.ones(3, 2), torch.ones(2)), (torch.ones(3, 2), None)
    report = exporter.export(rows, example, dynamic_shapes=[{0: "n"}, None], more_inputs=[without]).report
    assert "shift: float32[2], optional" in report.summary()
    assert "a list of float32[2]" in report.summary()
