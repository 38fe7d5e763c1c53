"""Reading, matching and editing ONNX graphs."""
