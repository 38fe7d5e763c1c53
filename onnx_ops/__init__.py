"""What PyTorch's ATen and prims ops mean in ONNX."""
