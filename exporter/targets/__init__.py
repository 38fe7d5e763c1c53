"""What ONNX Runtime's providers can run: kernel tables, fitting a model to them, fusions and placement."""
