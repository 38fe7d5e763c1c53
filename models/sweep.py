"""Export and validate tiny models of many architectures, with dynamic shapes.

    python -m models.sweep [--dtype DTYPE] [NAME ...]

`torch.onnx.export` is tried on those that fail. The exit status is 1 unless all are ok.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import io
import sys
import tempfile
from pathlib import Path

import torch
import transformers

import exporter
from exporter.hub.graphs.transformers_graphs import parts_of
from exporter.hub.parts import Part
from exporter.interface.caches import PAST
from models import architectures


def verdict_on(parts: tuple[Part, ...]) -> tuple[str, str]:
    try:
        for part in parts:
            exporter.export(part.model, kwargs=part.kwargs, **part.options)
    except exporter.ValidationError as error:
        return "WRONG", str(error)
    except exporter.OnnxOpsError as error:
        return "refused", str(error)
    return "ok", "with a cache" if any(name.startswith(PAST) for name in parts[-1].kwargs) else ""


def peer_exports(part: Part) -> bool:
    axes = part.options["dynamic_axes"]
    shapes = {name: axes.get(name) for name in part.kwargs}
    names = [name for name, value in part.kwargs.items() if isinstance(value, torch.Tensor)]
    tensors = tuple(part.kwargs[name] for name in names)

    class Positional(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = part.model

        def forward(self, *args: torch.Tensor) -> object:
            return self.model(**part.kwargs | dict(zip(names, args, strict=True)))

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        path, model = Path(folder, "peer.onnx"), Positional().eval()
        try:
            torch.onnx.export(model, tensors, path, dynamic_shapes=(tuple(shapes[name] for name in names),))
            exporter.validate(model, path, tensors)
        except Exception:  # any failure of the peer counts
            return False
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=architectures.NAMES)
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    parser.add_argument("--no-peer", action="store_true")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    counts: collections.Counter[str] = collections.Counter()
    for name in options.names:
        parts = parts_of(architectures.build(name).to(getattr(torch, options.dtype)))
        verdict, detail = verdict_on(parts)
        counts[verdict] += 1
        if verdict != "ok" and not options.no_peer:
            is_lost = all(map(peer_exports, parts))
            counts["that torch.onnx.export exports"] += is_lost
            detail += f"\ntorch.onnx.export {'exports it' if is_lost else 'fails too'}"
        print(f"{verdict:8}{name:32}{detail}".replace("\n", "\n        ").rstrip(), flush=True)
    print(f"{len(options.names)} architectures:", ", ".join(f"{count} {kind}" for kind, count in counts.items()))
    return int(counts["ok"] < len(options.names))


if __name__ == "__main__":
    sys.exit(main())
