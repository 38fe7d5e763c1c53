"""Print where ONNX Runtime's own partitioner puts each file's nodes, as one line of JSON a file.

    python scripts/real_placement.py FILE...                                    # with a GPU
    python scripts/cuda_stand_ins.py python scripts/real_placement.py FILE...   # without one

It imports neither torch nor this project, as PyTorch would take the stand-ins for a GPU.
"""

from __future__ import annotations

import concurrent.futures
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import onnx
import onnxruntime as ort

CUDA = "CUDAExecutionProvider"


def copies_in(graph: onnx.GraphProto) -> int:
    bodies = (attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g"))
    return sum(node.op_type.startswith("Memcpy") for node in graph.node) + sum(map(copies_in, bodies))


def place(path: str) -> dict[str, Any]:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "placed.data")
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(Path(folder, "placed.onnx"))
        try:
            session = ort.InferenceSession(path, options, providers=[CUDA], enable_fallback=0)
        except Exception as error:  # ONNX Runtime's exceptions share no base
            return {"loads": False, "error": str(error)}
        if CUDA not in session.get_providers():
            raise SystemExit("the CUDA provider did not start")
        placed = onnx.load(options.optimized_model_filepath, load_external_data=False)
    return {"loads": True, "copies": copies_in(placed.graph)}


def main(paths: list[str]) -> None:
    pool = concurrent.futures.ProcessPoolExecutor(1)
    for path in paths:
        try:
            result = pool.submit(place, path).result()
        except concurrent.futures.BrokenExecutor:
            result, pool = {"loads": False, "error": "the process died"}, concurrent.futures.ProcessPoolExecutor(1)
        print(json.dumps({"path": path, **result}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
