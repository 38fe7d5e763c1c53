"""Which dtypes ONNX Runtime has kernels for, and which to compute in where it has none."""
