"""Prove that an ONNX model computes what eager PyTorch computes, or find the op where it stops doing so."""
