"""The SOURCE argument and the options that go with it, for each command that loads a PyTorch model."""

from __future__ import annotations

import argparse
import inspect
import os
import re
import sys
from typing import TYPE_CHECKING

from exporter.hub.sources.tasks import TASKS
from exporter.isolation.imports import importing

if TYPE_CHECKING:
    from exporter.hub.parts import Source


def add_source_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the model and its example")
    add = group.add_argument
    add("--task", choices=TASKS, metavar="TASK", help=f"one of {', '.join(TASKS)} (default: the checkpoint's own)")
    add("--dtype", choices=["float32", "float16", "bfloat16", "float64"], help="(default for a hub model: float32)")
    add(
        "--inputs",
        action="append",
        default=[],
        metavar="FILE",
        help="example inputs, in a .npz, .npy, .safetensors, .pt or .json file; further files are validated on too",
    )
    add("--weights", metavar="FILE", help="a state dict for your own model, from torch.save or safetensors")
    add(
        "--size", type=axis_size, action="append", default=[], metavar="AXIS=N", help="of the example, as in height=384"
    )
    add("--static", action="store_true", help="fix every axis but those in --dynamic")
    add(
        "--dynamic",
        type=_dynamic,
        action="append",
        default=[],
        metavar="INPUT:AXIS[=NAME]",
        help="make an axis dynamic",
    )
    add("--no-cache", action="store_true", help="one graph without a key-value cache, for a model that generates")
    add("--revision", help="a branch, tag or commit on the Hugging Face Hub")
    add("--trust-remote-code", action="store_true", help="run the Python code that a model's repository brings")


def load_source(options: argparse.Namespace, *, hub_layout: bool = False, is_narrowed_later: bool = False) -> Source:
    with importing():
        import torch

        from exporter.hub.sources.resolving import resolve
    from exporter.hub.input_files import read_inputs
    from exporter.hub.parts import Choices

    dynamic_axes: dict[str, dict[int, str]] = {}
    for name, axis, label in options.dynamic:
        dynamic_axes.setdefault(name, {})[axis] = label
    dtype = getattr(torch, options.dtype) if options.dtype else None
    choices = Choices(
        task=options.task,
        dtype=torch.float32 if is_narrowed_later else dtype,
        narrowed_to=dtype if is_narrowed_later else None,
        inputs=read_inputs(options.inputs[0]) if options.inputs else None,
        more_inputs=list(map(read_inputs, options.inputs[1:])),
        sizes=dict(options.size),
        static=options.static,
        dynamic_axes=dynamic_axes,
        cache=not options.no_cache,
        revision=options.revision,
        trust_remote_code=options.trust_remote_code,
        weights=options.weights,
        hub_layout=hub_layout,
    )
    return resolve(options.source, choices)


def check_not_an_input(output: str, options: argparse.Namespace, source: Source | None = None) -> None:
    """Without a `source`, only the files on the command line are known."""
    from exporter.files.atomic import check_not_among
    from exporter.hub.sources.file_names import CHECKPOINT_FILES

    name = options.source or ""
    given = [name, name.rpartition(":")[0], *options.inputs, options.weights, getattr(options, "calibration", None)]
    if source is not None and os.path.isfile(output):
        given += [vars(module).get("__file__") for module in list(sys.modules.values()) if inspect.ismodule(module)]
        for folder in source.checkpoints:
            given += [
                path for pattern in CHECKPOINT_FILES for depth in ("", "*/") for path in folder.glob(depth + pattern)
            ]
    check_not_among(output, filter(None, given))


def axis_size(text: str) -> tuple[str, int]:
    if not (match := re.fullmatch(r"(\w+)=([1-9]\d*)", text)):
        raise argparse.ArgumentTypeError(f"expected an axis and a positive size, as in height=384, not {text!r}")
    return match[1], int(match[2])


def _dynamic(text: str) -> tuple[str, int, str]:
    if not (match := re.fullmatch(r"(.+):(\d+)(?:=(\w+))?", text)):
        raise argparse.ArgumentTypeError(f"expected an input and an axis, as in pixel_values:2=height, not {text!r}")
    return match[1], int(match[2]), match[3] or f"{match[1]}_dim{match[2]}"
