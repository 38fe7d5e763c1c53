"""Rules that put ONNX Runtime's own fused ops in place of standard ones."""
