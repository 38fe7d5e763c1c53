"""A streaming model keeps its past in the caller's dict, which starts empty. One file serves every chunk."""

import torch

import exporter


class Listener(torch.nn.Module):
    """Each chunk attends to itself and to all the frames before it."""

    def __init__(self) -> None:
        super().__init__()
        self.key = torch.nn.Linear(8, 8)

    def forward(self, chunk: torch.Tensor, state: dict[str, torch.Tensor]) -> torch.Tensor:
        keys = self.key(chunk)
        state["keys"] = torch.cat([state["keys"], keys]) if state else keys
        return (chunk @ state["keys"].T).softmax(-1) @ state["keys"]


listener = Listener().eval()
exporter.export(
    listener,
    kwargs={"chunk": torch.randn(4, 8), "state": {}},
    f="streaming.onnx",
    dynamic_shapes={"chunk": {0: "frames"}, "state": {"keys": {0: "past"}}},
    more_inputs=[{"chunk": torch.randn(3, 8), "state": {"keys": torch.randn(5, 8)}}],
)
loaded = exporter.load("streaming.onnx")
ours: dict[str, torch.Tensor] = {}
theirs: dict[str, torch.Tensor] = {}
for chunk in torch.randn(20, 8).split([2, 7, 1, 10]):
    torch.testing.assert_close(loaded(chunk=chunk, state=ours), listener(chunk, theirs))
assert ours["keys"].shape == (20, 8)
