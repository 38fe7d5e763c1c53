"""Run everything that needs a GPU, the most important first. Run it again to go on after the time limit."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from exporter.files.atomic import write_text
from scripts.gpu_report import (
    STARTED,
    conformance_cases,
    latency_cases,
    memory_cases,
    model_cases,
    precision_cases,
    skipping_cases,
    table,
)
from scripts.gpu_report.machine import describe_machine
from scripts.gpu_report.workers import Limits, Result, run_cases

FORMAT_VERSION = 1
SECONDS_BETWEEN_SAVES = 5


def main(argv: Sequence[str] | None = None) -> int:
    options = _parse(argv)
    machine, stored = describe_machine(options.provider), options.output / "report.json"
    earlier = json.loads(stored.read_bytes()) if stored.exists() else {"machine": machine, "results": {}}
    if earlier["machine"] != machine:
        sys.exit(f"{stored} is from another device or other versions. Name another folder.")
    operators = list(conformance_cases.cases())[:: options.every]
    every = [
        *memory_cases.cases(),
        *model_cases.cases(),
        *skipping_cases.cases(),
        *precision_cases.cases(),
        *operators,
        *latency_cases.cases(),
    ]
    cases = [case for case in every if re.search(options.k, case.key)]
    results = {key: Result(**fields) for key, fields in earlier["results"].items()}
    pending = [case for case in cases if case.key not in results or (options.retry and results[case.key].went_wrong)]

    def save() -> None:
        fields = {key: dataclasses.asdict(result) for key, result in results.items()}
        write_text(
            stored, json.dumps({"format_version": FORMAT_VERSION, "machine": machine, "results": fields}, indent=1)
        )
        pages = table.summary(machine, every, results), table.details(every, results)
        write_text(options.output / "report.md", "\n\n".join(pages) + "\n")

    options.output.mkdir(parents=True, exist_ok=True)
    saved_at = time.monotonic()
    limits = Limits(options.jobs, 60 * options.minutes - (saved_at - STARTED), options.seconds_per_case)
    try:
        for case, result in run_cases(pending, options.provider, limits):
            results[case.key] = result
            if result.went_wrong:
                print(f"{result.status}: {case.key}: {result.detail.strip()[-200:]}", flush=True)
            if time.monotonic() - saved_at > SECONDS_BETWEEN_SAVES:
                save()
                saved_at = time.monotonic()
    finally:
        save()
    print(table.summary(machine, cases, results))
    return int(any(case.key not in results or results[case.key].went_wrong for case in cases))


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m scripts.gpu_report", description=__doc__)
    add = parser.add_argument
    add("-o", "--output", type=Path, required=True, metavar="FOLDER", help="for report.json and report.md")
    add("--provider", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses the report without a GPU")
    add("--minutes", type=float, default=8, help="the time limit (default: 8)")
    add("--seconds-per-case", type=float, default=300, help="after which a case counts as hung (default: 300)")
    add("--jobs", type=int, default=os.cpu_count(), help="processes (default: one for each core)")
    add("-k", default="", metavar="REGEX", help="only the cases whose section/name matches")
    add("--every", type=int, default=1, metavar="N", help="only every Nth case of the conformance suite")
    add("--retry", action="store_true", help="run the cases that went wrong again")
    return parser.parse_args(argv)


if __name__ == "__main__":
    sys.exit(main())
