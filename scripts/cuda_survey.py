"""Measure CUDA placement with ONNX Runtime's own partitioner, on stand-ins for NVIDIA's libraries.

    python -m scripts.cuda_survey FOLDER [--every N] [--real-weights]

Exports the zoo and one sample of each conformance operator into FOLDER, keeping the files that are already there.
Prints how often `exporter.placement` agrees with the partitioner, and which graphs need no copies.
The status is 1 if the agreement is under 98% or a zoo model needs a copy.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import json
import logging
import subprocess
import sys
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

import exporter
from exporter.hub.graphs.cached_graphs import decoder_only_part
from exporter.hub.parts import Choices
from models import zoo
from tests.conformance import samples

PEER = "torch.onnx"
FLOATS = ("float32", "float16", "bfloat16")
OTHER_DTYPES = ("int64", "float16", "bool", "bfloat16", "float64")  # each operator gets one of these, in turn


def write(path: Path, model: Any, args: tuple[Any, ...] = (), **options: Any) -> None:
    """The name of the file's folder says which exporter writes it, or for which target."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists():
        return
    if path.parent.name == PEER:
        torch.onnx.export(model, args, path, verbose=False, **options)
    else:
        exporter.export(model, args, path, verify=False, target=path.parent.name, **options)


def export_operators(folder: Path, every: int) -> None:
    for number, name in enumerate(list(samples.operators())[::every]):
        other = OTHER_DTYPES[number % len(OTHER_DTYPES)]
        for dtype, writers in (("float32", ("portable", "cuda", PEER)), (other, ("cuda", PEER))):
            for _, module, inputs in samples.draw(name, getattr(torch, dtype), 1, seed=0):
                for writer in writers:
                    with contextlib.suppress(Exception):  # what is not exported has no placement
                        write(folder / dtype / writer / f"{name}.onnx", module, samples.copies(inputs))


def export_zoo(folder: Path, tiny: bool) -> None:
    for name in zoo.ZOO:
        for dtype in FLOATS:
            example = zoo.load(name, tiny=tiny, dtype=getattr(torch, dtype))
            for writer in ("cuda", "portable", PEER) if dtype == "float32" else ("cuda",):
                path = folder / writer / f"{name}-{dtype}.onnx"
                write(path, example.model, kwargs=example.kwargs, dynamic_shapes=example.dynamic_shapes)
            if example.model.can_generate():
                with torch.no_grad():
                    part = decoder_only_part(example.model, Choices())
                write(folder / "cuda" / f"{name}-cached-{dtype}.onnx", part.model, kwargs=part.kwargs, **part.options)


def real_placements(paths: Iterable[Path]) -> dict[Path, dict[str, Any]]:
    stand_ins, real = (Path(__file__).with_name(name) for name in ("cuda_stand_ins.py", "real_placement.py"))
    command = [sys.executable, stand_ins, sys.executable, real, *paths]
    lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()  # type: ignore[arg-type]
    return {Path(result["path"]): result for result in map(json.loads, lines)}


def share(flags: Iterable[bool]) -> str:
    counts = collections.Counter(flags)
    return f"{counts[True]} of {counts.total()} ({counts[True] / max(counts.total(), 1):.1%})"


def report(folder: Path) -> bool:
    real = real_placements(sorted(folder.glob("*/*/*.onnx")))
    is_clean = {path: result["loads"] and not result["copies"] for path, result in real.items()}
    agrees = []
    for path, result in real.items():
        predicted = exporter.placement(path)
        agrees.append(is_clean[path] == (predicted.loads and not predicted.copies))
        if not agrees[-1]:
            print(
                f"{path.relative_to(folder)}: {predicted.summary()}; really: {result.get('error') or result['copies']}"
            )
    print(f"Predicted rightly whether a graph loads with no copies: {share(agrees)}")
    print(f"  graphs that need copies: {sum(bool(result.get('copies')) for result in real.values())}")
    print(f"  graphs that do not load: {sum(not result['loads'] for result in real.values())}")
    zoo_flags = [clean for path, clean in is_clean.items() if path.parent == folder / "zoo" / "cuda"]
    print(f'The zoo with target="cuda" loads with no copies: {share(zoo_flags)}')
    writers = [folder / "float32" / writer for writer in ("portable", "cuda", PEER)]
    common = set.intersection(*({path.name for path in real if path.parent == writer} for writer in writers))
    for writer in writers:
        of_all = share(clean for path, clean in is_clean.items() if path.parent == writer)
        of_common = share(is_clean[writer / name] for name in common)
        print(f"float32 operators with no copies, {writer.name}: {of_all}; of those that all export: {of_common}")
    return all(zoo_flags) and sum(agrees) >= 0.98 * len(agrees)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth operator")
    parser.add_argument("--real-weights", action="store_true", help="download the zoo, in place of its tiny models")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    export_operators(options.folder, options.every)
    export_zoo(options.folder / "zoo", not options.real_weights)
    return int(not report(options.folder))


if __name__ == "__main__":
    sys.exit(main())
