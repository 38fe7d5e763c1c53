"""The half of `models.runtime_versions` that runs under another release of ONNX Runtime, and so imports little.

    python -m models.runtime_probe FOLDER [--record]

Each `NAME.onnx` has its calls in `NAME.N.inputs.npz`. For each, a line of JSON gives its name, verdict and detail.
"""

from __future__ import annotations

import json
import multiprocessing
import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort

OK, NOT_LOADED, RAISES, WRONG = "ok", "does not load", "raises", "WRONG"
TOLERANCES = {"float64": 1e-6, "float32": 1e-3, "float16": 1e-2}
ROUNDED = 2e-2  # where activations are rounded to 8 bits, a change in the last bit can move one by a whole step
SECONDS_PER_FILE = 60


def verdict_on(path: Path, record: bool) -> tuple[str, str]:
    """With `record`, the outputs are stored for other releases to be compared with, or the call is dropped."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        return NOT_LOADED, str(error)
    for call in sorted(path.parent.glob(f"{path.stem}.*.inputs.npz")):
        stored = call.with_name(call.name.replace(".inputs.", ".outputs."))
        try:
            outputs = _outputs(session, dict(np.load(call)))
        except Exception as error:
            if not record:
                return RAISES, f"{call.name}: {error}"
            call.unlink()
            continue
        if record:
            np.savez(stored, *outputs)
        for output, actual, expected in zip(session.get_outputs(), outputs, np.load(stored).values(), strict=True):
            if actual.shape != expected.shape:
                return WRONG, f"{call.name}: {output.name} has the shape {actual.shape} for {expected.shape}"
            limit = ROUNDED if path.stem.endswith(("-int4", "-int8")) else TOLERANCES.get(expected.dtype.name, 0)
            if (differs := ~np.isclose(actual, expected, limit, limit, equal_nan=True)).any():
                where = f"{differs.mean():.1%} of {output.name}"
                return WRONG, f"{call.name}: {where}, such as {actual[differs][:3]} for {expected[differs][:3]}"
    return OK, ""


def _outputs(session: ort.InferenceSession, feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
    """In a serving file's cache, the slots past a row's length hold anything, and are never read."""
    outputs = session.run(None, feeds)
    if "onnx_ops.context_length" in session.get_modelmeta().custom_metadata_map:
        for cache in outputs[1:]:
            for row, length in zip(cache, feeds["attention_mask"].sum(1), strict=True):
                row[:, length:] = 0
    return outputs


def _report(path: Path, record: bool) -> None:
    print(json.dumps([path.stem, *verdict_on(path, record)]), flush=True)


def main() -> None:
    for path in sorted(Path(sys.argv[1]).glob("*.onnx")):
        child = multiprocessing.get_context("fork").Process(target=_report, args=(path, "--record" in sys.argv))
        child.start()
        child.join(SECONDS_PER_FILE)
        if child.exitcode != 0:
            child.kill()
            print(json.dumps([path.stem, RAISES, "the process died or hung"]), flush=True)


if __name__ == "__main__":
    main()
