"""Run columns of the conformance matrix, and merge the verdicts into the file that the coverage pages show."""

import argparse
import collections
import contextlib
import importlib.metadata
import json
import re
import sys
from pathlib import Path

import onnxruntime
import torch

import exporter
from exporter.files.atomic import write_text
from tests.conformance.gaps import GAPS, gap_of
from tests.conformance.isolation import IsolatedJudge
from tests.conformance.judging import COLUMNS, OWN_COLUMNS, PEER, SAMPLES, SEED, TABLE, VERDICTS
from tests.conformance.samples import operators

FORMAT_VERSION = 1
RESULTS = Path(exporter.__file__).with_name("reports") / "conformance.json"


def main(argv=None):
    options = _parse(argv)
    header = {"format_version": FORMAT_VERSION, "versions": _versions(), "seed": options.seed}
    header |= {"samples": options.samples, "provider": options.provider}
    names = [name for name in operators() if re.search(options.k, name)][:: options.every]
    known = read_cells(options.output, header)
    if not options.resume:
        merge(options.output, header, {(name, column): None for name in names for column in options.columns})
    surprises = 0
    with contextlib.closing(IsolatedJudge(options.provider, seed=options.seed, samples=options.samples)) as judge:
        for column in options.columns:
            for name in names:
                if not (options.resume and (name, column) in known) and (outcome := judge(name, column)):
                    merge(options.output, header, {(name, column): outcome.verdict})
                    surprises += _announce(name, column, outcome)
            cells = read_cells(options.output, header)
            counts = collections.Counter(cells[name, column] for name in names if (name, column) in cells)
            print(f"{column}: {counts.total()} operators, " + ", ".join(f"{counts[v]} {v}" for v in VERDICTS))
    return int(surprises > 0)


def _parse(argv):
    parser = argparse.ArgumentParser("python -m tests.conformance", description=__doc__)
    parser.add_argument(
        "columns", nargs="*", metavar="COLUMN", help=f"of {', '.join(COLUMNS)}; all but the last by default"
    )
    parser.add_argument("-k", default="", metavar="REGEX", help="only the operators whose names match")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="only every Nth operator")
    parser.add_argument("--resume", action="store_true", help="keep the verdicts that the file already has")
    parser.add_argument("--provider", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--seed", type=int, default=SEED)
    parser.add_argument("--samples", type=int, default=SAMPLES, help="how many to draw for each operator")
    parser.add_argument("-o", "--output", type=Path, default=RESULTS)
    options = parser.parse_args(argv)
    if unknown := set(options.columns) - set(COLUMNS):
        parser.error(f"no such column: {', '.join(sorted(unknown))}")
    options.columns = options.columns or [*OWN_COLUMNS, TABLE]
    return options


def _versions():
    packages = {name: importlib.metadata.version(name) for name in ("onnx", "onnxscript")}
    return {"torch": torch.__version__.partition("+")[0], "onnxruntime": onnxruntime.__version__, **packages}


def _announce(name, column, outcome):
    """Print a verdict unless it is an expected ok, and tell whether the table of gaps says otherwise."""
    gap = gap_of(name, column)
    surprising = column != PEER and outcome.verdict != (gap.verdict if gap else "ok")
    if surprising or outcome.verdict != "ok":
        print(f"{'!' if surprising else ' '} {outcome.verdict:10} {name} [{column}] {outcome.detail}", flush=True)
    return surprising


def read_cells(path, header):
    if not path.exists():
        return {}
    stored = json.loads(path.read_bytes())
    if differing := [key for key in header if stored.get(key) != header[key]]:
        sys.exit(f"{path} is from a run with other {' and '.join(differing)}. Delete it, or name another with -o.")
    return {(name, column): verdict for name, row in stored["operators"].items() for column, verdict in row.items()}


def merge(path, header, changes):
    """Change some cells of the file; None removes one. An operator takes one line, so that diffs are short."""
    rows = collections.defaultdict(dict)
    cells = read_cells(path, header) | changes
    for name, column in sorted(cells, key=lambda cell: (cell[0], COLUMNS.index(cell[1]))):
        if cells[name, column] is not None:
            rows[name][column] = cells[name, column]
    fields = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in header.items()]
    fields.append('"operators": {\n' + ",\n".join(f"{json.dumps(n)}: {json.dumps(r)}" for n, r in rows.items()) + "\n}")
    fields.append('"gaps": [\n' + ",\n".join(json.dumps(gap.to_dict()) for gap in GAPS) + "\n]")
    write_text(path, "{\n" + ",\n".join(fields) + "\n}\n")


if __name__ == "__main__":
    sys.exit(main())
