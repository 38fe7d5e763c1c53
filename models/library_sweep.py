"""Export tiny models of other libraries, and check each file in plain ONNX Runtime at other sizes and values.

    python -m models.library_sweep [--with onnx-ops|dynamo|torchscript] [WORD ...]

The libraries are in models/libraries.txt; install them in an environment of their own. The exit status is 1 unless all
are ok.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import io
import sys
import tempfile
import warnings
from pathlib import Path

import onnxruntime
import torch

import exporter
from exporter.torch_internals import pytree
from models.libraries import ENTRIES, SIZES, Entry


def export_with(name: str, model: torch.nn.Module, entry: Entry, path: Path) -> None:
    args, axes = tuple(one.make(0) for one in entry.inputs), tuple(one.axes for one in entry.inputs)
    if name == "onnx-ops":
        exporter.export(model, args, path, dynamic_shapes=[axes], verify=False)
    elif name == "dynamo":
        torch.onnx.export(model, args, path, dynamic_shapes=(axes,))
    else:
        named = {f"input_{place}": one for place, one in enumerate(axes)}
        torch.onnx.export(model, args, path, dynamo=False, input_names=list(named), dynamic_axes=named)


def check(model: torch.nn.Module, entry: Entry, path: Path) -> None:
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for trial in range(len(SIZES["b"])):
        args = [one.make(trial) for one in entry.inputs]
        results = session.run(
            None, {port.name: arg.numpy() for port, arg in zip(session.get_inputs(), args, strict=True)}
        )
        with torch.no_grad():
            expected = pytree.tree_leaves(model(*args))
        torch.testing.assert_close(
            [torch.tensor(one) for one in results[: len(expected)]], expected, rtol=1e-3, atol=1e-3
        )


def verdict_on(entry: Entry, name: str) -> tuple[str, str]:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        path, failure = Path(folder, "model.onnx"), "not built"
        try:
            model = entry.module()
            failure = "refused"
            export_with(name, model, entry, path)
            failure = "does not run"
            check(model, entry, path)
        except Exception as error:
            is_wrong = failure == "does not run" and isinstance(error, AssertionError)
            return "WRONG" if is_wrong else failure, " ".join(str(error).split())[:400]
    return "ok", ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="WORD", help="only the models whose names hold one of these")
    parser.add_argument("--with", dest="name", choices=["onnx-ops", "dynamo", "torchscript"], default="onnx-ops")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    counts: collections.Counter[str] = collections.Counter()
    for title, entry in ENTRIES.items():
        if any(word in title for word in options.words or [""]):
            verdict, detail = verdict_on(entry, options.name)
            counts[verdict] += 1
            print(f"{verdict:12} {title}  {detail}", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    return int(not counts or counts["ok"] < counts.total())


if __name__ == "__main__":
    sys.exit(main())
