"""ONNX's ops, which dtypes ONNX Runtime has kernels for, and which to compute in otherwise. Imports no torch."""
