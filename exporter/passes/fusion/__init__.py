"""Rules that replace several nodes by fewer: standard ops, or ONNX Runtime's contrib ops for a target."""
