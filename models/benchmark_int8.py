"""Size, loss and speed of int8 encoders, beside what `quantize_dynamic` makes of torch.onnx.export's file.

    python -m models.benchmark_int8 [minilm] [resnet50] [whisper] [--threads N]

The loss is the mean cosine to eager PyTorch's result. The files take turns, and a time is the median of the rounds.
"""

from __future__ import annotations

import argparse
import dataclasses
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import onnx
import torch
import transformers
from onnxruntime.quantization import QuantType, quantize_dynamic

import exporter
from exporter.text import print_table
from models import zoo
from models.benchmark_graphs import start

Batch = dict[str, torch.Tensor]


@dataclasses.dataclass(frozen=True)
class Case:
    model: torch.nn.Module
    example: Batch
    axes: dict[int, str]
    batches: list[Batch]
    calibration: list[Batch] | None = None
    vectors: Callable[[torch.Tensor, Batch], torch.Tensor] = lambda output, _: output.flatten(0, -2)


def minilm() -> Case:
    """Sentence embeddings of 128 sentences of Python's manual. The example is random tokens."""
    example, text = zoo.load("minilm"), " ".join(" ".join(topics.values()).split())
    sentences = [one for one in re.split(r"(?<=\.) ", text) if 30 < len(one) < 300][::12][:128]
    tokenizer = transformers.AutoTokenizer.from_pretrained(zoo.ZOO["minilm"].repository)
    options = {"padding": True, "return_tensors": "pt", "return_token_type_ids": False}
    batches = [dict(tokenizer(sentences[at : at + 16], **options)) for at in range(0, len(sentences), 16)]

    def pooled(states: torch.Tensor, batch: Batch) -> torch.Tensor:
        return (states * batch["attention_mask"][..., None]).sum(1)

    return Case(example.model, example.kwargs, {0: "batch", 1: "length"}, batches, vectors=pooled)


def resnet50() -> Case:
    """Logits of 16 crops of scikit-learn's two photographs, with 16 other crops of them for calibration."""
    from sklearn.datasets import load_sample_images

    processor = transformers.AutoImageProcessor.from_pretrained(zoo.ZOO["resnet50"].repository)
    corners = torch.randint(170, (16, 2), generator=torch.Generator().manual_seed(0)).tolist()
    crops = [image[y : y + 256, 2 * x : 2 * x + 256] for y, x in corners for image in load_sample_images().images]
    batches = [dict(processor(crops[at : at + 2], return_tensors="pt")) for at in range(0, len(crops), 2)]
    return Case(zoo.load("resnet50").model, batches[0], {0: "batch"}, batches[8:], batches[:8])


def whisper() -> Case:
    """The states of Whisper-tiny's encoder for two rising tones. The example is noise."""
    name, seconds = "openai/whisper-tiny", torch.arange(30 * 16_000) / 16_000
    noise = torch.randn(2, len(seconds), generator=torch.Generator().manual_seed(0)) / 10
    tones = (torch.tensor([[200.0], [500.0]]) * seconds**2).sin() / 2 + noise / 10
    extract = transformers.AutoFeatureExtractor.from_pretrained(name)
    example, batch = (dict(extract(one.numpy(), sampling_rate=16_000, return_tensors="pt")) for one in (noise, tones))
    return Case(transformers.WhisperModel.from_pretrained(name).get_encoder(), example, {0: "batch"}, [batch])


CASES = {"minilm": minilm, "resnet50": resnet50, "whisper": whisper}


def export_all(case: Case, folder: Path) -> dict[str, Path]:
    paths = {name: folder / f"{name}.onnx" for name in ("float32", "quantize_dynamic", "int8")}
    shapes = dict.fromkeys(case.example, case.axes)
    for name, quantize, calibration in (("float32", None, None), ("int8", "int8", case.calibration)):
        exporter.export(
            case.model,
            f=paths[name],
            kwargs=case.example,
            dynamic_axes=shapes,
            target="cpu",
            verify=False,
            quantize=quantize,
            calibration=calibration,
        )
    program = torch.onnx.export(case.model, (), kwargs=case.example, dynamic_shapes=shapes, verbose=False)
    assert program is not None
    proto = program.model_proto
    del proto.graph.value_info[:]  # the quantizer's shape inference contradicts them
    onnx.save(proto, folder / "plain.onnx")
    has_convolutions = any(node.op_type == "Conv" for node in proto.graph.node)
    weights = QuantType.QUInt8 if has_convolutions and case.calibration else QuantType.QInt8
    quantize_dynamic(folder / "plain.onnx", paths["quantize_dynamic"], weight_type=weights)
    return paths


@torch.no_grad()
def measure(name: str, threads: int, rounds: int) -> list[list[str]]:
    case = CASES[name]()
    expected = torch.cat([case.vectors(case.model(**batch)[0], batch) for batch in case.batches])
    feeds = [{key: tensor.numpy() for key, tensor in batch.items()} for batch in case.batches]
    clock = time.thread_time if threads == 1 else time.perf_counter
    with tempfile.TemporaryDirectory() as folder:
        paths = export_all(case, Path(folder))
        sizes = {file: path.stat().st_size / 1e6 for file, path in paths.items()}
        sessions = {file: start(path, threads) for file, path in paths.items()}
        times, cosines = {file: list[float]() for file in paths}, {}
        for file, session in [*sessions.items()] * rounds:
            started = clock()
            outputs = [torch.from_numpy(session.run(None, feed)[0]) for feed in feeds]
            times[file].append(clock() - started)
            actual = torch.cat(list(map(case.vectors, outputs, case.batches)))
            cosines[file] = torch.cosine_similarity(actual, expected).mean().item()
    return [
        [name, file, f"{sizes[file]:.1f}", f"{cosines[file]:.4f}", f"{statistics.median(times[file]) * 1e3:.0f}"]
        for file in paths
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"some of {', '.join(CASES)}; by default all")
    parser.add_argument("--threads", type=int, default=1, help="with 1, the default, times are that thread's CPU time")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if unknown := sorted(set(options.models) - set(CASES)):
        parser.error(f"there is no case for {', '.join(unknown)}")
    rows = [row for name in options.models or CASES for row in measure(name, options.threads, options.rounds)]
    print_table(["model", "file", "MB", "cosine", "ms"], rows)


if __name__ == "__main__":
    main()
