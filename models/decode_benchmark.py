"""Tokens a second for SmolLM2-135M on the CPU, beside the ONNX export that transformers has.

    python -m models.decode_benchmark

Each side runs its own files through its own runner, with the same number of threads. The sides take turns; a figure is
the median over the rounds of greedy decoding after the first token, at batch size 1.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import onnxruntime as ort
import torch
from transformers.exporters import OnnxConfig, OnnxExporter

import exporter
from exporter.generation.decoding import Generator
from exporter.hub.graphs import parts_of
from exporter.text import print_table
from models import zoo

Decode = Callable[[torch.Tensor, int], Iterator[torch.Tensor]]
PEER = "transformers"


def export_ours(model: Any, prompt: torch.Tensor, folder: Path, *, target: str) -> Decode:
    (part,) = parts_of(model)
    exporter.export(
        part.model, f=folder / "model.onnx", kwargs=part.kwargs, verify=False, target=target, **part.options
    )
    return Generator(folder / "model.onnx", "cpu").tokens


def export_theirs(model: Any, prompt: torch.Tensor, folder: Path, *, fusions: str | None) -> Decode:
    inputs = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt)}
    exported = OnnxExporter().export_for_generation(model, inputs, OnnxConfig(dynamic=True, ort_fusions=fusions))
    exported.save_pretrained(folder)
    options = ort.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    runners = exported.to("cpu", session_options=options).runners

    def decode(tokens: torch.Tensor, count: int) -> Iterator[torch.Tensor]:
        runner, state, length = runners["prefill"], dict[str, Any](), 0
        for _ in range(count):
            start, length = length, length + tokens.shape[1]
            mask, positions = torch.ones(1, length, dtype=torch.long), torch.arange(start, length)[None]
            output = runner(**state | {"input_ids": tokens, "attention_mask": mask, "position_ids": positions})
            runner, state, tokens = runners["decode"], dict(output), output.logits[:, -1:].argmax(-1)
            yield tokens[:, 0]

    return decode


def tokens_a_second(decode: Decode, prompt: torch.Tensor, count: int) -> float:
    times = [time.perf_counter() for _ in decode(prompt, count + 1)]
    return count / (times[-1] - times[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peer-fusions", action="store_true", help="also export with ort_fusions='cpu'")
    parser.add_argument("--tiny", action="store_true", help="a tiny configuration, to try this script")
    options = parser.parse_args()
    model: Any = zoo.load("smollm2", tiny=options.tiny).model
    model.config.use_cache = model.generation_config.use_cache = True
    prompt = zoo.inputs_for(model, 1, 32)["input_ids"]
    sides: dict[str, Callable[..., Decode]] = {
        "onnx-ops, portable": functools.partial(export_ours, target="portable"),
        "onnx-ops, cpu": functools.partial(export_ours, target="cpu"),
        PEER: functools.partial(export_theirs, fusions=None),
    }
    if options.peer_fusions:
        sides[f"{PEER}, fused"] = functools.partial(export_theirs, fusions="cpu")
    with tempfile.TemporaryDirectory() as temporary:
        decoders, costs = {}, {}
        for name, export in sides.items():
            folder, started = Path(tempfile.mkdtemp(dir=temporary)), time.perf_counter()
            decoders[name] = export(model, prompt, folder)
            size = sum(path.stat().st_size for path in folder.iterdir())
            costs[name] = f"{time.perf_counter() - started:.0f}", f"{size / 1e6:.0f}"
        written = {name: torch.cat(list(decode(prompt, options.tokens))).tolist() for name, decode in decoders.items()}
        rates: dict[str, list[float]] = {name: [] for name in sides}
        for _, name in itertools.product(range(options.rounds), sides):
            rates[name].append(tokens_a_second(decoders[name], prompt, options.tokens))
    medians = {name: statistics.median(rates[name]) for name in sides}
    rows = [
        [name, f"{rate:.1f}", f"{rate / medians[PEER]:.2f}", *costs[name], str(written[name] == written[PEER])]
        for name, rate in medians.items()
    ]
    print_table(["export", "tokens/s", "ratio", "export and load, s", "MB", "same tokens"], rows)
    print(f"{torch.get_num_threads()} threads, a prompt of {prompt.shape[1]} tokens, {options.tokens} new ones")


if __name__ == "__main__":
    main()
