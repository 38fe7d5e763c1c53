"""A write through a view reaches its buffer, which the file carries from call to call."""

import torch

import exporter


class LastThree(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("window", torch.zeros(3))

    def forward(self, sample: torch.Tensor) -> torch.Tensor:
        self.window[:2] = self.window[1:].clone()
        self.window[-1].copy_(sample)
        return self.window.mean()


exporter.export(LastThree().eval(), (torch.tensor(1.0),), "last_three.onnx")
mean = exporter.load("last_three.onnx")
assert [mean(torch.tensor(sample)).item() for sample in (3.0, 6.0, 9.0, 12.0)] == [1, 3, 6, 9]
