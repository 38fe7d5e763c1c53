"""Where a file's time goes on ONNX Runtime, in the terms of the model that it came from."""
