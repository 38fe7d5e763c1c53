"""Write a script that shows a mismatch with ONNX Runtime and PyTorch alone."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir
import torch

from exporter.files.saving import save_model
from exporter.runtime.providers import ORT_NAMES

_PREFIX = "onnx-ops-mismatch-"
_MOST_KEPT, _MOST_BYTES_KEPT = 4, 1 << 30  # of the earlier reproductions

_SCRIPT = '''\
"""Runs the piece of an ONNX model that departs from eager PyTorch, and compares it with what PyTorch computed."""

{comment}

from pathlib import Path

import onnxruntime as ort
import torch

folder = Path(__file__).parent
tensors = torch.load(folder / "tensors.pt", weights_only=True)
options = ort.SessionOptions()
options.graph_optimization_level = ort.GraphOptimizationLevel.{level}
session = ort.InferenceSession(folder / "piece.onnx", options, providers=[{provider!r}])
feeds = {{name: ort.OrtValue.from_dlpack(tensor) for name, tensor in tensors["inputs"].items()}}
(actual,) = map(torch.from_dlpack, session.run_with_ort_values(None, feeds))
torch.testing.assert_close(actual, tensors["expected"], rtol=0, atol={allowed:.3g}, equal_nan=True)
print("ONNX Runtime agrees with PyTorch.")
'''


def write_reproduction(
    piece: ir.Model,
    feeds: Mapping[str, torch.Tensor],
    expected: torch.Tensor,
    *,
    allowed: float,
    description: str,
    provider: str,
    graph_optimizations: bool,
) -> str:
    """Returns the path of the script, which lies with its data in a new temporary folder."""
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
    _remove_older_than(folder)
    save_model(piece, folder / "piece.onnx")
    torch.save({"inputs": dict(feeds), "expected": expected}, folder / "tensors.pt")
    script = _SCRIPT.format(
        comment="\n".join(f"# {ascii(line)[1:-1]}" for line in description.splitlines()),  # a file's text stays text
        level="ORT_ENABLE_ALL" if graph_optimizations else "ORT_DISABLE_ALL",
        provider=(ORT_NAMES[provider], {"use_tf32": 0} if provider == "cuda" else {}),
        allowed=allowed,
    )
    (folder / "reproduce.py").write_text(script, encoding="ascii")
    return str(folder / "reproduce.py")


def _remove_older_than(newest: Path) -> None:
    """They hold weights, and a program that catches ValidationError in a loop would fill the disk."""
    folders = []
    for folder in newest.parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):  # another user's, or another process removed it
            if folder != newest and folder.lstat().st_uid == newest.stat().st_uid:
                folders.append(
                    (folder.stat().st_mtime_ns, sum(file.stat().st_size for file in folder.iterdir()), folder)
                )
    total = 0
    for count, (_, size, folder) in enumerate(sorted(folders, reverse=True), start=1):
        total += size
        if count > _MOST_KEPT or total > _MOST_BYTES_KEPT:
            shutil.rmtree(folder, ignore_errors=True)
