"""Run a command with stand-ins for NVIDIA's libraries, so that the CUDA provider starts without a GPU.

    python scripts/cuda_stand_ins.py python scripts/kernel_tables.py

ONNX Runtime then lists its CUDA kernels, partitions models and runs its host code for real, but computes nothing. For
development only. Needs Linux, onnxruntime-gpu, a C compiler and binutils.
"""

from __future__ import annotations

import collections
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

SOURCE = Path(__file__).with_suffix(".c")
# For the functions that it does not define. All of these libraries read 0 as success.
DEFAULTS = {
    r"cu\w+Create(\w*Descriptor|_v2|WithFlags)?|cuModule(LoadData|GetFunction)": "(long *new) { *new = 1; return 0; }",
    r"cublas\w*(ge[am]m|Gemm|LtMatmul$)\w*|cudnn(ReduceTensor|BackendExecute|(?!Get)\w+Forward\w*)|cuLaunchKernel": (
        '() { report("launch", __func__); return 0; }'
    ),
    r".*": "() { return 0; }",
}
# These are opened at run time, so their functions appear as strings, not as undefined symbols.
CUDNN, DRIVER = "libcudnn.so.9", "libcuda.so.1"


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
            functions[version or DRIVER].add(name)
        elif not version and re.match(r"(create|get)(Infer|Nv|Plugin)", name):
            functions[inference].add(name)
    strings = {name.decode() for name in re.findall(rb"\0(cu(?:dnn)?[A-Z]\w+)(?=\0)", providers[0].read_bytes())}
    functions[CUDNN] |= {name for name in strings if name.startswith("cudnn")}
    functions[DRIVER] |= {name for name in strings if not name.startswith("cudnn")}
    return functions


def default_definition(name: str) -> str:
    body = next(body for pattern, body in DEFAULTS.items() if re.fullmatch(pattern, name))
    return f"__attribute__((weak)) long {name}{body}"


def is_available() -> bool:
    return (
        sys.platform == "linux" and provider_libraries()[0].exists() and all(map(shutil.which, ("cc", "nm", "objdump")))
    )


def build(folder: Path) -> dict[str, str]:
    """Returns the environment in which a process loads the stand-ins."""
    subprocess.run(["cc", "-c", "-fPIC", SOURCE, "-o", folder / "stand_ins.o"], check=True)
    for library, functions in wanted_functions(provider_libraries()).items():
        versions = folder / f"{library}.versions"
        versions.write_text(f"{library} {{ global: {'; '.join(['allocate', *sorted(functions)])}; local: *; }};")
        source = "\n".join(["void report(const char *, const char *);", *map(default_definition, sorted(functions))])
        flags = ["-shared", "-fPIC", f"-Wl,-soname={library}", f"-Wl,--version-script={versions}"]
        command = ["cc", folder / "stand_ins.o", "-xc", "-", *flags, "-o", folder / library]
        subprocess.run(command, input=source, text=True, check=True)
    return os.environ | {"LD_LIBRARY_PATH": str(folder), "ORT_DISABLE_TELEMETRY": "1"}


def main(command: list[str]) -> int:
    if not command or not is_available():
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        return subprocess.run(command, env=build(Path(folder))).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
