"""How much of each zoo model's time a profile attributes to a module, and how near its parts add up to the latency.

    python -m models.benchmark_profile [NAME...] [--tiny]

The status is 1 if any file has under 95% in modules, or parts that are more than 10% off.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

import exporter
from exporter.text import aligned
from models import zoo

LEAST_ATTRIBUTED, FARTHEST_SUM = 0.95, 0.10


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(zoo.ZOO), metavar="NAME", help=", ".join(zoo.ZOO))
    parser.add_argument("--tiny", action="store_true", help="with small random weights")
    parser.add_argument("--seconds", type=float, default=0.7, help="of timing, for each file")
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    rows, passed = [["file", "latency", "parts add to", "in modules", "below the model itself"]], True
    for name in options.names:
        example = zoo.load(name, tiny=options.tiny)
        for target in ("portable", "cpu"):
            with tempfile.TemporaryDirectory() as folder:
                path, shapes = Path(folder, "model.onnx"), example.dynamic_shapes
                exporter.export(
                    example.model, (), path, kwargs=example.kwargs, dynamic_shapes=shapes, target=target, verify=False
                )
                (file,) = exporter.profile(path, provider="cpu", seconds=options.seconds, threads=options.threads).files
            ratio = file.total.seconds / file.latency.median
            below = sum(cost.seconds for module, cost in file.by("module").items() if module) / file.total.seconds
            shares = (f"{share:.1%}" for share in (ratio, file.attributed, below))
            rows.append([f"{name}, {target}", f"{file.latency.median * 1e3:.1f} ms", *shares])
            print(*rows[-1], file=sys.stderr)
            passed &= file.attributed >= LEAST_ATTRIBUTED and abs(ratio - 1) <= FARTHEST_SUM
    print("\n".join(aligned(rows)))
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
