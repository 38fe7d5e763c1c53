"""Run our files on older releases of ONNX Runtime, and compare with the installed one.

    pip install --no-deps --target releases/1.20.1 onnxruntime==1.20.1
    python -m models.runtime_versions releases/* [--sets zoo decoders operators] [-k REGEX] [--keep FOLDER]

A file must be right on each release that it claims. On an older one it must be right too, or fail. The exit status is 1
unless that holds. Operators are PyTorch's samples, each also with NaN and infinities among its inputs.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import dataclasses
import functools
import json
import os
import re
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import exporter
from exporter.files.reading import read_model
from exporter.hub.graphs.transformers_graphs import parts_of
from exporter.interface.caches import PAST
from exporter.runtime.versions import requirement_of
from models import architectures, zoo
from models.runtime_probe import OK, WRONG

Feeds = Mapping[str, torch.Tensor]

_FORMS: dict[str, dict[str, Any]] = {
    "portable": {},
    "cpu": {"target": "cpu"},
    "int8": {"target": "cpu", "quantize": "int8"},
    "int4": {"target": "cpu", "quantize": "int4"},
    **{f"opset{opset}": {"opset_version": opset} for opset in (18, 23)},
}
_DECODER_FORMS = _FORMS | {"serving": {"target": "cpu", "serving": True}}
_DECODERS = ("gpt2", "llama", "qwen3", "phi3", "gpt_neox", "mistral", "gemma2", "gemma3_text", "mixtral", "gpt_oss")
_STEPS = [(1, 0, 11), (1, 11, 1), (3, 0, 9), (3, 9, 1), (1, 8, 4), (2, 8, 4)]  # rows, past tokens and new ones


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    export: Callable[..., object]  # takes the path
    calls: Callable[[Sequence[str]], Sequence[Feeds]]  # takes the names of the file's inputs


def zoo_cases() -> Iterator[Case]:
    for name in zoo.ZOO:
        example = zoo.load(name, tiny=True)
        calls = [zoo.inputs_for(example.model, *sizes) for sizes in [(1, 5), (3, 20)]]
        given: dict[str, Any] = {"kwargs": example.kwargs, "dynamic_shapes": example.dynamic_shapes}
        for form, options in _FORMS.items():
            export = functools.partial(exporter.export, example.model, (), **given, **options)
            yield Case(f"{name}-{form}", export, functools.partial(_named, calls))


def decoder_cases() -> Iterator[Case]:
    for name in _DECODERS:
        model = architectures.build(name)
        with torch.no_grad():
            for weight in model.parameters():  # fresh ones are so small that attention is nearly uniform
                weight.mul_(8 if weight.ndim > 1 else 1)
        (part,) = parts_of(model)
        calls = [_step(part.kwargs, *sizes) for sizes in _STEPS]
        for form, options in _DECODER_FORMS.items():
            export = functools.partial(exporter.export, part.model, (), kwargs=part.kwargs, **part.options, **options)
            yield Case(f"{name}-step-{form}", export, functools.partial(_named, calls))


def _step(example: Mapping[str, Any], rows: int, past: int, new: int) -> Feeds:
    """In a prompt, every row but the first is padded on the left."""
    mask = (torch.arange(past + new) >= torch.arange(rows)[:, None] * (past == 0)).long()
    caches = {name: cache for name, cache in example.items() if name.startswith(PAST)}
    return {
        "input_ids": torch.randint(3, 100, (rows, new)),
        "attention_mask": mask,
        "position_ids": (mask.cumsum(1) - 1).clamp(min=0)[:, past:],
        **{name: torch.randn(rows, cache.shape[1], past, cache.shape[3]) for name, cache in caches.items()},
    }


def _named(calls: Sequence[Feeds], names: Sequence[str]) -> list[Feeds]:
    return [{name: call[name] for name in names} for call in calls]


def operator_cases() -> Iterator[Case]:
    from tests.conformance import samples  # PyTorch's samples take long to import

    for name in samples.operators():
        for dtype, target in [("float32", "portable"), ("float32", "cpu"), ("int64", "portable")]:
            for number, module, inputs in samples.draw(name, getattr(torch, dtype), 1, seed=len(target)):
                export = functools.partial(exporter.export, module, inputs, target=target)
                # At a place that is not finite, eager's own kernels of grid_sample disagree.
                varied = 1 if "grid_sample" in name else len(inputs)
                special = (*map(_with_special_values, inputs[:varied]), *inputs[varied:])
                calls = functools.partial(_in_order, [inputs, special])
                yield Case(f"{name.replace('.', '_')}-{dtype}-{target}-{number}", export, calls)


def _with_special_values(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_floating_point():
        return tensor
    special = torch.tensor([torch.nan, torch.inf, -torch.inf])[torch.randint(3, tensor.shape)]
    return torch.where(torch.rand(tensor.shape) < 0.1, special, tensor).to(tensor.dtype)


def _in_order(calls: Sequence[Sequence[torch.Tensor]], names: Sequence[str]) -> list[Feeds]:
    return [dict(zip(names, call, strict=False)) for call in calls]


SETS = {"zoo": zoo_cases, "decoders": decoder_cases, "operators": operator_cases}


def write(case: Case, folder: Path) -> None:
    path = folder / f"{case.name}.onnx"
    try:
        case.export(path, verify=False)
    except exporter.OnnxOpsError as error:
        print(f"not exported: {case.name}: {_shortened(str(error))}")
        return
    names = [value.name or "" for value in read_model(path).graph.inputs]
    for number, feeds in enumerate(case.calls(names)):
        arrays: dict[str, Any] = {name: tensor.numpy() for name, tensor in feeds.items()}
        np.savez(folder / f"{case.name}.{number}.inputs.npz", **arrays)


def probe(folder: Path, release: Path | None) -> dict[str, tuple[str, str]]:
    """Without a release, the installed one records its outputs."""
    paths = [Path(__file__).parents[1], *([release] if release else [])]
    command = [sys.executable, "-m", "models.runtime_probe", str(folder), *([] if release else ["--record"])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    lines = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    return {name: (verdict, detail) for name, verdict, detail in map(json.loads, lines)}


def count_faults(folder: Path, releases: Sequence[Path]) -> int:
    runnable = [name for name, (verdict, _) in probe(folder, None).items() if verdict == OK]
    needs = {name: requirement_of(read_model(folder / f"{name}.onnx")) for name in runnable}
    faults = 0
    for release in releases:
        version = next(release.glob("onnxruntime*.dist-info")).stem.rpartition("-")[2]
        verdicts, counts = probe(folder, release), collections.Counter[str]()
        for name, needed in needs.items():
            verdict, detail = verdicts[name]
            is_claimed = needed is None or needed.is_met_by(version)
            counts[verdict if is_claimed or verdict in (OK, WRONG) else "fail, as they say they will"] += 1
            if verdict == WRONG or (is_claimed and verdict != OK):
                faults += 1
                print(f"  {version} {verdict}: {name}: {_shortened(detail)}")
        print(
            f"{version}: {len(needs)} files,", ", ".join(f"{n} {verdict}" for verdict, n in counts.items()), flush=True
        )
    return faults


def _shortened(message: str) -> str:
    return " ".join(message.split())[:300]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("releases", nargs="+", type=Path, help="folders that each hold a release")
    parser.add_argument("--sets", nargs="*", choices=SETS, default=list(SETS))
    parser.add_argument("-k", default="", metavar="REGEX", help="export only the cases whose names match")
    parser.add_argument("--keep", type=Path, help="a folder for the files; those that it has already are run too")
    options = parser.parse_args()
    if empty := [str(release) for release in options.releases if not any(release.glob("onnxruntime*.dist-info"))]:
        parser.error(f"no ONNX Runtime is installed in {', '.join(empty)}")
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    with contextlib.nullcontext(options.keep) if options.keep else tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.mkdir(exist_ok=True)
        for case in (case for chosen in options.sets for case in SETS[chosen]() if re.search(options.k, case.name)):
            write(case, folder)
        return int(count_faults(folder, options.releases) > 0)


if __name__ == "__main__":
    sys.exit(main())
