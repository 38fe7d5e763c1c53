"""From a captured program to an ONNX graph, in one walk."""
