"""The process in which `scripts.dry_run` runs files. Here torch would take the stand-ins for a GPU.

It reads pickled requests, each a path, a device and feeds, and answers with events as the stand-ins do.
"""

from __future__ import annotations

import ctypes
import os
import pickle
import signal
import sys
from collections.abc import Mapping, Sequence

import numpy as np
import onnxruntime as ort

CUDA = "CUDAExecutionProvider"
SECONDS_A_REQUEST = 60

Feed = Mapping[str, tuple[np.ndarray, int]]  # the bits of each input, and its ONNX type


def report(event: str, detail: object = "") -> None:
    os.write(int(os.environ["CUDA_STAND_IN_LOG"]), f"{event} {' '.join(str(detail).split())}\n".encode())


def start_session(path: str, device: str) -> ort.InferenceSession:
    """No buffer is used twice, so whatever the device would have computed reads as zeros."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.enable_mem_pattern, options.enable_mem_reuse = 1, False, False
    if device == "cpu":
        return ort.InferenceSession(path, options, ["CPUExecutionProvider"])
    runtime = ctypes.CDLL("libcudart.so.13")
    allocator = {"gpu_external_alloc": runtime.allocate, "gpu_external_free": runtime.cudaFree}
    settings = {key: str(ctypes.cast(function, ctypes.c_void_p).value) for key, function in allocator.items()}
    session = ort.InferenceSession(path, options, [(CUDA, {"use_tf32": "0", **settings})], enable_fallback=0)
    if CUDA not in session.get_providers():
        raise RuntimeError("the CUDA provider did not start")
    return session


def run(path: str, device: str, feeds: Sequence[Feed]) -> None:
    session = start_session(path, device)
    for feed in feeds:
        binding = session.io_binding()
        inputs = {name: ort.OrtValue.ortvalue_from_numpy_with_onnx_type(*typed) for name, typed in feed.items()}
        for name, value in inputs.items():
            binding.bind_ortvalue_input(name, value)
        for output in session.get_outputs():
            binding.bind_output(output.name, device)
        report("start")
        session.run_with_iobinding(binding)
        report("shapes", [output.shape() for output in binding.get_outputs()])


def main() -> None:
    ort.set_default_logger_severity(4)
    while sys.stdin.buffer.peek(1):
        request = pickle.load(sys.stdin.buffer)
        signal.alarm(SECONDS_A_REQUEST)
        try:
            run(*request)
        except Exception as error:  # ONNX Runtime's exceptions share no base
            report("fault", error)
        signal.alarm(0)
        report("done")


if __name__ == "__main__":
    main()
