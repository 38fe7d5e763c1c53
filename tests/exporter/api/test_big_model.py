import sys
from pathlib import Path

import pytest
import torch

import exporter


def memory(field):
    return next(
        int(line.split()[1]) * 1024
        for line in Path("/proc/self/status").read_text().splitlines()
        if line.startswith(field)
    )


@pytest.mark.sweep
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_three_gigabytes_export_without_a_second_copy(tmp_path):
    model = torch.nn.Sequential(*(torch.nn.Linear(8192, 8192) for _ in range(12))).eval()
    x, path = torch.randn(1, 2, 8192), tmp_path / "big.onnx"
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = memory("VmRSS")
    report = exporter.export(model, (x,), path, verify=False).report
    assert "3.2 GB" in report.summary()
    print(f"{(extra := memory('VmHWM') - before) / 1e6:.0f} MB beyond the model")
    assert extra < 500e6
    assert exporter.validate(model, path, (x,)).passed
    assert exporter.placement(path).loads
    for file in tmp_path.iterdir():
        file.unlink()
