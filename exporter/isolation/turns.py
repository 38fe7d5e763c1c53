"""Exports take turns: PyTorch's flags and onnxscript's evaluator are those of the whole process."""

import threading

ONE_AT_A_TIME = threading.RLock()
