"""A Python loop that ends on a tensor's value becomes a Loop in the file."""

import torch

import exporter


def square_root(x: torch.Tensor) -> torch.Tensor:
    guess = x.clamp(min=1)
    while (guess * guess - x).abs().max() > 1e-3:
        guess = (guess + x / guess) / 2
    return guess


exported = exporter.export(square_root, (torch.tensor([2.0, 9.0]),), "square_root.onnx")
print(exported.report.program)

squares = torch.tensor([144.0, 0.25])  # these take more iterations than the example did
torch.testing.assert_close(exporter.load("square_root.onnx")(squares), square_root(squares))
