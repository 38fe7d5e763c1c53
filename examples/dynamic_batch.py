"""Export a model with a dynamic batch, and run the file in plain ONNX Runtime."""

import onnxruntime
import torch

import exporter

model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.Linear(16, 3)).eval()
exported = exporter.export(model, (torch.randn(2, 8),), "classifier.onnx", dynamic_shapes=[{0: "batch"}])
print(exported.report)

rows = torch.randn(5, 8)
session = onnxruntime.InferenceSession("classifier.onnx", providers=["CPUExecutionProvider"])
(logits,) = session.run(None, {"input": rows.numpy()})
torch.testing.assert_close(torch.from_numpy(logits), model(rows))
