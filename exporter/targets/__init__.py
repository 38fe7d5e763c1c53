"""Suiting a model to ONNX Runtime's providers: casts, fusions and the prediction of CUDA placement."""
