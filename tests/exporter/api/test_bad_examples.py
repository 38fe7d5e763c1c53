"""An example that the model cannot take is the user's to fix, and gets a short message."""

import pytest
import torch

import exporter


@pytest.mark.parametrize("entry", [exporter.export, exporter.coverage])
@pytest.mark.parametrize("dtype", [torch.float64, torch.int64])
def test_an_example_of_the_wrong_dtype(entry, dtype):
    with pytest.raises(exporter.InvalidInputError, match=r"does not run on these arguments .* dtype"):
        entry(torch.nn.Linear(4, 2).eval(), (torch.ones(3, 4, dtype=dtype),))


def test_a_failed_trace_prints_nothing(capfd):
    with pytest.raises(exporter.CaptureError, match=r"(?s)cannot capture.*test_bad_examples.py"):
        exporter.export(lambda x: torch.linalg.cross(x, x), (torch.ones(4),))
    assert capfd.readouterr() == ("", "")
