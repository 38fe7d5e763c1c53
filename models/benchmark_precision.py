"""Size, error and launches of `precision="float16"` for CUDA, beside the file of `model.half()`.

    python -m models.benchmark_precision [flan-t5] [smollm2] [whisper] [detr] [resnet50]

The error is the norm of the first output's difference from float32 eager PyTorch, over its norm, on inputs that the
export did not see. Each float16 value is rounded as a GPU rounds it. Launches are counted by a dry run.
"""

from __future__ import annotations

import argparse
import dataclasses
import tempfile
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import exporter
from exporter.hub.graphs.transformers_graphs import parts_of
from exporter.passes.quantize.samples import in_dtypes_of
from exporter.text import print_table
from exporter.validation.precision import faithful_runner
from models import zoo
from scripts.dry_run import DryRun, dry_runs

Batch = dict[str, torch.Tensor]


@dataclasses.dataclass(frozen=True)
class Case:
    model: torch.nn.Module
    example: Batch
    unseen: Batch
    options: dict[str, Any]
    step: Batch | None = None  # whose launches are counted, if not the example's
    compared: Callable[[torch.Tensor], torch.Tensor] = lambda output: output


class Logits(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, model.config.use_cache = model, False
        self.eval()

    def forward(self, **inputs: torch.Tensor) -> Batch:
        return {"logits": self.model(**inputs).logits}


def _text(name: str, first: int, rows: int, length: int) -> torch.Tensor:
    """The beginnings of pages of Python's manual."""
    pages = [" ".join(page.split()) for page in topics.values() if len(page) > 2000][first : first + rows]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return tokenizer(pages, truncation=True, max_length=length, return_tensors="pt")["input_ids"]


def _photographs(name: str, **options: object) -> list[Batch]:
    from sklearn.datasets import load_sample_images

    processor = transformers.AutoImageProcessor.from_pretrained(name)
    images = load_sample_images().images
    return [{"pixel_values": processor([x.copy()], return_tensors="pt", **options)["pixel_values"]} for x in images]


def flan_t5() -> Case:
    name = "google/flan-t5-small"
    example, unseen = (
        {"input_ids": ids, "attention_mask": torch.ones_like(ids), "decoder_input_ids": ids[:, : length // 2].clone()}
        for first, length in ((0, 16), (2, 128))
        for ids in [_text(name, first, 2, length)]
    )
    axes = {key: {0: "batch", 1: "target" if "decoder" in key else "source"} for key in example}
    return Case(
        Logits(transformers.AutoModelForSeq2SeqLM.from_pretrained(name)), example, unseen, {"dynamic_axes": axes}
    )


def smollm2() -> Case:
    """The serving file: the logits after 8 prompts, and the launches of one decoding step."""
    name = zoo.ZOO["smollm2"].repository
    (part,) = parts_of(transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32))

    def inputs(ids: torch.Tensor, past: int) -> Batch:
        rows, total = len(ids), past + ids.shape[1]
        cache = {key: x.new_zeros(rows, x.shape[1], past, x.shape[3]) for key, x in part.kwargs.items() if x.ndim == 4}
        positions = torch.arange(past, total).repeat(rows, 1)
        return {"input_ids": ids, "attention_mask": ids.new_ones(rows, total), "position_ids": positions, **cache}

    unseen, step = inputs(_text(name, 0, 8, 64), 0), inputs(torch.tensor([[5]]), 7)
    return Case(part.model, part.kwargs, unseen, part.options | {"serving": True}, step, lambda logits: logits[:, -1])


def whisper() -> Case:
    """The sound is a rising tone in noise, and the decoder reads text."""
    name, seconds = "openai/whisper-tiny", torch.arange(30 * 16_000) / 16_000
    noise = torch.randn(len(seconds), generator=torch.Generator().manual_seed(0)) / 100
    extract = transformers.AutoFeatureExtractor.from_pretrained(name)
    example, unseen = (
        {
            **extract(sound.numpy(), sampling_rate=16_000, return_tensors="pt"),
            "decoder_input_ids": _text(name, at, 1, n),
        }
        for at, n, sound in ((0, 8, noise + (200 * seconds**2).sin() / 9), (1, 64, noise + (500 * seconds**2).sin()))
    )
    model = Logits(transformers.WhisperForConditionalGeneration.from_pretrained(name))
    return Case(model, example, unseen, {"dynamic_axes": {"decoder_input_ids": {1: "length"}}})


def detr() -> Case:
    name = "facebook/detr-resnet-50"
    example, unseen = _photographs(name, size={"shortest_edge": 400, "longest_edge": 600})
    return Case(Logits(transformers.AutoModelForObjectDetection.from_pretrained(name)), example, unseen, {})


def resnet50() -> Case:
    example, unseen = _photographs(zoo.ZOO["resnet50"].repository)
    return Case(Logits(zoo.load("resnet50").model), example, unseen, {})


CASES = {"flan-t5": flan_t5, "smollm2": smollm2, "whisper": whisper, "detr": detr, "resnet50": resnet50}


def measure(name: str, dry_run: DryRun, folder: Path) -> list[list[str]]:
    case, path = CASES[name](), folder / "model.onnx"
    with torch.no_grad():
        expected = case.compared(case.model(**case.unseen)["logits"]).double()
    whole = sum(weight.nbytes for weight in case.model.parameters())

    def row(file: str, example: Batch, **options: Any) -> list[str]:
        path.unlink(missing_ok=True)
        exported = exporter.export(case.model, (), path, kwargs=example, target="cuda", **case.options, **options)
        runner, report = faithful_runner(exported.model, "cpu"), exported.report
        actual = case.compared(runner.run(in_dtypes_of(runner.signature, case.unseen))["logits"])
        feed = runner.signature.checked(in_dtypes_of(runner.signature, case.step or example))
        outcome = dry_run(path, feed, feed)  # the first run also fills caches
        done = report.precision
        products = f"{done.half_products} of {done.products}, {done.assumed} assumed" if done else "all"
        size = f"{(report.size or 0) / 1e6:.1f} ({(report.size or 0) / whole:.3f})"
        error = f"{(actual.double() - expected).norm() / expected.norm():.1e}"
        return [name, file, size, error, outcome.fault or str(len(outcome.launches)), str(outcome.copies), products]

    rows = [row('precision="float16"', case.example, precision="float16")]
    case.model.half()
    halved = {key: x.half() if x.is_floating_point() else x for key, x in case.example.items()}
    return [*rows, row("model.half()", halved, verify=False)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"some of {', '.join(CASES)}; by default all")
    names = parser.parse_args().models or CASES
    if unknown := sorted(set(names) - set(CASES)):
        parser.error(f"there is no case for {', '.join(unknown)}")
    with dry_runs() as dry_run, tempfile.TemporaryDirectory() as folder:
        rows = [row for name in names for row in measure(name, dry_run, Path(folder))]
    print_table(["model", "file", "MB (of float32)", "error", "launches", "copies", "products in float16"], rows)


if __name__ == "__main__":
    main()
