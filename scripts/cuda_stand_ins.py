"""Run a command with empty stand-ins for NVIDIA's libraries, so that the CUDA provider starts without a GPU.

    python scripts/cuda_stand_ins.py python scripts/kernel_tables.py

ONNX Runtime then lists its CUDA kernels and partitions models for real, but computes nothing. For development
only. Needs Linux, onnxruntime-gpu, a C compiler and binutils.
"""

from __future__ import annotations

import collections
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

# Every other function returns 0, which all of these libraries read as success.
BEHAVIOUR = {
    r"cudaGetDevice": "(int *index) { *index = 0; return 0; }",
    r"cudaGetDeviceCount": "(int *count) { *count = 1; return 0; }",
    # The offsets of warpSize, maxThreadsPerBlock and the major compute capability in cudaDeviceProp.
    r"cudaGetDeviceProperties": "(int *of) { memset(of, 0, 512); of[77] = 32; of[80] = 1024; of[90] = 9; return 0; }",
    r"cudaMemGetInfo": "(size_t *unused, size_t *all) { *unused = *all = (size_t)1 << 36; return 0; }",
    r"cudaMalloc(Host)?": "(void **block, size_t bytes) { return posix_memalign(block, 256, bytes); }",
    r"cudaFree(Host)?": "(void *block) { free(block); return 0; }",
    r"cudaMemcpy(Async)?": "(void *to, void *from, size_t bytes) { memmove(to, from, bytes); return 0; }",
    r"cudaStreamCreateWithFlags|cublasCreate_v2|cublasLtCreate|cudnnCreate": "(long *out) { *out = 1; return 0; }",
    r"cud(a|nn)GetErrorString": '() { return (long)"there is no GPU"; }',
    r"cudnnGetVersion": "() { return 92400; }",
    r"getInferLibVersion": "() { return 101400; }",
}
CUDNN = "libcudnn.so.9"  # opened at run time, so its functions appear as strings, not as undefined symbols


def tool_output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def provider_libraries() -> list[Path]:
    """The CUDA provider, and the TensorRT one, which listing the kernels also loads."""
    spec = importlib.util.find_spec("onnxruntime")
    folder = Path(spec.origin).parent / "capi" if spec and spec.origin else Path()
    return [folder / f"libonnxruntime_providers_{name}.so" for name in ("cuda", "tensorrt")]


def wanted_functions(providers: list[Path]) -> dict[str, set[str]]:
    """For each NVIDIA library that the providers load, the functions that they take from it."""
    needed = re.findall(r"NEEDED\s+(lib(?:cu|nv)\S+)", tool_output("objdump", "-p", *providers))
    functions = collections.defaultdict(set, {library: set() for library in needed})
    inference = next(library for library in needed if library.startswith("libnvinfer."))
    for name, version in re.findall(r" U (\w+)@?(\S*)", tool_output("nm", "--dynamic", "-u", *providers)):
        if version.startswith("libcu") or (not version and name.startswith("cu")):
            functions[version or "libcuda.so.1"].add(name)
        elif not version and re.match(r"(create|get)(Infer|Nv|Plugin)", name):
            functions[inference].add(name)
    functions[CUDNN] |= {name.decode() for name in re.findall(rb"\0(cudnn[A-Z]\w+)(?=\0)", providers[0].read_bytes())}
    return functions


def definition(name: str) -> str:
    bodies = (body for pattern, body in BEHAVIOUR.items() if re.fullmatch(pattern, name))
    return f"long {name}{next(bodies, '() { return 0; }')}"


def build(folder: Path) -> None:
    for library, functions in wanted_functions(provider_libraries()).items():
        versions = folder / f"{library}.versions"
        versions.write_text(library + " { global: *; };")
        source = "\n".join(["#include <stdlib.h>", "#include <string.h>", *map(definition, sorted(functions))])
        flags = ["-shared", "-fPIC", f"-Wl,-soname={library}", f"-Wl,--version-script={versions}"]
        subprocess.run(["cc", "-xc", "-", *flags, "-o", folder / library], input=source, text=True, check=True)


def main(command: list[str]) -> int:
    if not command or not provider_libraries()[0].exists():
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        build(Path(folder))
        settings = {"LD_LIBRARY_PATH": folder, "ORT_DISABLE_TELEMETRY": "1"}
        return subprocess.run(command, env=os.environ | settings).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
