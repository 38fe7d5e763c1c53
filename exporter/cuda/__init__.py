"""What ONNX Runtime's CUDA provider would do with a model, worked out without a GPU."""
