"""Our lowerings inside `torch.onnx.export`."""
