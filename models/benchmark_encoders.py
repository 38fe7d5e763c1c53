"""Text encoders on real text: our file beside torch.onnx.export's, and OpenVINO on the latter if it is installed.

    python -m models.benchmark_encoders [MODEL ...] [--threads N] [--rounds N] [--cache FOLDER]

A classifier gives its logits, and any other model the mean of its tokens' states. The texts are paragraphs of Python's
manual, in three loads: batches as they arrive, batches of like length, and one text a call. Every answer is first held
to eager's. The runners take turns at each call, and a call's time is its least: CPU time on one thread, else wall time.

The limit is the time of the products that the real tokens need, at the rate of a large product on this machine.
"""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnxruntime as ort
import torch
import transformers

import exporter
from exporter.text import print_table
from models.benchmark_graphs import start

MODELS = (
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
)
TEXTS, BATCH, LONGEST, FEWEST_WORDS = 48, 16, 256, 13
PEER, OURS, OPENVINO = "torch.onnx", "onnx-ops", "OpenVINO"
AXES = [{0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=512)}] * 2

Feeds = dict[str, np.ndarray]
Run = Callable[[Feeds], np.ndarray]


class Encoder(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        architectures = transformers.AutoConfig.from_pretrained(name).architectures or []
        self.classifies = any(architecture.endswith("SequenceClassification") for architecture in architectures)
        loader = transformers.AutoModelForSequenceClassification if self.classifies else transformers.AutoModel
        self.model = loader.from_pretrained(name, dtype=torch.float32)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        first: torch.Tensor = self.model(input_ids=input_ids, attention_mask=attention_mask)[0]
        if self.classifies:
            return first
        weights = attention_mask.unsqueeze(-1).float()
        return (first * weights).sum(1) / weights.sum(1).clamp(min=1e-9)

    def needed_flops(self, tokens: int) -> int:
        """For one text. A classifier's last layer needs the keys and values of every token, and the rest for one."""
        config = self.model.config
        width, layers = config.hidden_size, config.num_hidden_layers
        for_each_key = 4 * width * width
        for_each_query = 4 * width * (width + config.intermediate_size + tokens)
        queries = (layers - 1) * tokens + (1 if self.classifies else tokens)
        return int(layers * tokens * for_each_key + queries * for_each_query)


def loads_for(name: str) -> dict[str, list[Feeds]]:
    paragraphs = [paragraph.split() for page in topics.values() for paragraph in page.split("\n\n")]
    texts = random.Random(0).sample([" ".join(words) for words in paragraphs if len(words) >= FEWEST_WORDS], TEXTS)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def calls(order: list[str], size: int) -> list[Feeds]:
        groups = (order[first : first + size] for first in range(0, TEXTS, size))
        encoded = (tokenizer(group, padding=True, truncation=True, max_length=LONGEST) for group in groups)
        return [{key: np.array(batch[key]) for key in ("input_ids", "attention_mask")} for batch in encoded]

    return {"arrival": calls(texts, BATCH), "sorted": calls(sorted(texts, key=len), BATCH), "single": calls(texts, 1)}


def run_of(path: Path, threads: int) -> Run:
    session = start(path, threads)
    return lambda feeds: session.run(None, feeds)[0]


def runners_for(model: Encoder, example: Feeds, folder: Path, threads: int) -> dict[str, Run]:
    """The peer's file is kept in the folder for the next time."""
    args = tuple(torch.from_numpy(array[:2].copy()) for array in example.values())
    theirs, ours = folder / "peer.onnx", folder / "ours.onnx"
    folder.mkdir(parents=True, exist_ok=True)
    if not theirs.exists():
        torch.onnx.export(model, args, theirs, dynamic_shapes=AXES, verbose=False)
    exporter.export(model, args, ours, dynamic_shapes=AXES, target="cpu", verify=False)
    runners = {PEER: run_of(theirs, threads), OURS: run_of(ours, threads)}
    if importlib.util.find_spec("openvino"):
        settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
        compiled = importlib.import_module("openvino").Core().compile_model(theirs, "CPU", settings)
        runners[OPENVINO] = lambda feeds: compiled(feeds)[0]
    return runners


def least_seconds(runners: Mapping[str, Run], calls: Sequence[Feeds], rounds: int, threads: int) -> dict[str, float]:
    clock = time.process_time if threads == 1 else time.perf_counter
    seconds = {name: np.zeros((rounds, len(calls))) for name in runners}
    for turn, call in np.ndindex(rounds, len(calls)):
        for name, run in runners.items():
            started = clock()
            run(calls[call])
            seconds[name][turn, call] = clock() - started
    return {name: float(times.min(0).sum()) for name, times in seconds.items()}


def product_rate(folder: Path, threads: int) -> float:
    """FLOPs a second, for 1,024 tokens by a weight of 768 by 3,072."""
    layer, x = torch.nn.Linear(768, 3072, bias=False).eval(), torch.randn(1024, 768)
    exporter.export(layer, (x,), folder / "product.onnx", input_names=["x"], verify=False)
    seconds = least_seconds({OURS: run_of(folder / "product.onnx", threads)}, [{"x": x.numpy()}], 20, threads)
    return 2 * len(x) * layer.weight.numel() / seconds[OURS]


def measure(name: str, folder: Path, rate: float, options: argparse.Namespace) -> dict[str, dict[str, float]]:
    """For each load, the speeds as multiples of the peer's, and our share of the limit."""
    model, loads, figures = Encoder(name).eval(), loads_for(name), {}
    runners = runners_for(model, loads["arrival"][0], folder / name.replace("/", "--"), options.threads)
    for load, calls in loads.items():
        with torch.no_grad():
            expected = model(*map(torch.from_numpy, calls[0].values())).numpy()
        for runner, run in runners.items():
            np.testing.assert_allclose(run(calls[0]), expected, rtol=1e-3, atol=1e-4, err_msg=f"{runner} on {load}")
        seconds = least_seconds(runners, calls, options.rounds, options.threads)
        flops = sum(model.needed_flops(int(row.sum())) for feeds in calls for row in feeds["attention_mask"])
        figures[load] = {runner: seconds[PEER] / seconds[runner] for runner in runners if runner != PEER}
        figures[load]["of the limit"] = flops / rate / seconds[OURS]
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS, metavar="MODEL", help="names on the Hugging Face Hub")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cache", type=Path, metavar="FOLDER", help="where to keep the peer's files between runs")
    options = parser.parse_args()
    if min(options.threads, options.rounds) < 1:
        parser.error("--threads and --rounds must be at least 1")
    with tempfile.TemporaryDirectory() as scratch:
        rate = product_rate(Path(scratch), options.threads)
        found = {name: measure(name, options.cache or Path(scratch), rate, options) for name in options.models}
    first = found[options.models[0]]
    found["geometric mean"] = {
        load: {key: statistics.geometric_mean(model[load][key] for model in found.values()) for key in figures}
        for load, figures in first.items()
    }
    print(f"ONNX Runtime {ort.__version__}, threads: {options.threads}, a large product: {rate / 1e9:.0f} GFLOP/s")
    rows = [
        [name, load, *(f"{figure:.2f}" for figure in figures.values())]
        for name, loads in found.items()
        for load, figures in loads.items()
    ]
    print_table(["model", "load", *first["arrival"]], rows)


if __name__ == "__main__":
    main()
