"""Rules that steer around faults of ONNX Runtime."""
